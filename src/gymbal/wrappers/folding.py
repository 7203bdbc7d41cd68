"""`Fold`: several Steps of the same rows, given out as one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array, Tensor, namespace
from gymbal.arrays.info import Info, info_columns, merge_info
from gymbal.core.step import MOVE_REWARD, Step

TRUE_EARLIER = "true_earlier"
"""The key in info of a mask for each entry that was true within a folded step, but not at its end."""

REWARDS = ("reward", "raw_reward")
FLAGS = ("valid", "first", "terminated", "truncated", "crashed")
EVENTS = REWARDS + FLAGS
"""The fields that a Step says only once. The others hold until they change."""


class Fold:
    """A sum of Steps in NumPy. No row may begin an episode after it has ended one.

    Rewards add up, and a flag is set if any Step has it. Info has each entry's latest value.
    """

    def __init__(self, rows: int) -> None:
        self._rewards, self._flags = np.zeros((len(REWARDS), rows)), np.zeros((len(FLAGS), rows), bool)
        self._infos: list[tuple[Info, Array]] = []

    @property
    def ended(self) -> Array:
        """`[rows]` bool: the row has had its last step."""
        _, _, terminated, truncated, _ = self._flags
        return np.asarray(terminated | truncated)

    def add(self, step: Step) -> None:
        np.add(self._rewards, (step.reward, step.raw_reward), out=self._rewards, where=step.valid)
        self._flags |= (step.valid, step.first, step.terminated, step.truncated, step.crashed)
        self._infos.append((step.info, step.valid))

    def result(self, latest: Step, has_agents: bool = False) -> Step:
        """The sum, with the other fields of `latest`. With `has_agents`, `move_reward` adds up too."""
        rows = len(latest.valid)
        parts = [(info, at := np.flatnonzero(valid), at) for info, valid in self._infos if info]
        info = merge_info(parts, rows)
        if parts and len(self._infos) > 1:
            info.pop(TRUE_EARLIER, None)
            info.pop(f"_{TRUE_EARLIER}", None)
            info |= self._true_earlier([name for name, _ in info_columns(info)], rows)
        if has_agents and MOVE_REWARD in latest.info:
            info[MOVE_REWARD] = sum(each[MOVE_REWARD] for each, _ in self._infos if MOVE_REWARD in each)
            info[f"_{MOVE_REWARD}"] = np.ones(rows, bool)
        events: dict[str, Any] = dict(
            zip(EVENTS, (*self._rewards.astype(np.float32), *self._flags), strict=True)
        )
        return replace(latest, info=info, **events)

    def _true_earlier(self, names: list[str], rows: int) -> Info:
        """The info that keeps a success which came and went, whatever its name."""
        masks: Info = {}
        for name in names:
            if name == MOVE_REWARD:
                continue
            ever, at_end = np.zeros((2, rows), bool)
            for info, valid in self._infos:
                flags = true_rows(info, name, valid) if name in info else np.zeros(rows, bool)
                if flags is None:
                    break
                ever |= flags
                if isinstance(earlier := info.get(TRUE_EARLIER), Mapping) and name in earlier:
                    ever, flags = ever | earlier[name], flags & ~earlier[name]
                np.copyto(at_end, flags, where=valid)
            else:
                if (lapsed := ever & ~at_end).any():
                    masks |= {name: lapsed, f"_{name}": lapsed.copy()}
        return (
            {TRUE_EARLIER: masks, f"_{TRUE_EARLIER}": np.any(list(masks.values()), axis=0)} if masks else {}
        )


def true_rows(info: Info, name: str, valid: Tensor) -> Tensor | None:
    """The valid rows in which an entry of info is true, and not NaN. None if it is not one flag a row."""
    column = info[name]
    if type(valid) is np.ndarray and not isinstance(column, Mapping):
        column = np.asarray(column)
    if type(column) is not type(valid):
        return None
    xp = namespace(valid)
    try:
        flags = xp.reshape(column, (len(valid),))
        return xp.astype(flags, xp.bool) & (flags == flags) & info.get(f"_{name}", True) & valid
    except (ValueError, TypeError, RuntimeError):  # it has another size, or holds arrays
        return None
