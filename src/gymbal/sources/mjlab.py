"""mjlab: many worlds in one simulator of torch tensors, with its own restarts switched off."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gymbal._utils.attributes import resolve_attribute
from gymbal.arrays.backend import Array, Tensor, as_numbers, by_row, cast, to_host
from gymbal.arrays.convert import to_device
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.batch.results import picture
from gymbal.core.arguments import ResetOptions, Seed, check_where, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import SnapshotError, UsageError, import_extra, unknown
from gymbal.core.layers import Restore
from gymbal.core.snapshot import Layer
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.sources._common.introspection import versions_of
from gymbal.sources._common.options import BatchedFactory, Options

_WITH_CONSTANTS = (
    "body_mass",
    "body_ipos",
    "body_inertia",
    "body_pos",
    "body_quat",
    "body_iquat",
    "body_gravcomp",
    "dof_armature",
    "qpos0",
)
"""The fields from which MuJoCo derives others."""


def find(name: str, kwargs: Mapping[str, Any]) -> BatchedFactory:
    """The factory of an mjlab task.

    `kwargs` set its config by dotted name, but for `device`, `render_mode` and `play`.
    """
    registry = import_extra("mjlab.tasks.registry", "mjlab")
    if name not in registry.list_tasks():
        raise unknown("id", f"mjlab:{name}", [f"mjlab:{known}" for known in registry.list_tasks()])
    return BatchedFactory(partial(_make, name, kwargs), is_on_device=True)


def adapt(simulator: Any, options: Options) -> Env:
    return MjlabBatch(simulator)


def _make(name: str, kwargs: Mapping[str, Any], num_envs: int) -> Any:
    import torch
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    fields = dict(kwargs)
    config, render_mode = load_env_cfg(name, play=fields.pop("play", False)), fields.pop("render_mode", None)
    device = fields.pop("device", "cuda:0" if torch.cuda.is_available() else "cpu")
    for field, value in (fields | {"scene.num_envs": num_envs}).items():
        setattr(*resolve_attribute(config, field), value)
    with redirect_stdout(sys.stderr):  # it prints tables, and Warp each kernel
        return ManagerBasedRlEnv(config, str(device), render_mode)


class MjlabBatch(Env):
    """An Env over mjlab's batch. All worlds always move, so a finished or left-out one idles unseen."""

    unsaved_attributes: Sequence[str] = ("_torch", "_layout")
    shared_attributes: Sequence[str] = ("env",)

    def __init__(self, env: Any) -> None:
        self._torch = torch = import_extra("torch", "mjlab")
        self.env, env.cfg.auto_reset = env, False
        device = torch.empty(0, device=env.device).device
        self.spec = Spec(
            num_envs=env.num_envs,
            observation_space=_space(env.single_observation_space),
            action_space=spaces.Box(-np.inf, np.inf, env.single_action_space.shape),
            max_episode_steps=env.max_episode_length,
            render_fps=1 / env.step_dt,
            device=device,
            can_pause=False,
            can_reseed=False,
        )
        self._layout = Layout("observation", self.spec.observation_space)
        self._latest = [to_device(leaf, device) for leaf in self._layout.zeros(env.num_envs)]
        self._live = torch.zeros(env.num_envs, dtype=torch.bool, device=device)
        self._generator = torch.Generator(device)
        self._generator.seed()

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen, seeds = check_where(where, self.spec.num_envs), world_seeds(seed, self.spec.num_envs) or []
        if options:
            raise UsageError("mjlab takes no options: change its config")
        if any(each is not None and on for each, on in zip(seeds, chosen, strict=False)):
            if None in seeds or not chosen.all():
                raise UsageError("mjlab seeds all of its worlds at once: give each a seed, in a reset of all")
            self._generator.manual_seed(seeds[0] % 2**64)  # type: ignore[operator]
        first, observation = to_device(chosen, self.spec.device), self._layout.build(self._latest)
        if chosen.any():
            with self._own_random_stream():
                observation, _ = self.env.reset(env_ids=to_device(np.flatnonzero(chosen), self.spec.device))
        self._live, none = self._live | first, self._torch.zeros_like(first)
        return self._report(first, observation, none.float(), first.clone(), none, none.clone())

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        torch, valid = self._torch, self._live
        if where is not None:
            valid = valid & to_device(check_where(where, self.spec.num_envs), self.spec.device)
        self.env._manual_reset_pending[:] = False  # or it refuses to step while a finished world waits
        with self._own_random_stream():
            observation, reward, *flags, _ = self.env.step(torch.where(by_row(valid, actions), actions, 0))
        terminated, truncated = (valid & flag for flag in flags)
        self._live = valid & ~(terminated | truncated)
        reward = torch.where(valid, reward, 0)
        return self._report(
            valid.clone(), observation, reward, torch.zeros_like(valid), terminated, truncated
        )

    def render(self, world: int = 0) -> Array:
        if self.env.render_mode != "rgb_array":
            raise UsageError('mjlab renders only with env_kwargs={"render_mode": "rgb_array"}')
        self.env.cfg.viewer.env_idx = world
        return picture(self.env.render(), world)

    def get_attr(self, name: str, *, where: ArrayLike | None = None) -> list[Any]:
        """List a field of each world's MuJoCo model. Any other name gives the simulator's one attribute."""
        chosen = check_where(where, self.spec.num_envs)
        if self._is_parameter(name):
            return list(to_host(getattr(self.env.sim.model, name)[:])[chosen])
        return [getattr(*resolve_attribute(self.env, name))] if chosen.any() else []

    def set_attr(
        self,
        name: str,
        value: Any,
        *,
        where: ArrayLike | None = None,
        create: bool = False,
        each: bool = False,
    ) -> None:
        worlds = np.flatnonzero(check_where(where, self.spec.num_envs))
        if self._is_parameter(name):
            self._set_parameter(name, [value[world] if each else value for world in worlds], worlds)
        elif len(worlds) == self.spec.num_envs and not each:
            setattr(*resolve_attribute(self.env, name, create), value)
        elif len(worlds):
            raise UsageError(f"mjlab's worlds share {name!r}: set it to one value for all of them")

    def identify(self) -> tuple[str, dict[str, str]]:
        return f"mjlab {list(self.env.cfg.scene.entities)}", versions_of(self.env)

    def close(self) -> None:
        self.env.close()

    def _prepare_layer(self, layer: Layer, request: Restore) -> Callable[[], None]:
        if request.index is not None:
            raise SnapshotError("mjlab's worlds share buffers, so they cannot branch: restore all of them")
        return super()._prepare_layer(layer, request)

    def _is_parameter(self, name: str) -> bool:
        sim = self.env.sim
        return name in sim.expanded_fields or hasattr(getattr(sim.wp_model, name, None), "_is_batched")

    def _set_parameter(self, name: str, values: list[Any], worlds: Array) -> None:
        from mjlab.managers.event_manager import _DERIVED_FIELDS, RecomputeLevel

        if not values:
            return
        sim, numbers = self.env.sim, as_numbers(values)
        if numbers is None or numbers.shape[1:] != getattr(sim.model, name).shape[1:]:
            raise UsageError(f"{name} needs numbers of shape {tuple(getattr(sim.model, name).shape[1:])}")
        derived = _DERIVED_FIELDS[RecomputeLevel.set_const] if name in _WITH_CONSTANTS else ()
        sim.expand_model_fields(tuple({name, *derived} - sim.expanded_fields))
        field, device = getattr(sim.model, name), self.spec.device
        field[to_device(worlds, device)] = to_device(numbers, device).to(field.dtype)
        if derived:
            sim.recompute_constants(RecomputeLevel.set_const)

    @contextmanager
    def _own_random_stream(self) -> Iterator[None]:
        """mjlab draws from torch's global generator, which for this while has the state of the batch's."""
        device = self.spec.device
        shared = (
            self._torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else self._torch.default_generator
        )
        before = shared.get_state()
        shared.set_state(self._generator.get_state())
        try:
            with redirect_stdout(sys.stderr):
                yield
        finally:
            self._generator.set_state(shared.get_state())
            shared.set_state(before)

    def _report(
        self,
        valid: Tensor,
        observation: Tree,
        reward: Tensor,
        first: Tensor,
        terminated: Tensor,
        truncated: Tensor,
    ) -> Step:
        # A reset of some worlds gives the others fresh noise, so their latest rows are kept here.
        leaves = zip(self._layout.leaves, self._layout.flatten(observation), self._latest, strict=True)
        self._latest = [
            self._torch.where(by_row(valid, old), cast(new, leaf.dtype), old) for leaf, new, old in leaves
        ]
        return Step(
            observation=self._layout.build([x.clone() for x in self._latest]),
            reward=reward,
            valid=valid,
            first=first,
            terminated=terminated,
            truncated=truncated,
            acting=self._live.clone(),
            world_done=~self._live,
        )


def _space(declared: Any) -> spaces.Space[Any]:
    if hasattr(declared, "spaces"):
        return spaces.Dict({name: _space(part) for name, part in declared.spaces.items()})
    return spaces.Box(-np.inf, np.inf, declared.shape)
