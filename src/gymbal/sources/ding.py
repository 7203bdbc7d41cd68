"""DI-engine's BaseEnv, and the names in its registry."""

from __future__ import annotations

import builtins
import copy
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from gymbal.core.errors import UsageError, import_extra, unknown
from gymbal.sources._common.introspection import layers_of
from gymbal.sources._common.options import Maker, Options
from gymbal.sources._common.seeding import IsolatedGenerators, fit_seed
from gymbal.sources._common.signatures import import_registrar, require_no_options, takes
from gymbal.sources.gym import GymLayers, five_values

_CLASSIC = ("acrobot", "cartpole", "mountain_car", "pendulum")
_DEFAULTS = {"pendulum": {"act_scale": False, "env_id": "Pendulum-v1"}}
"""The pendulum has no defaults of its own. Unscaled actions are the ones that its action space describes."""


def find(name: str, kwargs: Mapping[str, Any]) -> Maker:
    module, _, key = name.rpartition(":")
    registered = _look_up(module, key)
    # The class goes along, so a worker knows names that the caller added. dizoo's need `_look_up` to import.
    if registered.__module__.startswith("dizoo."):
        return partial(_make, registered.__module__, key, None, kwargs)
    return partial(_make, module, key, registered, kwargs)


def adapt(simulator: Any, options: Options) -> _DingWorld:
    return _DingWorld(simulator)


def _look_up(module: str, key: str) -> Any:
    with redirect_stdout(sys.stderr):  # DI-engine logs there as it loads
        registry = import_extra("ding.utils", "ding", "DI-engine").ENV_REGISTRY
        if not module and key in _CLASSIC and key not in registry:
            module = f"dizoo.classic_control.{key}.envs"
        if module:
            _import(module, f"ding:{module}:{key}")
    if key not in registry:
        hint = "a name is registered when its module is imported, so write ding:module:name"
        raise unknown("id", f"ding:{key}", [f"ding:{each}" for each in (*_CLASSIC, *registry)], hint)
    return registry[key]


def _import(module: str, source: str) -> None:
    """Import a module. dizoo's mountain car names EasyDict without importing it, so it is lent the name."""
    if lends := module.startswith("dizoo.") and "EasyDict" not in vars(builtins):
        vars(builtins)["EasyDict"] = import_extra("easydict", "ding", "DI-engine").EasyDict
    try:
        import_registrar(module, source)
    finally:
        if lends:
            del vars(builtins)["EasyDict"]


def _make(module: str, key: str, registered: Any, kwargs: Mapping[str, Any]) -> Any:
    registered = registered or _look_up(module, key)
    from easydict import EasyDict

    defaults = registered.default_config() if hasattr(registered, "default_config") else {}
    cfg = EasyDict(copy.deepcopy({**_DEFAULTS.get(key, {}), **defaults, **kwargs}))
    try:
        return IsolatedGenerators().run(registered, cfg)
    except AttributeError as error:
        if error.obj is not cfg:
            raise
        raise UsageError(f"ding:{key} needs {error.name!r} in its cfg: give it in env_kwargs") from error


class _DingWorld(GymLayers):
    """The adapter of a BaseEnv. It has its own `np.random`, since DI-engine seeds it and draws from it."""

    def __init__(self, env: Any) -> None:
        self._generators = IsolatedGenerators()
        self._seeds: np.random.Generator | None = None
        # By convention the first reset builds the simulator, and may set or replace the spaces.
        has_spaces = all(
            getattr(env, name, None) is not None for name in ("observation_space", "action_space")
        )
        if not (has_spaces and getattr(env, "_init_flag", True)):
            self._generators.run(env.reset)
        for layer in layers_of(env):
            if isinstance(layer, sys.modules["ding.envs"].GymToGymnasiumWrapper):
                layer.env = _NoteTruncation(layer.env)
        super().__init__(env)
        self._is_discrete = isinstance(self.spec.action_space, gymnasium.spaces.Discrete)
        self._fixed = {"dynamic_seed": False} if takes(env.seed, "dynamic_seed") else {}

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        require_no_options(options)
        if seed is not None:
            self._seeds, seed = np.random.default_rng(seed), fit_seed(seed)
        elif self._seeds is not None:
            # A fixed seed would repeat its episode, and the dynamic form has only 999 different ones.
            seed = int(self._seeds.integers(2**31))
        if seed is not None:
            self._generators.seed(seed)
            self._generators.run(partial(self.env.seed, seed, **self._fixed))
        return self._generators.run(self.env.reset), {}

    def step(self, action: Any) -> Any:
        if self._is_discrete:  # the form that DI-engine's policies give, and some envs assert
            action = np.array([action], np.int64)
        return five_values(self._generators.run(self.env.step, action))

    def render(self) -> Any:
        return self._generators.run(super().render)


class _NoteTruncation(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Notes a truncation in info, beneath DI-engine's wrapper of a Gymnasium env, which merges the flags."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated:
            info = {**info, "TimeLimit.truncated": not terminated}
        return observation, reward, terminated, truncated, info
