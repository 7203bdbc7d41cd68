"""DI-engine's two interfaces, a BaseEnv and an env manager, over a Loan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from ding.envs import BaseEnv, BaseEnvManager, BaseEnvTimestep
from ding.envs.env_manager.base_env_manager import EnvState
from ding.utils import ENV_MANAGER_REGISTRY, ENV_REGISTRY

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import map_tree
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.trainers._common.subsets import check_ids
from gymbal.trainers.ding.supply import Factory, Live, WorldLease
from gymbal.trainers.ding.worlds import Folder, check_folder

_ONLY = np.zeros(1, int)
_MANAGERS = ("launch", "env_num", "ready_obs")
"""What only an env manager has."""


class _Common:
    """It comes first among the bases, whose spaces are those of a simulator that has started."""

    _loan: WorldLease
    _action_seed: int | None = None
    """It waits until the action space is needed, which may start the simulator."""

    @property
    def observation_space(self) -> Any:
        return self._loan.spaces[0]

    @property
    def action_space(self) -> Any:
        space = self._loan.spaces[1]
        if self._action_seed is not None:
            space.seed(self._action_seed)
            self._action_seed = None
        return space

    @property
    def reward_space(self) -> Any:
        return self._loan.spaces[2]

    def _draw(self) -> Any:
        return map_tree(np.atleast_1d, self.action_space.sample())

    def __repr__(self) -> str:
        spec = self._loan.supply.spec
        shown = "not started" if spec is None else f"{spec.observation_space}, {spec.action_space}"
        return f"gymbal {type(self).__name__}({shown})"

    __str__ = __repr__  # or old Gym's would hide it


class DingEnv(_Common, BaseEnv):  # type: ignore[misc]
    def __init__(self, loan: WorldLease) -> None:
        self._loan, self._dynamic_seed = loan, True

    def seed(self, seed: int, dynamic_seed: bool | None = True) -> None:
        self._dynamic_seed = dynamic_seed is None or bool(dynamic_seed)
        self._loan.seed(0, seed, self._dynamic_seed)
        self._seed = self._action_seed = int(seed)

    def reset(self, **options: Any) -> Any:
        if len(agents := self._loan.start()[0].spec.agents) > 1:
            raise UsageError(
                f"a BaseEnv has one agent, not {len(agents)}: pass the Env itself, or use the env manager "
                "that `name` registers"
            )
        if not self._dynamic_seed:
            self._action_seed = self._seed
        return self._loan.reset(_ONLY, options or None)[0]

    def step(self, action: Any) -> BaseEnvTimestep:
        return self._loan.step(_ONLY, [action])[0]

    def random_action(self) -> Any:
        return self._draw()

    def enable_save_replay(
        self, path: Folder | None = "./video", *, replay_path: Folder | None = None
    ) -> None:
        """Record each episode from the next reset on. `replay_path` is DI-engine's name for `path`."""
        self._loan.film({0: check_folder(replay_path or path)})

    def render(self, mode: str = "rgb_array", render_mode: str = "rgb_array") -> Array:
        """DI-engine's managers differ in the name of the argument."""
        if {mode, render_mode} != {"rgb_array"}:
            raise UsageError("the only render mode is 'rgb_array'")
        return self._loan.render(0)

    def close(self) -> None:
        self._loan.close()

    def __getattr__(self, key: str) -> Any:
        way_out = ": a factory gives a BaseEnv. For an env manager, pass the batch itself, or use `name`"
        raise AttributeError(f"DingEnv has no attribute {key!r}{way_out if key in _MANAGERS else ''}")

    @property
    def _env(self) -> DingEnv:
        """What DI-engine's evaluator renders. By its rules, an env has none before it has started."""
        if not self._loan.is_running:
            raise AttributeError("_env")
        return self


class DingManager(_Common, BaseEnvManager):  # type: ignore[misc]
    """Each row is one env. Of the config, it reads `episode_num` and `auto_reset`."""

    def __init__(self, loan: WorldLease, cfg: Mapping[str, Any] | None = None) -> None:
        self._loan, self._closed = loan, True
        self._cfg = {**self.default_config(), **(cfg or {})}
        self._env_ref = DingEnv(WorldLease(loan.supply, 1, is_registered=True))
        self._env_states: dict[int, EnvState] = {}
        self._ready_obs: dict[int, Any] = {}
        self._options: dict[int, dict[str, Any] | None] = {}

    @property
    def env_num(self) -> int:
        return self._loan.count * len(self._loan.spec.agents)

    @property
    def done(self) -> bool:
        return not self._closed and bool(super().done)

    @property
    def ready_imgs(self) -> dict[int, Array]:
        agents = len(self._loan.spec.agents)
        return {number: self._loan.render(number // agents) for number in self.ready_obs_id}

    def seed(self, seed: int | Sequence[int] | Mapping[int, int], dynamic_seed: bool | None = None) -> None:
        """A list or a dict by env, or an int `s`, which gives world `i` the seed `s + i`."""
        if isinstance(seed, Integral):
            seeds = {world: check_int("seed", seed, 0) + world for world in range(self._loan.count)}
        else:
            seeds = self._by_world("seed", seed)
        for world, each in seeds.items():
            self._loan.seed(world, each, dynamic_seed is None or bool(dynamic_seed))
        if 0 in seeds:
            self._action_seed = int(seeds[0])

    def launch(self, reset_param: Mapping[int, Any] | None = None) -> None:
        if not self._closed:
            raise UsageError("this env manager is running: close it before you launch it again")
        self._loan.start()
        self._closed, self._episodes = False, np.zeros(self.env_num, int)
        self._env_states = dict.fromkeys(range(self.env_num), EnvState.INIT)
        self._options = {}
        self.reset(reset_param)

    def reset(self, reset_param: Mapping[int, Any] | None = None) -> None:
        """`reset_param` has the envs to reset, each with its options from now on, or None."""
        self._check_closed()
        if reset_param is None:
            self._restart(range(self.env_num))
        elif reset_param:
            self._options |= self._by_world("reset_param", reset_param)
            self._restart(list(reset_param))

    def step(self, actions: Mapping[int, Any]) -> dict[int, BaseEnvTimestep]:
        self._check_closed()
        if not isinstance(actions, Mapping):
            raise UsageError(f"actions must be a dict by env id, not {type(actions).__name__}")
        if not actions:
            return {}
        steps = self._loan.step(check_ids(list(actions), self.env_num), list(actions.values()))
        timesteps, restarts = dict(zip(actions, steps, strict=True)), []
        for number, timestep in timesteps.items():
            self._ready_obs[number] = timestep.obs
            if timestep.done:
                self._episodes[number] += 1
                is_spent = self._episodes[number] >= self._cfg["episode_num"]
                self._env_states[number] = EnvState.DONE if is_spent else EnvState.NEED_RESET
                if self._cfg["auto_reset"] and not is_spent:
                    restarts.append(number)
        self._restart(restarts)
        return timesteps

    def random_action(self) -> dict[int, Any]:
        return {number: self._draw() for number in self.ready_obs_id}

    def enable_save_replay(
        self, path: Folder | Sequence[Folder] | None = "./video", *, replay_path: Any = None
    ) -> None:
        """Record each world from its next reset on, in one folder, or in a list with one for each env."""
        given = replay_path or path
        is_list = isinstance(given, list | tuple)
        folders = self._by_world("path", given) if is_list else dict.fromkeys(range(self._loan.count), given)
        self._loan.film({world: check_folder(folder) for world, folder in folders.items()})

    def close(self) -> None:
        self._closed, self._env_states = True, dict.fromkeys(self._env_states, EnvState.VOID)
        self._loan.close()

    def __getattr__(self, key: str) -> Any:
        # The base would look it up in its list of envs.
        raise AttributeError(f"{type(self).__name__} has no attribute {key!r}")

    def _check_closed(self) -> None:
        if self._closed:
            raise UsageError("this env manager is not running: call launch() first")

    def _restart(self, ids: Sequence[int]) -> None:
        """One reset serves all the worlds that have the same options."""
        agents, groups = len(self._loan.spec.agents), dict[int, tuple[Any, list[int]]]()
        for number in ids:
            options = self._options.get(number // agents) or None
            groups.setdefault(id(options), (options, []))[1].append(number)
        for options, group in groups.values():
            self._ready_obs.update(zip(group, self._loan.reset(np.array(group), options), strict=True))
            self._env_states |= dict.fromkeys(group, EnvState.RUN)

    def _by_world(self, name: str, given: Any) -> dict[int, Any]:
        """From a list or a dict by env. A world takes the entry of its first agent."""
        if isinstance(given, list | tuple | np.ndarray) and len(given) == self.env_num:
            given = dict(enumerate(given))
        if not isinstance(given, Mapping):
            raise UsageError(f"{name} needs an entry for each of the {self.env_num} envs, not {given!r}")
        agents = len(self._loan.spec.agents)
        ids = sorted(check_ids(list(given), self.env_num).tolist(), reverse=True)
        return {number // agents: given[number] for number in ids}


def register(name: str, supply: Live | Factory) -> None:
    """As a type of env, and as a type of env manager."""

    class RegisteredEnv(DingEnv):
        def __init__(self, cfg: Any = None) -> None:
            super().__init__(WorldLease(supply, 1, is_registered=True))

    class RegisteredManager(DingManager):
        def __init__(self, env_fn: Sequence[Any], cfg: Mapping[str, Any] | None = None) -> None:
            super().__init__(WorldLease(supply, len(env_fn), is_registered=True), cfg)

    for registry in (ENV_REGISTRY, ENV_MANAGER_REGISTRY):
        if name in registry and registry[name].__module__ != __name__:
            raise UsageError(f"DI-engine has its own {name!r}: choose another name")
    ENV_REGISTRY.register(name, RegisteredEnv, force_overwrite=True)
    ENV_MANAGER_REGISTRY.register(name, RegisteredManager, force_overwrite=True)
