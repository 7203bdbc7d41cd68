"""The loop over the worlds of a batch of records. It is a template, as `loops` are."""

from __future__ import annotations

from typing import Any

from gymbal.arrays.backend import Array
from gymbal.compiled.codegen.moves import idle_world, reset_world, step_world
from gymbal.compiled.codegen.primitives import pointer, publish, world_at
from gymbal.compiled.threads import NONE_ENDED, OK

STEP, RESET, BOTH = range(3)
_PART = 8
"""The worlds that are stepped before their resets follow, so that both passes stay within the cache."""

WORLD: Any = None
"""The type of a world, which each copy has its own value for."""


def run(
    begin: int,
    end: int,
    table: Array,
    mode: int,
    actions: Array,
    where: Array,
    step_observation: Array,
    step_rest: Array,
    start_observation: Array,
    start_rest: Array,
) -> int:
    """Step or reset the worlds in `where`, in a range of them. The last four are the blocks of two Steps.

    One kernel serves each mode, so that the user's functions are compiled once. `BOTH` steps, and resets the
    worlds that end. If none does it writes no reset, unless its range is one world, as on MuJoCo's threads.
    """
    cells, choices, chosen, worlds = pointer(table), pointer(actions), pointer(where), len(where)
    final, outcome = pointer(step_observation), pointer(step_rest)
    first, opening = pointer(start_observation), pointer(start_rest)
    has_reset, written = mode == RESET or (mode == BOTH and end - begin == 1), begin
    for start in range(begin, end, _PART):
        stop = min(start + _PART, end)
        for index in range(start, 0 if mode == RESET else stop):
            world = world_at(WORLD, cells, index, 0)
            if chosen[index]:
                step_world(world, choices, index)
            else:
                idle_world(world)
            publish(world, index, worlds, final, outcome)
            has_reset |= (mode == BOTH) & world._done
        while has_reset and written < stop:
            world = world_at(WORLD, cells, written, 0)
            if world._done if mode == BOTH else chosen[written] != 0:
                reset_world(world)
            else:
                idle_world(world)
            publish(world, written, worlds, first, opening)
            written += 1
    return NONE_ENDED if mode == BOTH and not has_reset else OK
