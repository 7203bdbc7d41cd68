"""`Report`, the result of `evaluate`, and `compare`, the difference between two."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gymbal._utils.files import as_path, write_whole
from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError, require_known
from gymbal.evaluation import intervals
from gymbal.evaluation.csv import to_csv
from gymbal.evaluation.intervals import Interval

_TABLES = {"return": "returns", "length": "lengths"}
_SHARES = {"success": "success_once"} | {x: x for x in ("success_once", "success_at_end", "terminated")}


@dataclass(frozen=True, kw_only=True, eq=False)
class Report:
    """The result of `evaluate`: each episode's return, length and success, with scores over all episodes.

    The arrays are `[episodes, agents]` float64, with NaN for an agent that took no part in an episode.
    """

    returns: Array
    """Each episode's sum of `raw_reward`."""
    lengths: Array
    """Each episode's number of actions."""
    success_once: Array
    """1 if any step of the episode was a success, and else 0. NaN if the simulator does not report it."""
    success_at_end: Array
    """The same, for the episode's last step."""
    terminated: Array
    """1 if the episode terminated, and 0 if it was only truncated."""
    crashed: int = 0
    """The number of episodes that a restart cut short. They are left out, and their worlds played another."""
    by_agent: dict[str, dict[str, float]]
    """For each agent, what `Monitor.summary` gives."""
    by_team: dict[str, dict[str, float]]
    """The same, over the episodes of all of a team's agents."""
    seeds: list[int | None] = field(repr=False)
    """Each episode's seed, or None if it went on from its world's random stream."""
    teams: dict[str, str]
    """Each agent's team."""
    infos: Mapping[tuple[int, int], dict[str, Any]] = field(repr=False)
    """The info of the last step, by the numbers of the episode and the agent, if there was any."""

    def score(
        self, measure: str = "return", *, statistic: Literal["mean", "iqm"] = "mean", agent: str | None = None
    ) -> float:
        """The mean, or another statistic, of a measure over all episodes.

        Args:
            measure: "return", "length", "success_once" (or "success"), "success_at_end" or "terminated".
            statistic: "mean", or "iqm" for the interquartile mean.
            agent: The name of the one agent or team that counts. By default all agents do.

        Raises:
            UsageError: A success is asked for that the simulator does not report, or a return is NaN.
        """
        return intervals.estimate(self._table(measure, agent), statistic)

    def interval(
        self,
        measure: str = "return",
        *,
        statistic: Literal["mean", "iqm"] = "mean",
        agent: str | None = None,
        confidence: float = 0.95,
    ) -> Interval:
        """The confidence interval of `score`, as `(low, high)`. The other arguments are those of `score`.

        One agent's rate of success or termination gets Wilson's interval. Anything else gets the percentile
        bootstrap, which gives NaN for a single episode. Its draws are fixed, so each call gives the same.
        """
        table = self._table(measure, agent)
        if _is_share(measure, statistic, table) and len(flags := table[~np.isnan(table)]):
            return intervals.wilson(flags, confidence)
        return intervals.percentiles(intervals.resample(table, statistic, 0), confidence)

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each episode and each agent that took part.

        Its keys are `episode`, `seed`, `agent`, `return`, `length`, `success_once`, `success_at_end`,
        `terminated`, and `info` for the info of the last step. An unknown seed or success is None.
        """
        agents = list(self.teams)

        def row(at: tuple[int, int]) -> dict[str, Any]:
            flags = {name: getattr(self, name)[at] for name in _SHARES.values()}
            return {
                "episode": at[0],
                "seed": self.seeds[at[0]],
                "agent": agents[at[1]],
                "return": float(self.returns[at]),
                "length": int(self.lengths[at]),
                **{name: None if np.isnan(flag) else bool(flag) for name, flag in flags.items()},
                "info": self.infos.get(at, {}),
            }

        return [row((episode, agent)) for episode, agent in np.argwhere(~np.isnan(self.lengths)).tolist()]

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `rows` as a CSV file, with a column for each entry of info."""
        write_whole(as_path(path), to_csv(self.rows()))

    def _table(self, measure: str, agent: str | None) -> Array:
        require_known("measure", [measure], [*_TABLES, *_SHARES])
        table: Array = getattr(self, (_TABLES | _SHARES)[measure])
        if agent is not None:
            require_known("agent or team", [agent], [*self.teams, *self.by_team])
            names = self.teams.keys() if agent in self.teams else self.teams.values()
            table = table[:, [name == agent for name in names]]
        if measure in _SHARES and np.isnan(getattr(self, _SHARES[measure])).all():
            raise UsageError("the simulator reported no success: name its entry of info with `success_key`")
        if measure == "return" and len(lost := np.argwhere(np.isnan(self.returns) & ~np.isnan(self.lengths))):
            raise UsageError(f"the return of episode {lost[0, 0]} is NaN, so the returns have no score")
        return table


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`. It prints as a sentence."""

    measure: str
    """What was compared, such as "return"."""
    statistic: str
    """Either "mean" or "iqm"."""
    difference: float
    """The score of the first report, minus that of the second."""
    interval: Interval
    """The confidence interval of the difference. If it holds 0, chance may explain that."""
    confidence: float
    """The level of the interval, such as 0.95."""
    paired: bool
    """Whether the episodes were compared seed by seed."""

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"{self.statistic} {self.measure} differs by {self.difference:+.4g} ({100 * self.confidence:g}% "
            f"interval {low:+.4g} to {high:+.4g}, {'paired by seed' if self.paired else 'unpaired'})"
        )


def compare(
    a: Report,
    b: Report,
    measure: str = "return",
    *,
    statistic: Literal["mean", "iqm"] = "mean",
    agent: str | None = None,
    confidence: float = 0.95,
) -> Comparison:
    """Compare two reports of `evaluate`: the score of `a` minus that of `b`, with a confidence interval.

    If both played the same seeds, in any order, episodes are paired. What a hard start costs both then
    cancels, and the interval is narrower. The other arguments are those of `Report.interval`.

    >>> import gymbal
    >>> with gymbal.make("CartPole-v1", 4) as env:
    ...     lean = gymbal.evaluate(env, lambda step: step.observation[:, 3] > 0, seeds=range(20))
    ...     left = gymbal.evaluate(env, lambda step: [0] * 4, seeds=range(20))
    >>> result = compare(lean, left)
    >>> result.paired, result.interval[0] > 100
    (True, True)
    """
    if not (isinstance(a, Report) and isinstance(b, Report)):
        raise UsageError(
            f"compare takes two reports of `evaluate`, not {type(a).__name__} and {type(b).__name__}"
        )
    one, other = a._table(measure, agent), b._table(measure, agent)
    seeds = [[seed for seed in report.seeds if seed is not None] for report in (a, b)]
    is_paired = len(one) == len(other) == len(seeds[0]) and sorted(seeds[0]) == sorted(seeds[1])
    is_paired &= one.shape == other.shape
    if is_paired:
        one, other = (
            x[np.argsort(order, kind="stable")] for x, order in zip((one, other), seeds, strict=True)
        )
    if all(_is_share(measure, statistic, x) and not np.isnan(x).any() for x in (one, other)):
        interval = intervals.newcombe(one[:, 0], other[:, 0], is_paired, confidence)
    else:
        of_one = intervals.resample(one, statistic, seed=0)
        of_other = intervals.resample(other, statistic, seed=0 if is_paired else 1)
        interval = intervals.percentiles(of_one - of_other, confidence)
    return Comparison(
        measure=measure,
        statistic=statistic,
        difference=intervals.estimate(one, statistic) - intervals.estimate(other, statistic),
        interval=interval,
        confidence=confidence,
        paired=is_paired,
    )


def _is_share(measure: str, statistic: str, table: Array) -> bool:
    """Whether the score is a share of independent trials."""
    return measure in _SHARES and statistic == "mean" and table.shape[1] == 1
