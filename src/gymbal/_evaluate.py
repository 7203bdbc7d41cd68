"""`evaluate`: the scores of a policy over whole episodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gymbal._utils.resources import available_memory
from gymbal.arrays.backend import Array, copy, is_numpy, namespace, to_device_of
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.arrays.info import Info, overlay_info
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import map_tree
from gymbal.core.arguments import Seed, check_int
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.status import EVALUATED, evaluating
from gymbal.core.step import Policy, Step, map_result
from gymbal.wrappers.episode_stats import EpisodeStats
from gymbal.wrappers.folding import EVENTS
from gymbal.wrappers.teams import MEASURES, name_teams, summarise


@dataclass(frozen=True, kw_only=True, eq=False)
class Report:
    """The result of `evaluate`. The arrays are `[episodes, agents]` float64, NaN for an absent agent."""

    returns: Array
    """The sums of `raw_reward`."""
    lengths: Array
    """The numbers of actions."""
    success_once: Array
    """As in `Monitor`, it is NaN if the simulator reports no success."""
    success_at_end: Array
    terminated: Array
    """1 if the episode terminated, and 0 if it was only truncated."""
    crashed: int = 0
    """The episodes that a restart cut short. They are left out, and their worlds played another."""
    by_agent: dict[str, dict[str, float]]
    """For each agent, what `Monitor.summary` gives."""
    by_team: dict[str, dict[str, float]]
    """The same, over the episodes of all of a team's agents."""


def evaluate(
    env: Env,
    policy: Policy,
    episodes: int,
    *,
    seed: Seed = None,
    success_key: str | None = None,
    progress: Callable[[int], object] | None = None,
    teams: Mapping[str, str] | None = None,
) -> Report:
    """Play `episodes` whole episodes. `progress` is told how many are done, whenever that grows.

    `seed` goes to one full reset. Episode `k` comes from world `k % num_envs`: taking the first to
    finish would favour short episodes. No pipeline in `env` learns meanwhile. Afterwards, `env` must be
    reset before it steps again. A policy that has `reset_rows(mask)` is told the rows that begin an episode,
    before it acts for them.

    >>> import gymbal
    >>> with gymbal.make("MountainCar-v0", 2) as env:
    ...     report = evaluate(env, gymbal.random_policy(env.spec), 3, seed=0)
    >>> report.returns.tolist()
    [[-200.0], [-200.0], [-200.0]]
    """
    require_env(env, "evaluate")
    episodes = check_int("episodes", episodes, 1)
    if not callable(policy):
        raise UsageError(f"policy must be a function from a step to actions, not {type(policy).__name__}")
    if not (progress is None or callable(progress)):
        raise UsageError(f"progress must be a function that takes a count, not {progress!r}")
    if 2 * 8 * (len(MEASURES) + 1) * episodes * len(env.spec.agents) > available_memory():
        raise UsageError(f"a report of {episodes:,} episodes does not fit in memory")
    stats = EpisodeStats(replace(env.spec, device=None), success_key)
    scores = _Scores(env.spec, episodes, stats, name_teams(env.spec.agents, teams))
    status, token, start = env._call_status, evaluating.set(True), None
    try:
        start = env.reset(seed=seed)
        _play(env, start, policy, scores, progress)
    finally:
        evaluating.reset(token)
        if start is not None:
            status.stop(status.refusal or EVALUATED)
    return scores.report()


def _play(
    env: Env, step: Step, policy: Policy, scores: _Scores, progress: Callable[[int], object] | None
) -> None:
    latest = step
    while True:
        done_before, on_host = scores.done, step
        if env.spec.device is not None:
            on_host = map_result(to_numpy, replace(step, observation=None))
        scores.add(on_host)
        if progress is not None and scores.done > done_before:
            progress(scores.done)
        if not has_any(wanted := scores.wanted):
            return
        if has_any(again := on_host.world_done & wanted):
            step = env.reset(where=again)
            latest = _lay_over(latest, step, again.repeat(len(env.spec.agents)))
        else:
            if hasattr(policy, "reset_rows") and has_any(to_numpy(latest.first)):
                policy.reset_rows(copy(latest.first))
            step = latest = env.step(policy(latest), where=None if has_all(wanted) else wanted)


def _lay_over(before: Step, start: Step, rows: Array) -> Step:
    """A reset of `rows` and the step before it as one, so that a policy with a memory misses neither."""
    pick = partial(namespace(start.valid).where, to_device_of(rows, start.valid))
    events = {name: pick(getattr(start, name), getattr(before, name)) for name in EVENTS}
    info = _lay_info(map_tree(to_numpy, before.info), map_tree(to_numpy, start.info), rows)
    if not is_numpy(start.valid):
        info = map_tree(partial(to_device, device=start.valid.device), info)
    return replace(start, info=info, **events)


def _lay_info(earlier: Info, later: Info, rows: Array) -> Info:
    """`later` in `rows`, and `earlier` elsewhere. Of an entry without rows, from a user's Env, the later."""

    def has_rows(entry: Any) -> bool:
        if isinstance(entry, Mapping):
            return all(map(has_rows, entry.values()))
        return isinstance(entry, np.ndarray) and entry.shape[:1] == rows.shape

    others = {name: entry for name, entry in (earlier | later).items() if not has_rows(entry)}
    earlier, later = ({name: x for name, x in info.items() if has_rows(x)} for info in (earlier, later))
    return overlay_info(earlier, later, rows) | others


class _Scores:
    """The results of the episodes so far. World `w` plays the episodes `w`, `w + num_envs` and so on."""

    def __init__(self, spec: Spec, episodes: int, stats: EpisodeStats, teams: tuple[str, ...]) -> None:
        self._spec, self._episodes, self._stats, self._teams = spec, episodes, stats, teams
        self._results = np.full((len(MEASURES) + 1, episodes, len(spec.agents)), np.nan)
        """The `MEASURES`, and whether the episode terminated."""
        self._playing = np.arange(spec.num_envs)
        """The number of each world's episode."""
        self._crashes, self._agent_crashes = 0, np.zeros(len(spec.agents), int)
        self.done = 0
        self.wanted: Array = self._playing < episodes
        """`[num_envs]` bool: the world has an episode to play."""

    def add(self, step: Step) -> None:
        self._stats.count(step)
        agents, wanted = len(self._spec.agents), self.wanted
        if len(rows := np.flatnonzero((step.terminated | step.truncated) & wanted.repeat(agents))):
            self._add_lives(rows, step.terminated[rows])
        finished = step.world_done & wanted
        if has_any(step.crashed):
            crashed = step.crashed.reshape(-1, agents) & wanted[:, None]
            lost = crashed.any(axis=1)
            self._crashes += int(lost.sum())
            self._agent_crashes += crashed.sum(axis=0)
            self._results[:, self._playing[lost]] = np.nan
            finished &= ~lost
        if has_any(finished):
            self._playing[finished] += len(finished)
            self.done += int(finished.sum())
            self.wanted = self._playing < self._episodes

    def _add_lives(self, rows: Array, terminated: Array) -> None:
        """Enter the lives that `rows` have ended. Those of one agent in one episode count as one."""
        worlds, agents = np.divmod(rows, len(self._spec.agents))
        results, episodes, life = self._results, self._playing[worlds], self._stats.row_state["last"][rows].T
        earlier = np.nan_to_num(results[:3, episodes, agents], posinf=np.inf, neginf=-np.inf)
        results[:2, episodes, agents] = earlier[:2] + life[:2]
        results[2, episodes, agents] = np.maximum(earlier[2], life[2])
        results[3:, episodes, agents] = life[3], terminated

    def report(self) -> Report:
        if not self._stats.knows_success:
            self._results[2:4] = np.nan
        returns, lengths, once, at_end, terminated = self._results
        took_part = ~np.isnan(lengths)
        sums = np.where(took_part, self._results[: len(MEASURES)], 0).sum(axis=1)
        totals = took_part.sum(axis=0), sums, self._agent_crashes
        return Report(
            returns=returns,
            lengths=lengths,
            success_once=once,
            success_at_end=at_end,
            terminated=terminated,
            crashed=self._crashes,
            by_agent=summarise(self._spec.agents, *totals),
            by_team=summarise(self._teams, *totals),
        )
