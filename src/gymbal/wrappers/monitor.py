"""Episode statistics."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, copy, to_host
from gymbal.arrays.tree import Tree
from gymbal.batch.faults import crashed_rows
from gymbal.core.arguments import Seed
from gymbal.core.env import Env
from gymbal.core.errors import UsageError, unknown
from gymbal.core.step import Step, Transition
from gymbal.core.wrapper import Wrapper
from gymbal.wrappers.device_tally import DeviceTally
from gymbal.wrappers.episode_stats import ONCE, EpisodeStats
from gymbal.wrappers.teams import MEASURES, name_teams, summarise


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
        keys = ("success", "is_success") if success_key is None else (success_key,)
        self._tally = EpisodeStats(env.spec, keys) if env.spec.device is None else DeviceTally(env.spec, keys)
        self._teams = name_teams(env.spec.agents, teams)
        self._crashes = np.zeros(len(self._teams), int)

    @property
    def last(self) -> dict[str, Array]:
        """Each row's latest finished episode, NaN before one: `return`, `length` (in actions),
        `success_once` and `success_at_end`. On a device, these are tensors there."""
        last = copy(self._tally.last)
        if not self._tally.knows_success:
            last[ONCE:] = np.nan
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
        sums, episodes = to_host(self._tally.sums), to_host(self._tally.episodes)
        if not self._tally.knows_success:
            sums[ONCE:] = np.nan
        summaries = summarise(groups[by], episodes, sums, self._crashes)
        return summaries if by else summaries[""]

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        return self._watch(self.env.reset(seed=seed, where=where, options=options), True)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        return self._watch(self.env.step(actions, where=where), False)

    def _step_and_restart(self, actions: Tree) -> Transition | None:
        if isinstance(self._tally, DeviceTally) or (now := self.env._step_and_restart(actions)) is None:
            return None
        self._tally.watch_lockstep(now)
        return now

    def _watch(self, step: Step, is_reset: bool) -> Step:
        counted = step
        if step.info and (crashed := crashed_rows(step.info)) is not None:
            self._crashes += to_host(crashed).reshape(-1, len(self._teams)).sum(axis=0)
            counted = replace(
                step, terminated=step.terminated & ~crashed, truncated=step.truncated & ~crashed
            )
        self._tally.watch(counted, is_reset)
        return step
