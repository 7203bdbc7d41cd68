"""The loops over worlds. They are templates: `kernels` compiles a copy for each simulator."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gymbal.compiled.table import LANES
from gymbal.compiled.world import action_at, put_outcome, put_seen, seen_at, world_at
from gymbal.core.records import Array

OK, BAD_ACTION, BAD_RESULT = 0, 1, 2

# Each copy has its own values for these.
reset: Any = None
step: Any = None
observe: Any = None
WORLD: Any = None
ACTION: Any = None
"""The type in which `step` gets an action."""
LOWEST: Any = None
HIGHEST: Any = None
"""The bounds that bind each number of an action."""
SEEN = 0
"""The numbers in an observation."""
SEEN_IS_FLOAT = True


def reset_some(table: Array, where: Array, observation: Array) -> int:
    for row in range(len(where)):
        if where[row]:
            _begin(world_at(WORLD, table, row // LANES, row % LANES))
    return _show_all(table, observation)


def step_some(
    table: Array, actions: Array, where: Array, observation: Array, reward: Array, flags: Array
) -> int:
    """`reward` and `flags` (`[2, rows]`: terminated and truncated) come zeroed."""
    is_bad = False
    for row in range(len(where)):
        if where[row]:
            world = world_at(WORLD, table, row // LANES, row % LANES)
            _play(world, action_at(ACTION, actions, row))
            is_bad |= _put_float(reward, np.uintp(row), world._reward)
            flags[0, row] = world._terminated != 0.0
            flags[1, row] = world.steps >= world._limit
    return BAD_RESULT if is_bad else _show_all(table, observation)


def advance(
    table: Array, actions: Array, observation: Array, final: Array, reward: Array, flags: Array
) -> int:
    """Step every world and restart those that end. It goes tile by tile, so each pass is within the cache."""
    rows = len(reward)
    if not _are_valid(actions.ravel(), rows):
        return BAD_ACTION
    shown, last = observation.ravel(), final.ravel()
    terminated, truncated, first = flags[0], flags[1], flags[2]
    for tile in range(len(table)):
        start = tile * LANES
        lanes = min(LANES, rows - start)
        for lane in range(lanes):
            _play(world_at(WORLD, table, tile, lane), action_at(ACTION, actions, start + lane))
        is_bad, any_ended = False, False
        for lane in range(lanes):
            is_bad |= _show(world_at(WORLD, table, tile, lane), last, start + lane)
        for index in range(start * SEEN, (start + lanes) * SEEN):
            shown[np.uintp(index)] = last[np.uintp(index)]
        for lane in range(lanes):
            world, row = world_at(WORLD, table, tile, lane), np.uintp(start + lane)
            has_terminated, is_late = world._terminated != 0.0, world.steps >= world._limit
            is_bad |= _put_float(reward, row, world._reward)
            terminated[row], truncated[row], first[row] = has_terminated, is_late, has_terminated | is_late
            any_ended |= has_terminated | is_late
        if any_ended and not is_bad:
            for lane in range(lanes):
                if first[np.uintp(start + lane)]:
                    world = world_at(WORLD, table, tile, lane)
                    _begin(world)
                    is_bad |= _show(world, shown, start + lane)
        if is_bad:
            return BAD_RESULT
    world_done, valid, acting = flags[3], flags[4], flags[5]
    for index in range(rows):
        world_done[index], valid[index], acting[index] = first[index], True, True
    return OK


def _begin(world: Any) -> None:
    world._is_running = 1.0  # after an exception, this tells whose it was
    world.steps = 0.0
    reset(world)
    put_seen(world, observe(world))
    world._is_running = 0.0


def _play(world: Any, action: Any) -> None:
    world._is_running = 1.0
    put_outcome(world, step(world, action))
    world.steps += 1.0
    put_seen(world, observe(world))
    world._is_running = 0.0


def _are_valid(actions: Array, rows: int) -> bool:
    are_valid = True
    for row in range(rows):
        for index in range(len(LOWEST)):
            action = actions[np.uintp(row * len(LOWEST) + index)]
            are_valid &= (action >= LOWEST[index]) & (action <= HIGHEST[index])
    return are_valid


def _show_all(table: Array, observation: Array) -> int:
    shown, is_bad = observation.ravel(), False
    for tile in range(len(table)):
        for lane in range(min(LANES, len(observation) - tile * LANES)):
            is_bad |= _show(world_at(WORLD, table, tile, lane), shown, tile * LANES + lane)
    return BAD_RESULT if is_bad else OK


def _show(world: Any, flat: Array, row: int) -> bool:
    """Write out the world's observation, and say whether it was harmed on the way."""
    is_bad = False
    for index in range(SEEN):
        at, value = np.uintp(row * SEEN + index), seen_at(world, index)
        if SEEN_IS_FLOAT:
            is_bad |= _put_float(flat, at, value)
        else:
            flat[at] = value if abs(value) < 2.0**63 else 0.0
            is_bad |= flat[at] != value
    return is_bad


def _put_float(array: Array, at: Any, value: float) -> Any:
    array[at] = value
    return (value != value) | ((abs(array[at]) == math.inf) & (abs(value) != math.inf))
