"""Gymnasium's single envs, and their ids."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs import registration

from gymbal._utils.copying import copy_containers
from gymbal._utils.opengl import draw_with
from gymbal.core.errors import UsageError, require_known, unknown
from gymbal.core.spec import Spec
from gymbal.sources._common.adapter import World
from gymbal.sources._common.introspection import (
    layers_to_unwrapped,
    offers_pictures,
    own_attribute,
    with_inner_facts,
)
from gymbal.sources._common.seeding import IsolatedGenerators
from gymbal.sources._common.signatures import import_registrar
from gymbal.sources._common.timing import step_limit, steps_per_second

_FROM_ID = "_gymbal_from_id"
"""Marks an env that gymbal built. If it has no render mode, it gets one when it is first rendered."""
# One object for all worlds: building and comparing a Box costs more than building a small simulator.
_ANY_REWARD = gymnasium.spaces.Box(-float("inf"), float("inf"), ())


class GymnasiumWorld(World):
    """The adapter of one Gymnasium env."""

    unsaved = (*World.unsaved, "step", "_is_from_id")

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        layers = layers_to_unwrapped(env)
        spec = Spec(
            num_envs=1,
            observation_space=env.observation_space,
            action_space=env.action_space,
            reward_space=_ANY_REWARD,
            max_episode_steps=step_limit(layers, gymnasium.wrappers.TimeLimit),
            render_fps=steps_per_second(layers),
        )
        super().__init__(env, with_inner_facts(spec, env))
        self._is_from_id = bool(own_attribute(env.unwrapped, _FROM_ID))
        if self._is_from_id:  # it is no state of the simulator's
            delattr(env.unwrapped, _FROM_ID)
        if type(self).step is GymnasiumWorld.step:
            vars(self)["step"] = env.step  # one call fewer in every step

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def render(self) -> Any:
        env, offered = self.env, offers_pictures(self.env)
        if offered and env.render_mode is None and self._is_from_id:
            env.unwrapped.render_mode = "rgb_array"
        if env.render_mode != "rgb_array":
            way_out = "make it with render_mode='rgb_array'" if offered else "it does not offer 'rgb_array'"
            raise UsageError(f"cannot render a simulator whose render_mode is {env.render_mode!r}: {way_out}")
        try:
            return draw_with(getattr(env.unwrapped, "mujoco_renderer", None), env.render)
        except gymnasium.error.DependencyNotInstalled as error:
            raise UsageError(f"cannot render: {error}") from error


@dataclass(frozen=True)
class GymnasiumId:
    """The maker of an id. It carries the registration, so a worker knows ids that the caller added."""

    module: str
    registered: registration.EnvSpec
    kwargs: Mapping[str, Any]

    @classmethod
    def find(cls, name: str, kwargs: Mapping[str, Any], others: list[str]) -> GymnasiumId:
        """Look an id up. `others` are the ids of other kinds, to be suggested for a mistyped one."""
        module, _, env_id = name.rpartition(":")
        if module:
            import_registrar(module, name)
        versions = [spec for spec in gymnasium.registry.values() if spec.id.rpartition("-v")[0] == env_id]
        newest = max(versions, key=lambda spec: spec.version or 0, default=None)
        registered = gymnasium.registry.get(env_id, newest)
        if registered is None:
            hint = "if another package registers it, write module:id"
            if module:
                hint = f"{module!r} is no prefix, but a module that does not register it"
            raise unknown("id", env_id, [*gymnasium.registry, *others], hint)
        entry_point = registered.entry_point
        if entry_point is None:
            raise UsageError(
                f"{env_id!r} is registered only as a vector env: "
                f"pass a function that returns gymnasium.make_vec({name!r})"
            )
        if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
            entry_point = getattr(sys.modules["__main__"], entry_point.partition(":")[2])
        # gymbal checks the order of calls and the data itself, once for the whole batch.
        bare = replace(registered, entry_point=entry_point, order_enforce=False, disable_env_checker=True)
        return cls(module, bare, kwargs)

    def __call__(self) -> gymnasium.Env[Any, Any]:
        if self.module:
            importlib.import_module(self.module)
        try:
            build = partial(gymnasium.make, self.registered, **self._arguments())
            # Meta-World draws its 50 goals from `np.random` now, and all copies must have the same.
            env = IsolatedGenerators(0).run(build) if self.registered.namespace == "Meta-World" else build()
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            raise UsageError(f"cannot make {self.registered.id}: {error}") from error
        setattr(env.unwrapped, _FROM_ID, True)
        return env

    def _arguments(self) -> dict[str, Any]:
        creator: Any = self.registered.entry_point
        if isinstance(creator, str):
            creator = registration.load_env_creator(creator)
        parameters = inspect.signature(creator).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        if not takes_any:
            known = [*parameters, "max_episode_steps", "disable_env_checker"]
            require_known(f"argument of {self.registered.id}", self.kwargs, known)
        kwargs: dict[str, Any] = copy_containers(dict(self.kwargs))
        is_free = (takes_any or "render_mode" in parameters) and "render_mode" not in self.registered.kwargs
        if is_free and offers_pictures(creator):
            kwargs.setdefault("render_mode", "rgb_array")
        return kwargs


def registry_hint(error: Exception) -> str:
    """What to add to the error of a function that failed in a worker."""
    if not isinstance(error, gymnasium.error.UnregisteredEnv):
        return ""
    return (
        " A worker does not know the ids that your script registered or imported: "
        "give gymbal.make the id itself, or register it inside the function"
    )
