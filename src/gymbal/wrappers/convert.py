"""An Env as torch tensors, or as NumPy arrays."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_device, to_numpy, to_tensor
from gymbal.arrays.tree import Tree, map_tree
from gymbal.batch.actions import ActionCheck
from gymbal.batch.base import BatchEnv
from gymbal.core.arguments import Seed, check_where
from gymbal.core.device import map_record
from gymbal.core.env import Env
from gymbal.core.errors import UsageError, import_extra
from gymbal.core.step import Step, Transition
from gymbal.core.wrapper import Wrapper


class ToTorch(Wrapper):
    """Gives torch tensors on `device`, and takes tensors or arrays. On the CPU, nothing is copied."""

    def __init__(self, env: Env, device: Any = "cpu") -> None:
        super().__init__(env)
        torch = import_extra("torch", "torch")
        try:
            place = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        except (RuntimeError, TypeError, AssertionError) as error:
            raise UsageError(f"torch has no device {device!r} here: {error}") from error
        self.spec = replace(env.spec, device=place)
        # A source that loops over simulators of tensors names their device, but holds NumPy arrays.
        is_host = env.spec.device is None or isinstance(env, BatchEnv)
        stays = is_host and place.type == "cpu"
        self._show = partial(map_record, to_tensor if stays else partial(to_device, device=place))
        self._take = partial(map_tree, to_numpy if is_host else partial(to_device, device=env.spec.device))

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        step: Step = self._show(self.env.reset(seed=seed, where=to_numpy(where), options=options))
        return step

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        step: Step = self._show(self.env.step(self._take(actions), where=to_numpy(where)))
        return step

    def _step_and_restart(self, actions: Tree) -> Transition | None:
        now = self.env._step_and_restart(self._take(actions))
        return now and self._show(now)


class ToNumpy(Wrapper):
    """Gives NumPy arrays from an Env of tensors, and checks the actions. On the CPU, no result is copied."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.spec = replace(env.spec, device=None)
        self._check = ActionCheck(self.spec)
        self._acting = np.ones(env.spec.rows, bool)
        self._legal: Array | None = None

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        return self._show(self.env.reset(seed=seed, where=where, options=options))

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        if self.env.spec.device is not None:
            read = self._acting & check_where(where, self.spec.num_envs).repeat(len(self.spec.agents))
            leaves = self._check(actions, read, self._legal)
            actions = self._check.layout.build([to_device(leaf, self.env.spec.device) for leaf in leaves])
        return self._show(self.env.step(actions, where=where))

    def _show(self, given: Step) -> Step:
        step = map_record(to_numpy, given)
        self._acting, self._legal = step.acting.copy(), None if step.legal is None else step.legal.copy()
        return step


def on_host(env: Env) -> Env:
    return env if env.spec.device is None else ToNumpy(env)
