"""`ToTorch`, `ToJax` and `ToNumpy`: an Env in another array library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gymbal.arrays.backend import has_float64, is_jax, is_jax_device
from gymbal.arrays.convert import to_device, to_numpy, to_tensor
from gymbal.arrays.masks import may_have_any
from gymbal.arrays.tree import Tree, map_tree
from gymbal.batch.actions import ActionCheck
from gymbal.batch.layout import Layout
from gymbal.core.arguments import ResetOptions, Seed, check_where
from gymbal.core.env import Env
from gymbal.core.errors import UsageError, import_extra
from gymbal.core.spec import Spec
from gymbal.core.step import Step, map_result
from gymbal.core.wrapper import Wrapper


class _Converter(Wrapper):
    """A wrapper that changes the array library. It overrides the calls, since `world_done` changes too."""

    unsaved_attributes: Sequence[str] = ("_outward",)
    _outward: Callable[[Any], Any]
    """The conversion of one array of a Step."""

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        return self._convert_step(self.env.reset(seed=seed, where=self._mask(where), options=options))

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        where = self._mask(where)
        return self._convert_step(self.env.step(self._convert_actions(actions, where), where=where))

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        step, start = self.env.step_and_reset(
            self._convert_actions(actions, None), seed=seed, options=options
        )
        if start is None or not may_have_any(step.world_done):
            return self._convert_step(step), None
        return self._convert_step(step), self._convert_step(start)

    def _mask(self, where: ArrayLike | None) -> Any:
        return where if is_jax(where) and is_jax_device(self.env.spec.device) else to_numpy(where)

    def _convert_actions(self, actions: Tree, where: ArrayLike | None) -> Tree:
        device = self.env.spec.device
        return map_tree(to_numpy if device is None else partial(to_device, device=device), actions)

    def _convert_step(self, step: Step) -> Step:
        return map_result(self._outward, step)


class ToTorch(_Converter):
    """A wrapper that gives torch tensors on `device`, and takes tensors or arrays.

    `device` is a torch device or its name, such as "cuda". On the CPU, only what comes from JAX is copied.
    Where a device lacks float64, that becomes float32. Text stays in NumPy.
    """

    def __init__(self, env: Env, device: Any = "cpu") -> None:
        super().__init__(env)
        torch = import_extra("torch", "torch")
        try:
            place = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        except (RuntimeError, TypeError, AssertionError) as error:
            raise UsageError(f"torch has no device {device!r} here: {error}") from error
        self.spec = _spec_on(place, env.spec)
        stays_on_host = env.spec.device is None and place.type == "cpu"
        self._outward = to_tensor if stays_on_host else partial(to_device, device=place)


class ToJax(_Converter):
    """A wrapper that gives JAX arrays on `device`, and takes arrays of any library.

    `device` is a JAX device or a platform such as "cpu". By default it is that of `env` if that is JAX's,
    and else JAX's first. Unless `jax_enable_x64` is set, numbers of 64 bits become numbers of 32.
    """

    def __init__(self, env: Env, device: Any = None) -> None:
        super().__init__(env)
        jax = import_extra("jax", "jax")
        from gymbal.arrays.jax import to_jax_array

        if device is None and is_jax_device(env.spec.device):
            device = env.spec.device
        try:
            place = device if is_jax_device(device) else jax.devices(device)[0]
        except RuntimeError as error:
            raise UsageError(f"JAX has no device {device!r} here: {error}") from error
        self.spec = _spec_on(place, env.spec)
        self._outward = partial(to_jax_array, device=place, share=True)  # a Step's arrays are its caller's


class ToNumpy(_Converter):
    """A wrapper that gives NumPy arrays from an Env on a device, and checks the actions.

    On the CPU, only JAX's arrays are copied.
    """

    unsaved_attributes = ("_check", "_layout")

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.spec = replace(env.spec, device=None)
        self._check = ActionCheck(self.spec)
        self._layout = (
            Layout("observation", env.spec.observation_space) if is_jax_device(env.spec.device) else None
        )
        self.row_state["acting"] = np.ones(env.spec.rows, bool)

    def _convert_actions(self, actions: Tree, where: ArrayLike | None) -> Tree:
        if self.env.spec.device is None:
            return actions
        state = self.row_state
        read = state["acting"] & check_where(where, self.spec.num_envs).repeat(len(self.spec.agents))
        leaves = self._check(actions, read, state.get("legal"))
        return self._check.layout.build([to_device(leaf, self.env.spec.device) for leaf in leaves])

    def _convert_step(self, step: Step) -> Step:
        step = map_result(to_numpy, step)
        if layout := self._layout:  # JAX has given 32 bits where the space has 64
            pairs = zip(layout.leaves, layout.flatten(step.observation), strict=True)
            step.observation = layout.build([x.astype(leaf.dtype, copy=False) for leaf, x in pairs])
        self.row_state["acting"] = step.acting.copy()
        if step.legal is not None:
            self.row_state["legal"] = step.legal.copy()
        return step


def _spec_on(device: Any, spec: Spec) -> Spec:
    space = spec.observation_space
    return replace(
        spec, device=device, observation_space=space if has_float64(device) else _in_float32(space)
    )


def _in_float32(space: spaces.Space[Any]) -> spaces.Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _in_float32(part)) for name, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_in_float32, space.spaces))
    if isinstance(space, spaces.Box) and space.dtype == np.float64:
        with np.errstate(over="ignore"):
            return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return space


def moved_to(env: Env, device: Any) -> Env:
    """`env` in the library of `device`, and on it."""
    return ToJax(env, device) if is_jax_device(device) else ToTorch(env, device)


def on_host(env: Env) -> Env:
    """`env` itself if it gives NumPy arrays, and else under `ToNumpy`."""
    return env if env.spec.device is None else ToNumpy(env)
