"""Episode statistics."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from gymbal.core.arguments import Seed
from gymbal.core.env import Env, Wrapper
from gymbal.core.errors import UsageError, unknown
from gymbal.core.faults import crashed_rows
from gymbal.core.masks import has_any, rows_of
from gymbal.core.records import Array, Info, Nest, Step, Transition
from gymbal.core.teams import MEASURES, name_teams, summarise
from gymbal.ops.arrays import to_host
from gymbal.wrappers.device_tally import DeviceTally

_RETURN, _LENGTH, _ONCE, _AT_END = range(4)


class Monitor(Wrapper):
    """Counts each row's episodes, on `raw_reward`. An abandoned or crashed episode is left out.

    Success is info's `success_key`, by default `success` or `is_success`. It is NaN until the simulator
    first reports it. From then on, a step without it, or with NaN, counts as no success.
    `teams` maps an agent to its team, which is by default its name without its number.

    >>> import gymbal
    >>> with Monitor(gymbal.make("MountainCar-v0", 2)) as env:
    ...     step = env.reset(seed=0)
    ...     while not step.world_done.all():
    ...         step = env.step([1, 1])
    >>> env.last["return"].tolist(), env.summary()["episodes"]
    ([-200.0, -200.0], 2)
    """

    def __init__(
        self, env: Env, success_key: str | None = None, *, teams: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(env)
        if not isinstance(success_key, str | None):
            raise UsageError(f"success_key must be the name of one entry of info, not {success_key!r}")
        self._keys = ("success", "is_success") if success_key is None else (success_key,)
        self._knows_success = False
        self._open = np.zeros((len(MEASURES), env.spec.rows))
        self._ticks = 0
        """A tick is a step of all rows. An open episode's length is its entry plus the ticks."""
        self._no_reward = bytes(4 * env.spec.rows)
        self._start = np.zeros((len(MEASURES), 1))
        self._last = np.full_like(self._open, np.nan)
        self._tally = None if env.spec.device is None else DeviceTally(env.spec, self._keys)
        self._teams = name_teams(env.spec.agents, teams)
        self._sums = np.zeros((len(MEASURES), len(self._teams)))
        self._episodes = np.zeros(len(self._teams), int)
        self._crashes = np.zeros(len(self._teams), int)

    @property
    def last(self) -> dict[str, Array]:
        """Each row's latest finished episode, NaN before one: `return`, `length` (in actions),
        `success_once` and `success_at_end`. On a device, these are tensors there."""
        last = self._last.copy() if self._tally is None else self._tally.last.clone()
        if not (self._tally.knows_success if self._tally else self._knows_success):
            last[_ONCE:] = np.nan
        return dict(zip(MEASURES, last, strict=True))

    @overload
    def summary(self) -> dict[str, float]: ...
    @overload
    def summary(self, by: Literal["agent", "team"]) -> dict[str, dict[str, float]]: ...
    def summary(self, by: str | None = None) -> Any:
        """`episodes`, and over all of them `return_mean`, `length_mean`, `success_once_mean` and
        `success_at_end_mean`. `crashed` counts the episodes that a restart has cut short.
        With `by`, there is one such dict for each agent or team."""
        groups = {None: [""] * len(self._teams), "agent": self.spec.agents, "team": self._teams}
        if by not in (None, "agent", "team"):
            raise unknown("grouping", str(by), ["agent", "team"])
        tally = self._tally
        sums, episodes = map(to_host, (tally.sums, tally.episodes) if tally else (self._sums, self._episodes))
        if not (tally.knows_success if tally else self._knows_success):
            sums[_ONCE:] = np.nan
        summaries = summarise(groups[by], episodes, sums, self._crashes)
        return summaries if by else summaries[""]

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        return self._watch(self.env.reset(seed=seed, where=where, options=options), True)

    def step(self, actions: Nest, *, where: ArrayLike | None = None) -> Step:
        return self._watch(self.env.step(actions, where=where), False)

    def _step_and_restart(self, actions: Nest) -> Transition | None:
        now = self.env._step_and_restart(actions) if self._tally is None else None
        if now is not None:
            np.add(returns := self._open[_RETURN], now.raw_reward, returns)
            self._ticks += 1
            self._note_success(now.info, now.valid)
            if has_any(now.first):
                self._finish(ended := rows_of(now.first))
                self._begin(ended)
                self._note_success(now.reset_info, now.first)
        return now

    def _watch(self, step: Step, is_reset: bool) -> Step:
        crashed = crashed_rows(step.info) if step.info else None
        if crashed is not None:
            self._crashes += to_host(crashed).reshape(-1, len(self._teams)).sum(axis=0)
            self._count(
                replace(step, terminated=step.terminated & ~crashed, truncated=step.truncated & ~crashed),
                is_reset,
            )
            return step
        return self._count(step, is_reset)

    def _count(self, step: Step, is_reset: bool) -> Step:
        if self._tally is not None:
            self._tally.watch(step)
            return step
        # As in `has_any`, masks are searched as bytes. Here even the calls would show.
        if 0 not in step.valid.tobytes():
            self._ticks += 1
        elif not is_reset:
            self._open[_LENGTH] += step.valid
        if 1 in step.first.tobytes():
            self._begin(rows_of(step.first))
        if not is_reset or step.raw_reward.tobytes() != self._no_reward:
            np.add(returns := self._open[_RETURN], step.raw_reward, returns)
        if step.info or self._knows_success:
            self._note_success(step.info, step.valid)
        if 1 in step.terminated.tobytes():
            self._finish(rows_of(step.terminated | step.truncated))
        elif 1 in step.truncated.tobytes():
            self._finish(rows_of(step.truncated))
        return step

    def _note_success(self, info: Info, valid: Array) -> None:
        if not (info or self._knows_success):
            return
        success = np.zeros(len(valid), bool)
        for key in self._keys:
            if key in info:
                if isinstance(info[key], Mapping) or np.size(info[key]) != len(valid):
                    raise UsageError(
                        f"info[{key!r}] is not one flag for each row: choose another success_key"
                    )
                flags = np.asarray(info[key]).ravel()
                is_known = flags == flags  # NaN is no success
                success |= flags.astype(bool) & is_known & info.get(f"_{key}", True) & valid
                self._knows_success = True
        np.copyto(self._open[_AT_END], success, where=valid)
        np.copyto(self._open[_ONCE], 1, where=success)

    def _begin(self, rows: slice | Array) -> None:
        self._start[_LENGTH, 0] = -self._ticks
        self._open[:, rows] = self._start

    def _finish(self, rows: slice | Array) -> None:
        self._start[_LENGTH, 0] = -self._ticks
        self._last[:, rows] = finished = self._open[:, rows] - self._start
        if len(self._teams) == 1:
            self._sums += finished if finished.shape[1] == 1 else finished.sum(axis=1, keepdims=True)
            self._episodes[0] += finished.shape[1]
        else:
            agents = np.arange(self.spec.rows)[rows] % len(self._teams)
            np.add.at(self._sums.T, agents, finished.T)
            np.add.at(self._episodes, agents, 1)
