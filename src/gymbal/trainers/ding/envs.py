"""DI-engine's two interfaces, a BaseEnv and an env manager, over a WorldLease."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from ding.envs import BaseEnv, BaseEnvManager, BaseEnvTimestep
from ding.envs.env_manager.base_env_manager import EnvState
from ding.utils import ENV_MANAGER_REGISTRY, ENV_REGISTRY

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.tree import map_tree
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.trainers._common.subsets import check_ids
from gymbal.trainers.ding.batch import Folder, check_folder
from gymbal.trainers.ding.providers import EnvFactory, SharedEnv, WorldLease

_ONE_ID = np.zeros(1, int)
_MANAGER_ONLY = ("launch", "env_num", "ready_obs")


class _Common:
    """The spaces of an env or a manager. As the first base, it hides those that need a running simulator."""

    _lease: WorldLease
    _action_seed: int | None = None
    """The action space's seed, kept until the space is needed, which may start the simulator."""

    @property
    def observation_space(self) -> Any:
        return self._lease.spaces[0]

    @property
    def action_space(self) -> Any:
        space = self._lease.spaces[1]
        if self._action_seed is not None:
            space.seed(self._action_seed)
            self._action_seed = None
        return space

    @property
    def reward_space(self) -> Any:
        return self._lease.spaces[2]

    @property
    def infos(self) -> list[Info]:
        """The info of each env's latest step, with the entries that DI-engine cannot take."""
        return self._lease.infos()

    def _sample_action(self) -> Any:
        return map_tree(np.atleast_1d, self.action_space.sample())

    def __repr__(self) -> str:
        spec = self._lease.provider.spec
        state = "not started" if spec is None else f"{spec.observation_space}, {spec.action_space}"
        return f"gymbal {type(self).__name__}({state})"

    __str__ = __repr__  # or old Gym's would hide it


class DingEnv(_Common, BaseEnv):  # type: ignore[misc]
    """A `BaseEnv` of one row."""

    def __init__(self, lease: WorldLease) -> None:
        self._lease, self._dynamic_seed = lease, True

    def seed(self, seed: int, dynamic_seed: bool | None = True) -> None:
        self._dynamic_seed = dynamic_seed is None or bool(dynamic_seed)
        self._lease.seed(0, seed, self._dynamic_seed)
        self._seed = self._action_seed = int(seed)

    def reset(self, **options: Any) -> Any:
        if len(agents := self._lease.start()[0].spec.agents) > 1:
            raise UsageError(
                f"a BaseEnv has one agent, not {len(agents)}: pass the Env itself, or use the env manager "
                "that `name` registers"
            )
        if not self._dynamic_seed:
            self._action_seed = self._seed
        return self._lease.reset(_ONE_ID, options or None)[0]

    def step(self, action: Any) -> BaseEnvTimestep:
        (timestep,), _ = self._lease.step(_ONE_ID, [action])
        return timestep

    def random_action(self) -> Any:
        return self._sample_action()

    def enable_save_replay(
        self, path: Folder | None = "./video", *, replay_path: Folder | None = None
    ) -> None:
        """Record each episode from the next reset on. `replay_path` is DI-engine's name for `path`."""
        self._lease.record_videos({0: check_folder(replay_path or path)})

    def render(self, mode: str = "rgb_array", render_mode: str = "rgb_array") -> Array:
        """A picture. DI-engine's managers differ in the name of the argument."""
        if {mode, render_mode} != {"rgb_array"}:
            raise UsageError("the only render mode is 'rgb_array'")
        return self._lease.render(0)

    def close(self) -> None:
        self._lease.close()

    def __getattr__(self, key: str) -> Any:
        way_out = ": a factory gives a BaseEnv. For an env manager, pass the batch itself, or use `name`"
        raise AttributeError(f"DingEnv has no attribute {key!r}{way_out if key in _MANAGER_ONLY else ''}")

    @property
    def _env(self) -> DingEnv:
        """The env that DI-engine's evaluator renders. By its rules, there is none before the start."""
        if not self._lease.is_running:
            raise AttributeError("_env")
        return self


class DingManager(_Common, BaseEnvManager):  # type: ignore[misc]
    """An env manager with an env for each row. Of the config, it reads `episode_num` and `auto_reset`."""

    def __init__(self, lease: WorldLease, cfg: Mapping[str, Any] | None = None) -> None:
        self._lease, self._closed = lease, True
        self._cfg = {**self.default_config(), **(cfg or {})}
        self._env_ref = DingEnv(WorldLease(lease.provider, 1, is_registered=True))
        self._env_states: dict[int, EnvState] = {}
        self._ready_obs: dict[int, Any] = {}
        self._options: dict[int, dict[str, Any] | None] = {}

    @property
    def env_num(self) -> int:
        return self._lease.count * len(self._lease.spec.agents)

    @property
    def done(self) -> bool:
        return not self._closed and bool(super().done)

    @property
    def ready_imgs(self) -> dict[int, Array]:
        agents = len(self._lease.spec.agents)
        return {number: self._lease.render(number // agents) for number in self.ready_obs_id}

    def seed(self, seed: int | Sequence[int] | Mapping[int, int], dynamic_seed: bool | None = None) -> None:
        """Seed the next resets, from a list or a dict by env, or with `seed + i` for world `i`."""
        if isinstance(seed, Integral):
            seeds = {world: check_int("seed", seed, 0) + world for world in range(self._lease.count)}
        else:
            seeds = self._by_world("seed", seed)
        for world, each in seeds.items():
            self._lease.seed(world, each, dynamic_seed is None or bool(dynamic_seed))
        if 0 in seeds:
            self._action_seed = int(seeds[0])

    def launch(self, reset_param: Mapping[int, Any] | None = None) -> None:
        if not self._closed:
            raise UsageError("this env manager is running: close it before you launch it again")
        self._lease.start()
        self._closed, self._episodes = False, np.zeros(self.env_num, int)
        self._env_states = dict.fromkeys(range(self.env_num), EnvState.INIT)
        self._options = {}
        self.reset(reset_param)

    def reset(self, reset_param: Mapping[int, Any] | None = None) -> None:
        """Reset all envs, or those in `reset_param`, each with its options from now on."""
        self._check_closed()
        if reset_param:
            self._options |= self._by_world("reset_param", reset_param)
        ids = list(range(self.env_num) if reset_param is None else reset_param)
        with self._lease.guard.call(resets_all=len(ids) == self.env_num):
            self._restart(ids)

    def step(self, actions: Mapping[int, Any]) -> dict[int, BaseEnvTimestep]:
        self._check_closed()
        if not isinstance(actions, Mapping):
            raise UsageError(f"actions must be a dict by env id, not {type(actions).__name__}")
        if not actions:
            return {}
        ids, limit = check_ids(list(actions), self.env_num), self._cfg["episode_num"]
        is_plain = self._cfg["auto_reset"] and self._episodes.max() + 1 < limit and not self._options
        at_once = is_plain and self._lease.can_restart_at_once(ids)
        with self._lease.guard.call():
            steps, observations = self._lease.step(ids, list(actions.values()), at_once)
            self._ready_obs.update(zip(actions, observations, strict=True))
            ended = [number for number, timestep in zip(actions, steps, strict=True) if timestep.done]
            self._episodes[ended] += 1
            if not at_once:
                for number in ended:
                    is_spent = self._episodes[number] >= limit
                    self._env_states[number] = EnvState.DONE if is_spent else EnvState.NEED_RESET
                if self._cfg["auto_reset"]:
                    self._restart([number for number in ended if self._episodes[number] < limit])
            return dict(zip(actions, steps, strict=True))

    def random_action(self) -> dict[int, Any]:
        return {number: self._sample_action() for number in self.ready_obs_id}

    def enable_save_replay(
        self, path: Folder | Sequence[Folder] | None = "./video", *, replay_path: Any = None
    ) -> None:
        """Record each world from its next reset on, in one folder, or in a list with one for each env."""
        given = replay_path or path
        is_list = isinstance(given, list | tuple)
        folders = self._by_world("path", given) if is_list else dict.fromkeys(range(self._lease.count), given)
        self._lease.record_videos({world: check_folder(folder) for world, folder in folders.items()})

    def close(self) -> None:
        self._closed, self._env_states = True, dict.fromkeys(self._env_states, EnvState.VOID)
        self._lease.close()

    def __getattr__(self, key: str) -> Any:
        # The base would look it up in its list of envs.
        raise AttributeError(f"{type(self).__name__} has no attribute {key!r}")

    def _check_closed(self) -> None:
        if self._closed:
            raise UsageError("this env manager is not running: call launch() first")

    def _restart(self, ids: Sequence[int]) -> None:
        """Reset these envs, with one call for all the worlds that have the same options."""
        agents, groups = len(self._lease.spec.agents), dict[int, tuple[Any, list[int]]]()
        for number in ids:
            options = self._options.get(number // agents) or None
            groups.setdefault(id(options), (options, []))[1].append(number)
        for options, group in groups.values():
            self._ready_obs.update(zip(group, self._lease.reset(np.array(group), options), strict=True))
            self._env_states |= dict.fromkeys(group, EnvState.RUN)

    def _by_world(self, name: str, given: Any) -> dict[int, Any]:
        """A dict by world, from a list or a dict by env. A world takes the entry of its first agent."""
        if isinstance(given, list | tuple | np.ndarray) and len(given) == self.env_num:
            given = dict(enumerate(given))
        if not isinstance(given, Mapping):
            raise UsageError(f"{name} needs an entry for each of the {self.env_num} envs, not {given!r}")
        agents = len(self._lease.spec.agents)
        ids = sorted(check_ids(list(given), self.env_num).tolist(), reverse=True)
        return {number // agents: given[number] for number in ids}


def register(name: str, provider: SharedEnv | EnvFactory) -> None:
    """Register `name` as a type of env, and as a type of env manager."""

    class RegisteredEnv(DingEnv):
        """The env that a config names."""

        def __init__(self, cfg: Any = None) -> None:
            super().__init__(WorldLease(provider, 1, is_registered=True))

    class RegisteredManager(DingManager):
        """The env manager that a config names."""

        def __init__(self, env_fn: Sequence[Any], cfg: Mapping[str, Any] | None = None) -> None:
            super().__init__(WorldLease(provider, len(env_fn), is_registered=True), cfg)

    for registry in (ENV_REGISTRY, ENV_MANAGER_REGISTRY):
        if name in registry and registry[name].__module__ != __name__:
            raise UsageError(f"DI-engine has its own {name!r}: choose another name")
    ENV_REGISTRY.register(name, RegisteredEnv, force_overwrite=True)
    ENV_MANAGER_REGISTRY.register(name, RegisteredManager, force_overwrite=True)
