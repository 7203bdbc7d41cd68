"""Scoring a policy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gymbal._utils.resources import available_memory
from gymbal.arrays.backend import Array, namespace, to_device_of
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.tree import Tree
from gymbal.batch.faults import crashed_rows
from gymbal.core.arguments import Seed, check_int
from gymbal.core.device import map_record
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError
from gymbal.core.info import overlay_info
from gymbal.core.learning import is_evaluating
from gymbal.core.step import Info, Policy, Step
from gymbal.core.wrapper import Wrapper
from gymbal.wrappers.monitor import Monitor
from gymbal.wrappers.teams import MEASURES, summarise

_NEWS = ("reward", "raw_reward", "valid", "first", "terminated", "truncated")
"""What a Step says only once."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Report:
    """What `evaluate` saw. The arrays are `[episodes, agents]` float64, NaN for an absent agent."""

    returns: Array
    """Of `raw_reward`."""
    lengths: Array
    """In actions."""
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
    finish would favour short episodes. No pipeline in `env` learns meanwhile.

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
    watched, token = _Watched(env), is_evaluating.set(True)
    try:
        monitor = Monitor(watched, success_key, teams=teams)
        return _play(monitor, lambda: policy(watched.latest), episodes, seed, progress)
    finally:
        is_evaluating.reset(token)


class _Watched(Wrapper):
    """It gives steps in NumPy, without observations. `latest` is what the policy is to see."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.spec = replace(env.spec, device=None)

    def reset(self, **arguments: Any) -> Step:
        start = self.env.reset(**arguments)
        where = arguments["where"]
        self.latest = start if where is None else self._lay_over_latest(start, where)
        return self._on_host(start)

    def step(self, actions: Tree, **arguments: Any) -> Step:
        self.latest = self.env.step(actions, **arguments)
        return self._on_host(self.latest)

    def _on_host(self, step: Step) -> Step:
        return step if self.env.spec.device is None else map_record(to_numpy, replace(step, observation=None))

    def _lay_over_latest(self, start: Step, where: Array) -> Step:
        """The policy has yet to see the other worlds' last step, and one with a memory must not miss it."""
        rows, before = where.repeat(len(self.spec.agents)), self.latest
        pick = partial(namespace(start.valid).where, to_device_of(rows, start.valid))
        news = {name: pick(getattr(start, name), getattr(before, name)) for name in _NEWS}
        info = _lay_info(before.info, start.info, rows) if self.env.spec.device is None else start.info
        return replace(start, info=info, **news)


def _lay_info(earlier: Info, later: Info, rows: Array) -> Info:
    """A user's Env may also report things that have no rows. Of those, the later one holds."""

    def has_rows(entry: Any) -> bool:
        if isinstance(entry, Mapping):
            return all(map(has_rows, entry.values()))
        return isinstance(entry, np.ndarray) and entry.shape[:1] == rows.shape

    others = {name: entry for name, entry in (earlier | later).items() if not has_rows(entry)}
    earlier, later = ({name: x for name, x in info.items() if has_rows(x)} for info in (earlier, later))
    return overlay_info(earlier, later, rows) | others


def _play(
    monitor: Monitor,
    act: Callable[[], Tree],
    episodes: int,
    seed: Seed,
    progress: Callable[[int], object] | None,
) -> Report:
    num_envs, agents = monitor.spec.num_envs, len(monitor.spec.agents)
    results = np.full((len(MEASURES) + 1, episodes, agents), np.nan)
    playing = np.arange(num_envs)  # the number of each world's episode
    done, crashes, agent_crashes = 0, 0, np.zeros(agents, int)
    step = monitor.reset(seed=seed)
    while True:
        wanted = playing < episodes
        rows = np.flatnonzero((step.terminated | step.truncated) & wanted.repeat(agents))
        if len(rows):
            _enter(
                results,
                playing[rows // agents],
                rows % agents,
                monitor._tally.last[:, rows],
                step.terminated[rows],
            )
        counted = ended = step.world_done & wanted
        if (cut := crashed_rows(step.info)) is not None:
            cut = cut.reshape(num_envs, agents) & wanted[:, None]
            lost = cut.any(axis=1)
            crashes, agent_crashes = crashes + int(lost.sum()), agent_crashes + cut.sum(axis=0)
            results[:, playing[lost]] = np.nan
            counted = ended & ~lost
        if ended.any():
            playing[counted] += num_envs
            done += int(counted.sum())
            if progress is not None and counted.any():
                progress(done)
            if done == episodes:
                break
            wanted = playing < episodes
            if (again := ended & wanted).any():
                step = monitor.reset(where=again)
                continue
        step = monitor.step(act(), where=None if wanted.all() else wanted)
    if not monitor._tally.knows_success:
        results[2:4] = np.nan
    returns, lengths, once, at_end, terminated = results
    took_part = ~np.isnan(lengths)
    totals = (
        took_part.sum(axis=0),
        np.where(took_part, results[: len(MEASURES)], 0).sum(axis=1),
        agent_crashes,
    )
    return Report(
        returns=returns,
        lengths=lengths,
        success_once=once,
        success_at_end=at_end,
        terminated=terminated,
        crashed=crashes,
        by_agent=summarise(monitor.spec.agents, *totals),
        by_team=summarise(monitor._teams, *totals),
    )


def _enter(results: Array, episodes: Array, agents: Array, measures: Array, terminated: Array) -> None:
    """An agent that comes back has several lives in one episode of its world. They count as one."""
    earlier = np.nan_to_num(results[:3, episodes, agents], posinf=np.inf, neginf=-np.inf)
    results[:2, episodes, agents] = earlier[:2] + measures[:2]
    results[2, episodes, agents] = np.maximum(earlier[2], measures[2])
    results[3:, episodes, agents] = measures[3], terminated
