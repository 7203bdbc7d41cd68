"""`Monitor`'s counts in NumPy."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_any, rows_of
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Info, Step, Transition
from gymbal.wrappers.teams import MEASURES

RETURN, LENGTH, ONCE, AT_END = range(len(MEASURES))


def not_a_flag(key: str) -> UsageError:
    return UsageError(f"info[{key!r}] is not one flag for each row: choose another success_key")


class EpisodeStats:
    """`last` is `[MEASURES, rows]`, `sums` is `[MEASURES, agents]` and `episodes` is `[agents]`."""

    def __init__(self, spec: Spec, success_keys: tuple[str, ...]) -> None:
        self._keys = success_keys
        self._open = np.zeros((len(MEASURES), spec.rows))
        self._ticks = 0
        """A tick is a step of all rows. An open episode's length is its entry plus the ticks."""
        self._no_reward = bytes(4 * spec.rows)
        self._start = np.zeros((len(MEASURES), 1))
        self.last = np.full_like(self._open, np.nan)
        self.sums = np.zeros((len(MEASURES), len(spec.agents)))
        self.episodes = np.zeros(len(spec.agents), int)
        self.knows_success = False

    def watch(self, step: Step, is_reset: bool) -> None:
        # As in `has_any`, masks are searched as bytes. Here even the calls would show.
        if 0 not in step.valid.tobytes():
            self._ticks += 1
        elif not is_reset:
            self._open[LENGTH] += step.valid
        if 1 in step.first.tobytes():
            self._begin(rows_of(step.first))
        if not is_reset or step.raw_reward.tobytes() != self._no_reward:
            np.add(returns := self._open[RETURN], step.raw_reward, returns)
        if step.info or self.knows_success:
            self._note_success(step.info, step.valid)
        if 1 in step.terminated.tobytes():
            self._finish(rows_of(step.terminated | step.truncated))
        elif 1 in step.truncated.tobytes():
            self._finish(rows_of(step.truncated))

    def watch_lockstep(self, now: Transition) -> None:
        np.add(returns := self._open[RETURN], now.raw_reward, returns)
        self._ticks += 1
        self._note_success(now.info, now.valid)
        if has_any(now.first):
            self._finish(ended := rows_of(now.first))
            self._begin(ended)
            self._note_success(now.reset_info, now.first)

    def _note_success(self, info: Info, valid: Array) -> None:
        if not (info or self.knows_success):
            return
        success = np.zeros(len(valid), bool)
        for key in self._keys:
            if key in info:
                if isinstance(info[key], Mapping) or np.size(info[key]) != len(valid):
                    raise not_a_flag(key)
                flags = np.asarray(info[key]).ravel()
                is_known = flags == flags  # NaN is no success
                success |= flags.astype(bool) & is_known & info.get(f"_{key}", True) & valid
                self.knows_success = True
        np.copyto(self._open[AT_END], success, where=valid)
        np.copyto(self._open[ONCE], 1, where=success)

    def _begin(self, rows: slice | Array) -> None:
        self._start[LENGTH, 0] = -self._ticks
        self._open[:, rows] = self._start

    def _finish(self, rows: slice | Array) -> None:
        finished = self._open[:, rows].copy() if type(rows) is slice else self._open.take(rows, 1)
        finished[LENGTH] += self._ticks
        self.last[:, rows] = finished
        if len(self.episodes) == 1:
            self.sums += finished if finished.shape[1] == 1 else np.add.reduce(finished, 1, keepdims=True)
            self.episodes[0] += finished.shape[1]
        else:
            agents = np.arange(self.last.shape[1])[rows] % len(self.episodes)
            np.add.at(self.sums.T, agents, finished.T)
            np.add.at(self.episodes, agents, 1)
