"""`Monitor`: the statistics of episodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, overload

import numpy as np

from gymbal.arrays.backend import Array, copy, namespace
from gymbal.core.env import Env
from gymbal.core.errors import unknown
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.wrappers.episode_stats import EpisodeStats
from gymbal.wrappers.teams import MEASURES, name_teams


class Monitor(Wrapper):
    """A wrapper that keeps the returns, lengths and successes of finished episodes.

    A return is the sum of `raw_reward`. Abandoned and crashed episodes are left out.

    Args:
        env: The batch.
        success_key: The entry of info that reports success, by default `success` or `is_success`. Success is
            NaN until it is first reported. From then on, a step without it, or with NaN, counts as none.
        teams: The team of each agent, which is by default its name without its number.

    >>> import gymbal
    >>> with Monitor(gymbal.make("MountainCar-v0", 2)) as env:
    ...     step = env.reset(seed=0)
    ...     while not step.world_done.all():
    ...         step = env.step([1, 1])
    >>> env.last["return"].tolist(), env.summary()["episodes"]
    ([-200.0, -200.0], 2)
    """

    shared_attributes = ("_stats", "_reported")
    unsaved_attributes = ("_teams",)

    def __init__(
        self, env: Env, success_key: str | None = None, *, teams: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(env)
        self.spec = replace(env.spec, counts_episodes=True)
        self._stats = EpisodeStats(env.spec, success_key)
        self._teams = name_teams(env.spec.agents, teams)
        self._reported: Array | float = 0.0
        """The totals when `recent` was last called."""
        self.row_state = self._stats.row_state

    @property
    def last(self) -> dict[str, Array]:
        """Each row's latest finished episode, as `[rows]` arrays or tensors that are NaN before one.

        The keys are `return`, `length` (in actions), `success_once` and `success_at_end`.
        """
        last = list(copy(self.row_state["last"].T))
        if not self._stats.knows_success:
            last[2:] = [namespace(x).full_like(x, np.nan) for x in last[2:]]
        return dict(zip(MEASURES, last, strict=True))

    @property
    def shared_state(self) -> dict[str, Any]:
        """The totals."""
        return self._stats.gymbal_get_state()

    @shared_state.setter
    def shared_state(self, state: dict[str, Any]) -> None:
        self._stats.gymbal_set_state(state)

    @overload
    def summary(self) -> dict[str, float]: ...
    @overload
    def summary(self, by: Literal["agent", "team"]) -> dict[str, dict[str, float]]: ...
    def summary(self, by: str | None = None) -> Any:
        """The means over all finished episodes.

        Args:
            by: "agent" or "team", for a dict of results by those names.

        Returns:
            `episodes`, `return_mean`, `length_mean`, `success_once_mean`, `success_at_end_mean`, and in
            `crashed` the number of episodes that a restart has cut short.
        """
        return self._means(self._stats.by_agent(), by)

    @overload
    def recent(self) -> dict[str, float]: ...
    @overload
    def recent(self, by: Literal["agent", "team"]) -> dict[str, dict[str, float]]: ...
    def recent(self, by: str | None = None) -> Any:
        """`summary`, over the episodes that have finished since this was last called."""
        totals = self._stats.by_agent()
        means, self._reported = self._means(totals - self._reported, by), totals
        return means

    def _means(self, totals: Array, by: str | None) -> Any:
        groups = {None: ("",) * len(self._teams), "agent": self.spec.agents, "team": self._teams}
        if by not in (None, "agent", "team"):
            raise unknown("grouping", str(by), ["agent", "team"])
        summaries = self._stats.summaries(groups[by], totals)
        return summaries if by else summaries[""]

    def on_step(self, step: Step) -> Step:
        self._stats.count(step)
        return step
