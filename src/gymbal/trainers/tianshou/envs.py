"""Tianshou's two interfaces, a vector env and one env, over a View."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from tianshou.data import CollectStats
from tianshou.env import BaseVectorEnv

from gymbal.arrays.backend import Array
from gymbal.core.arguments import Seed, Seeds, check_int, world_seeds
from gymbal.core.errors import UsageError
from gymbal.trainers._common.attributes import ask_rows
from gymbal.trainers._common.choices import from_zero, legal_space
from gymbal.trainers._common.subsets import check_ids
from gymbal.trainers.tianshou.views import Outcome, View


@dataclass(kw_only=True)
class RawStats(CollectStats):  # type: ignore[misc]
    """A `collect_stats_class` whose returns are raw. Tianshou's own adds up the rewards that it learns on."""

    def update_at_episode_done(
        self, episode_batch: Any, episode_return: Any, refresh_sequence_stats: bool = False
    ) -> None:
        episode = episode_batch.info.get("episode")
        if episode is not None and episode["l"][-1]:  # the buffer has zeros where an info lacks an entry
            super().update_at_episode_done(episode_batch, episode["r"][-1], refresh_sequence_stats)


class TianshouVectorEnv(BaseVectorEnv):  # type: ignore[misc]
    """A vector env for a Collector. Of its base, which needs workers, it uses only the lookup of spaces."""

    is_async = False
    RawStats = RawStats

    def __init__(self, view: View) -> None:
        self._view, self.env_num, self.is_closed = view, view.count, False
        self.agents, self.num_agents = list(view.spec.agents), len(view.spec.agents)
        self.agent_idx = {agent: number for number, agent in enumerate(self.agents)}
        self.infos = view.infos
        self._spaces = {
            "observation_space": [view.spec.observation_space] * view.count,
            "action_space": [_action_space(view, number) for number in range(view.count)],
        }

    def reset(
        self, env_id: Any = None, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, Array]:
        """Reset these envs. `seed` is as for the method of that name, and also seeds random actions."""
        ids, seeds = check_ids(env_id, self.env_num), self._seeds(seed)
        first = self._view.reset(ids, seeds and seeds[:: self._view.width], options)
        for number, each in enumerate(seeds or ()):
            if each is not None and number in ids:
                self._spaces["action_space"][number].seed(each)
        return first

    def step(self, action: Any, id: Any = None) -> Outcome:
        ids = check_ids(id, self.env_num)
        outcome = self._view.step(action, ids)
        for info, number in zip(outcome[-1], ids.tolist(), strict=True):
            info["env_id"] = number
        return outcome

    def seed(self, seed: Seed = None) -> list[list[int | None]]:
        """Reset all envs, as Tianshou's own do, with a list of seeds or with `seed + i` for env `i`."""
        self.reset(seed=seed)
        return [[each] for each in self._seeds(seed) or [None] * self.env_num]

    def render(self) -> list[Any]:
        return [_render(self._view, number // self._view.width) for number in range(self.env_num)]

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        ids = check_ids(id, self.env_num)
        if key in self._spaces:
            return [self._spaces[key][number] for number in ids]
        if key in ("agents", "agent_idx", "num_agents"):
            return [getattr(self, key)] * len(ids)
        env, rows = self._view.env, ids * (self._view.spec.rows // self.env_num)
        return ask_rows(env, rows.tolist(), partial(env.get_attr, key))

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        self._view.env.set_attr(key, value, where=self._view.where(check_ids(id, self.env_num)), create=True)

    def close(self) -> None:
        self.is_closed = True
        self._view.env.close()

    def _seeds(self, seed: Seed) -> Seeds:
        if np.isscalar(seed):
            return [check_int("seed", seed, 0) + number for number in range(self.env_num)]
        return world_seeds(seed, self.env_num)


class TianshouEnv(gymnasium.Env[Any, Any]):
    """One world as a Gymnasium env, which is the only kind that a Collector takes without a vector env."""

    RawStats = RawStats

    def __init__(self, view: View) -> None:
        self._view, self._ids = view, np.zeros(1, int)
        self.agents, self.num_agents = list(view.spec.agents), len(view.spec.agents)
        self.agent_idx = {agent: number for number, agent in enumerate(self.agents)}
        self.infos = view.infos
        self.observation_space, self.action_space = view.spec.observation_space, _action_space(view, 0)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        obs, infos = self._view.reset(self._ids, [seed], options)
        if seed is not None:
            super().reset(seed=int(seed))
            self.action_space.seed(int(seed))
        return obs[0], infos[0]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, infos = self._view.step([action], self._ids)
        return obs[0], reward[0].tolist(), bool(terminated[0]), bool(truncated[0]), infos[0]

    def seed(self, seed: int | None = None) -> None:
        """Reset with this seed, as Tianshou's PettingZooEnv does."""
        self.reset(seed=seed)

    def render(self) -> Any:
        return _render(self._view, 0)

    def close(self) -> None:
        self._view.env.close()


def _action_space(view: View, number: int) -> Any:
    """The action space of one env, with a generator of its own."""
    space: Any = copy.deepcopy(from_zero(view.spec.action_space))
    if view.legal is not None:
        space = legal_space(space)
        space.legal = view.legal[number]
    space.seed(None)
    return space


def _render(view: View, world: int) -> Any:
    """A picture, unless the simulator was made to give text or to draw in a window."""
    where = np.arange(view.spec.num_envs) == world
    try:
        is_own = view.env.get_attr("render_mode", where=where)[0] in ("human", "ansi")
    except UsageError:
        is_own = False
    return view.env.call("render", where=where)[0] if is_own else view.env.render(world)
