"""`ToTorch` and `ToNumpy`: an Env as torch tensors, or as NumPy arrays."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gymbal.arrays.backend import has_float64
from gymbal.arrays.convert import to_device, to_numpy, to_tensor
from gymbal.arrays.masks import may_have_any
from gymbal.arrays.tree import Tree, map_tree
from gymbal.batch.actions import ActionCheck
from gymbal.core.arguments import ResetOptions, Seed, check_where
from gymbal.core.env import Env
from gymbal.core.errors import UsageError, import_extra
from gymbal.core.step import Step, map_result
from gymbal.core.wrapper import Wrapper


class _Converter(Wrapper):
    """A wrapper that changes the array library. It overrides the calls, since `world_done` changes too."""

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        return self._convert_step(self.env.reset(seed=seed, where=to_numpy(where), options=options))

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        where = to_numpy(where)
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

    @abstractmethod
    def _convert_actions(self, actions: Tree, where: ArrayLike | None) -> Tree: ...

    @abstractmethod
    def _convert_step(self, step: Step) -> Step: ...


class ToTorch(_Converter):
    """A wrapper that gives torch tensors on `device`, and takes tensors or arrays.

    On the CPU, nothing is copied. On a device without float64, such as Apple's, that becomes float32.
    """

    unsaved_attributes = ("_outward", "_inward")

    def __init__(self, env: Env, device: Any = "cpu") -> None:
        super().__init__(env)
        torch = import_extra("torch", "torch")
        try:
            place = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        except (RuntimeError, TypeError, AssertionError) as error:
            raise UsageError(f"torch has no device {device!r} here: {error}") from error
        space, inner = env.spec.observation_space, env.spec.device
        self.spec = replace(
            env.spec, device=place, observation_space=space if has_float64(place) else _in_float32(space)
        )
        self._outward = (
            to_tensor if inner is None and place.type == "cpu" else partial(to_device, device=place)
        )
        self._inward = to_numpy if inner is None else partial(to_device, device=inner)

    def _convert_actions(self, actions: Tree, where: ArrayLike | None) -> Tree:
        return map_tree(self._inward, actions)

    def _convert_step(self, step: Step) -> Step:
        return map_result(self._outward, step)


class ToNumpy(_Converter):
    """A wrapper that gives NumPy arrays from an Env of tensors, and checks the actions.

    On the CPU, no result is copied.
    """

    unsaved_attributes = ("_check",)

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.spec = replace(env.spec, device=None)
        self._check = ActionCheck(self.spec)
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
        self.row_state["acting"] = step.acting.copy()
        if step.legal is not None:
            self.row_state["legal"] = step.legal.copy()
        return step


def _in_float32(space: spaces.Space[Any]) -> spaces.Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _in_float32(part)) for name, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_in_float32, space.spaces))
    if isinstance(space, spaces.Box) and space.dtype == np.float64:
        with np.errstate(over="ignore"):
            return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return space


def on_host(env: Env) -> Env:
    return env if env.spec.device is None else ToNumpy(env)
