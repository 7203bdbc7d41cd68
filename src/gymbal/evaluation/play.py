"""`evaluate`: the scores of a policy over whole episodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from gymbal._utils.resources import available_memory
from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.info import has_rows, merge_masked_info, split_info
from gymbal.arrays.masks import has_all, has_any, select
from gymbal.arrays.tree import map_tree
from gymbal.batch.specs import on_device
from gymbal.core.arguments import Seed, check_int, world_seeds
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.status import EVALUATED, evaluating
from gymbal.core.step import Policy, Step, begin_episodes, map_result
from gymbal.evaluation.report import Report
from gymbal.wrappers.episode_stats import EpisodeStats
from gymbal.wrappers.folding import EVENTS
from gymbal.wrappers.teams import MEASURES, name_teams, summarise


def evaluate(
    env: Env,
    policy: Policy,
    episodes: int | None = None,
    *,
    seed: Seed = None,
    seeds: Sequence[int] | Array | None = None,
    success_key: str | None = None,
    progress: Callable[[int], object] | None = None,
    teams: Mapping[str, str] | None = None,
) -> Report:
    """Play whole episodes with a policy, and return a `Report` of their returns, lengths and successes.

    Episode `k` comes from world `k % num_envs`, because taking the first to finish would favour short ones.
    No pipeline in `env` learns meanwhile. Afterwards, `env` must be reset before it steps again.

    >>> import gymbal
    >>> with gymbal.make("MountainCar-v0", 2) as env:
    ...     report = evaluate(env, gymbal.random_policy(env.spec), 3, seed=0)
    >>> report.returns.tolist()
    [[-200.0], [-200.0], [-200.0]]

    Args:
        env: An Env in any array library, without `AutoReset`.
        policy: A function from a `Step` to the actions of all rows. If it has a method `reset_rows(mask)`,
            that is called first, with the rows that begin an episode.
        episodes: How many episodes to play. With `seeds`, it may be left out.
        seed: The seed of the first reset. Later episodes continue their world's random stream.
        seeds: In place of `seed`, one for each episode. Episode `k` then starts from `seeds[k]`, whatever
            the number of worlds.
        success_key: The entry of info that reports a success. By default it is `success` or `is_success`.
        progress: A function that is called with the number of finished episodes, whenever that grows.
        teams: The team of each agent, as in `Monitor`.
    """
    require_env(env, "evaluate")
    if seeds is not None and (isinstance(seeds, str | Mapping) or not isinstance(seeds, Sized)):
        raise UsageError(f"seeds must be a list or a range, with a seed for each episode, not {seeds!r}")
    episodes = check_int("episodes", len(seeds) if episodes is None and seeds is not None else episodes, 1)
    if not callable(policy):
        raise UsageError(f"policy must be a function from a step to actions, not {type(policy).__name__}")
    if not (progress is None or callable(progress)):
        raise UsageError(f"progress must be a function that takes a count, not {progress!r}")
    if 2 * 8 * (len(MEASURES) + 1) * episodes * len(env.spec.agents) > available_memory():
        raise UsageError(f"a report of {episodes:,} episodes does not fit in memory")
    own = None if seeds is None else _check_seeds(seeds, seed, episodes, env.spec)
    stats = EpisodeStats(replace(env.spec, device=None), success_key)
    scores = _Scores(env.spec, episodes, stats, name_teams(env.spec.agents, teams), own)
    status, token, start = env._call_status, evaluating.set(True), None
    try:
        start = scores.begin(env, None, seed)
        _play(env, start, policy, scores, progress)
    finally:
        evaluating.reset(token)
        if start is not None:
            status.stop(status.refusal or EVALUATED)
    return scores.report()


def _check_seeds(seeds: Sequence[int] | Array, seed: Seed, episodes: int, spec: Spec) -> list[int]:
    if seed is not None:
        raise UsageError(
            "give `seed`, for one reset of all worlds, or `seeds`, for each episode, but not both"
        )
    if len(seeds) != episodes:
        raise UsageError(f"seeds needs one entry for each of the {episodes} episodes, but has {len(seeds)}")
    if not spec.can_reseed and spec.num_envs > 1:
        raise UsageError("these worlds cannot be seeded one by one: give `seed`, or evaluate in one world")
    return [check_int("a seed", each, 0) for each in seeds]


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
            step = scores.begin(env, again)
            latest = _merge_reset(latest, step, on_device(again.repeat(len(env.spec.agents)), env.spec))
        else:
            begin_episodes(policy, latest.first)
            step = latest = env.step(policy(latest), where=None if has_all(wanted) else wanted)


def _merge_reset(before: Step, start: Step, rows: Array) -> Step:
    """A reset of `rows` and the step before it as one, so that a policy with a memory misses neither."""
    events = {name: select(rows, getattr(start, name), getattr(before, name)) for name in EVENTS}
    return replace(start, info=merge_masked_info([(before.info, ~rows), (start.info, rows)]), **events)


class _Scores:
    """The results of the episodes so far. World `w` plays the episodes `w`, `w + num_envs` and so on."""

    def __init__(
        self, spec: Spec, episodes: int, stats: EpisodeStats, teams: tuple[str, ...], seeds: list[int] | None
    ) -> None:
        self._spec, self._episodes, self._stats, self._teams = spec, episodes, stats, teams
        self._results = np.full((len(MEASURES) + 1, episodes, len(spec.agents)), np.nan)
        """The `MEASURES`, and whether the episode terminated."""
        self._given_seeds = seeds
        self._seeds: list[int | None] = [None] * episodes
        self._infos: dict[tuple[int, int], dict[str, Any]] = {}
        self._playing = np.arange(spec.num_envs)
        """The number of each world's episode."""
        self._crashes, self._agent_crashes = 0, np.zeros(len(spec.agents), int)
        self.done = 0
        self.wanted: Array = self._playing < episodes
        """`[num_envs]` bool: the world has an episode to play."""

    def begin(self, env: Env, where: Array | None, seed: Seed = None) -> Step:
        """Reset the worlds in `where`, or else all, and note the seeds from which their episodes begin."""
        status, given, num_envs = env._call_status, self._given_seeds, self._spec.num_envs
        if given is None and seed is None:
            return env.reset(where=where)
        worlds = np.flatnonzero(self.wanted if where is None else where).tolist()
        episodes = dict(zip(worlds, self._playing[worlds].tolist(), strict=True))
        seeds = world_seeds(seed, num_envs) or [None] * num_envs
        if given is not None:
            for world, episode in episodes.items():
                seeds[world] = given[episode]
        while True:  # `max_restarts` ends it, if a seed always fails
            failures = status.failed_resets
            step = env.reset(seed=seed if given is None else seeds, where=where)
            if status.failed_resets == failures:
                break
            if given is None:
                return step  # which worlds have kept their seeds is unknown
            self._crashes += 1
        for world, episode in episodes.items():
            self._seeds[episode] = seeds[world]
        return step

    def add(self, step: Step) -> None:
        self._stats.count(step)
        agents, wanted = len(self._spec.agents), self.wanted
        if len(rows := np.flatnonzero((step.terminated | step.truncated) & wanted.repeat(agents))):
            self._add_lives(rows, step)
        finished = step.world_done & wanted
        if has_any(step.crashed):
            crashed = step.crashed.reshape(-1, agents) & wanted[:, None]
            lost = crashed.any(axis=1)
            self._crashes += int(lost.sum())
            self._agent_crashes += crashed.sum(axis=0)
            self._results[:, self._playing[lost]] = np.nan
            finished = finished & ~lost
            for episode in self._playing[lost].tolist() if self._given_seeds is None else ():
                self._seeds[episode] = None
        if has_any(finished):
            self._playing[finished] += len(finished)
            self.done += int(finished.sum())
            self.wanted = self._playing < self._episodes

    def _add_lives(self, rows: Array, step: Step) -> None:
        """Record the lives that `rows` have ended. An agent that respawns has its lives added up."""
        worlds, agents = np.divmod(rows, len(self._spec.agents))
        episodes = self._playing[worlds]
        earlier = self._results[:, episodes, agents]
        # A NaN length marks an agent's first life. A NaN return is a result, and must stay.
        old_return, old_length, old_once, *_ = np.where(np.isnan(earlier[1]), 0, earlier)
        new_return, new_length, once, at_end = self._stats.row_state["last"][rows].T
        self._results[:, episodes, agents] = (
            old_return + new_return,
            old_length + new_length,
            np.maximum(old_once, once),
            at_end,
            step.terminated[rows],
        )
        if info := {name: x for name, x in step.info.items() if has_rows(x, len(step.valid))}:
            infos = split_info(map_tree(lambda column: column[rows], info), len(rows))
            self._infos.update(zip(zip(episodes.tolist(), agents.tolist(), strict=True), infos, strict=True))

    def report(self) -> Report:
        returns, lengths, once, at_end, terminated = self._results
        if not self._stats.knows_success:
            once[:] = at_end[:] = np.nan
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
            seeds=self._seeds,
            teams=dict(zip(self._spec.agents, self._teams, strict=True)),
            infos=self._infos,
        )
