"""`fold`: several Steps of the same rows, given out as one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import attrgetter, or_

import numpy as np

from gymbal.arrays.backend import Tensor, cast, copy, is_numpy, namespace
from gymbal.arrays.coefficients import FLOAT32, FLOAT64
from gymbal.arrays.info import Info, info_columns, merge_masked_info
from gymbal.arrays.masks import false_like, may_have_any, select
from gymbal.core.step import MOVE_REWARD, Step

TRUE_EARLIER = "true_earlier"
"""The key in info of a mask for each entry that was true within a folded step, but not at its end."""

REWARDS = ("reward", "raw_reward")
FLAGS = ("valid", "first", "terminated", "truncated", "crashed")
EVENTS = REWARDS + FLAGS
"""The fields that a Step says only once. The others hold until they change."""

_rewards_of, _flags_of = attrgetter(*REWARDS), attrgetter(*FLAGS)


def fold(steps: Sequence[Step], has_agents: bool = False) -> Step:
    """The sum of Steps, in which no row may begin an episode after it has ended one.

    Rewards add up, a flag is set if any Step has it, and info has each entry's latest value. With
    `has_agents`, `move_reward` adds up too. The other fields are those of the last Step.
    """
    latest, info = steps[-1], merge_masked_info([(step.info, step.valid) for step in steps if step.info])
    if info and len(steps) > 1:
        info.pop(TRUE_EARLIER, None)
        info.pop(f"_{TRUE_EARLIER}", None)
        info |= _true_earlier(steps, [name for name, _ in info_columns(info) if name != MOVE_REWARD])
    if has_agents and MOVE_REWARD in latest.info:
        info[MOVE_REWARD] = sum(step.info[MOVE_REWARD] for step in steps if MOVE_REWARD in step.info)
        info[f"_{MOVE_REWARD}"] = ~false_like(latest.valid)
    return Step(
        observation=latest.observation,
        acting=latest.acting,
        world_done=latest.world_done,
        legal=latest.legal,
        info=info,
        **dict(zip(EVENTS, _sum_events(steps), strict=True)),
    )


def only_rows(events: Mapping[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
    """The `EVENTS` of a Step, with nothing left outside the mask `rows`."""
    return {name: events[name] & rows if name in FLAGS else select(rows, events[name], 0) for name in EVENTS}


def _sum_events(steps: Sequence[Step]) -> list[Tensor]:
    """The `EVENTS` of all Steps together. Rewards count in valid rows, and on the host are rounded once."""
    flags = [reduce(or_, masks) for masks in zip(*map(_flags_of, steps), strict=True)]
    if is_numpy(steps[0].valid):
        rewards, valid = np.array(list(map(_rewards_of, steps)), FLOAT64), [[step.valid] for step in steps]
        totals = np.add.reduce(rewards, where=valid).astype(FLOAT32)
        return [totals[0], totals[1], *flags]
    sums = (sum(select(step.valid, getattr(step, name), 0) for step in steps) for name in REWARDS)
    return [*(cast(total, FLOAT32) for total in sums), *flags]


def _true_earlier(steps: Sequence[Step], names: list[str]) -> Info:
    """The info that keeps a success which came and went, whatever its name."""
    masks: Info = {}
    nobody = false_like(steps[0].valid)
    for name in names:
        ever = at_end = nobody
        for step in steps:
            flags = true_rows(step.info, name, step.valid) if name in step.info else nobody
            if flags is None:
                break
            ever = ever | flags
            if isinstance(earlier := step.info.get(TRUE_EARLIER), Mapping) and name in earlier:
                ever, flags = ever | earlier[name], flags & ~earlier[name]
            at_end = select(step.valid, flags, at_end)
        else:
            if may_have_any(lapsed := ever & ~at_end):
                masks |= {name: lapsed, f"_{name}": copy(lapsed)}
    return {TRUE_EARLIER: masks, f"_{TRUE_EARLIER}": reduce(or_, masks.values())} if masks else {}


def true_rows(info: Info, name: str, valid: Tensor) -> Tensor | None:
    """The valid rows in which an entry of info is true, and not NaN. None if it is not one flag a row."""
    column = info[name]
    if type(valid) is np.ndarray and not isinstance(column, Mapping):
        column = np.asarray(column)
    if not hasattr(column, "shape") or is_numpy(column) != is_numpy(valid):
        return None
    xp = namespace(valid)
    try:
        flags = xp.reshape(column, (len(valid),))
        return xp.astype(flags, xp.bool) & (flags == flags) & info.get(f"_{name}", True) & valid
    except (ValueError, TypeError, RuntimeError):  # it has another size, or holds arrays
        return None
