"""A pipeline around an Env."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gymbal.arrays.backend import Tensor
from gymbal.arrays.masks import has_all, may_have_any
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import ActionCheck, check_nesting
from gymbal.batch.layout import Layout
from gymbal.core.env import Env
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.transforms.base import Transform
from gymbal.transforms.bound import BoundPipeline, as_sample, as_tree
from gymbal.transforms.builtin.scaling import Scale
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.samples import checked
from gymbal.transforms.spaces import nearest_zero


class Transformed(Wrapper):
    """Sends observations and rewards forward through `pipeline`, and actions back. It binds the pipeline.

    With `learn`, running moments learn from the valid rows, but never under `evaluate`. An invalid row
    repeats its last output.

    >>> import gymbal
    >>> from gymbal import transforms as T
    >>> with Transformed(gymbal.make("Pendulum-v1"), [T.Rescale("action"), T.Stack("observation", 4)]) as env:
    ...     env.spec.action_space, env.reset(seed=0).observation.shape
    (Box(-1.0, 1.0, (1,), float32), (1, 4, 3))
    """

    def __init__(self, env: Env, pipeline: Transform | Sequence[Transform], learn: bool = False) -> None:
        super().__init__(env)
        self.pipeline = pipeline if isinstance(pipeline, Pipeline) else Pipeline(pipeline)
        self._live = BoundPipeline(self.pipeline, env.spec, bool(learn))
        stages, spec = self.pipeline.transforms, self._live.spec
        self.spec = replace(
            spec,
            learns=spec.learns or (bool(learn) and any(stage._learns for stage in stages)),
            changed_keys=tuple(
                dict.fromkeys([*spec.changed_keys, *(key for s in stages for key in s._writes())])
            ),
            reward_gain=spec.reward_gain * _reward_gain(stages),
        )
        self._check, self._acting = ActionCheck(self.spec), b"\1" * env.spec.rows
        # Floats of the right shape need no check here: whatever is wrong with them stays so.
        leaves = self._check.layout.leaves + Layout("action", env.spec.action_space).leaves
        is_plain = all(leaf.key == "action" and leaf.dtype.kind == "f" for leaf in leaves)
        self._plain = ((env.spec.rows, *leaves[0].shape), leaves[0].dtype) if is_plain else None

    def on_step(self, step: Step) -> Step:
        shown = object.__new__(Step)  # keyword arguments would triple its cost
        shown.valid, shown.first, shown.acting = step.valid, step.first, step.acting
        # A crashed step only repeats the one before, so nothing may learn from it or stack it.
        shown.crashed = crashed = step.crashed
        shown.observation, shown.reward = self._live.forward(
            step.observation,
            step.reward,
            step.first,
            step.valid & ~crashed if may_have_any(crashed) else step.valid,
        )
        shown.terminated, shown.truncated, shown.world_done = step.terminated, step.truncated, step.world_done
        shown.raw_reward, shown.legal, shown.info = step.raw_reward, step.legal, step.info
        if self.spec.device is None:
            self._acting = step.acting.tobytes()
        return shown

    def on_actions(self, actions: Tree, where: Tensor) -> Tree:
        if not self._live.changes_actions:
            return actions
        is_plain = type(actions) is np.ndarray and (actions.shape, actions.dtype) == self._plain
        return self._live.inverse(actions if is_plain else self._take(actions, where))

    def _take(self, actions: Tree, where: Tensor) -> Tree:
        layout = self._check.layout
        if self.spec.device is not None:
            check_nesting("action", layout.space, actions)
            return as_tree(
                layout, checked(as_sample(layout, actions), self.pipeline._outputs, (self.spec.rows,))
            )
        read = np.frombuffer(self._acting, bool) & where.repeat(len(self.spec.agents))
        arrays = self._check(actions, read, None)
        if not has_all(read):  # the others may hold any number, which an inverse might refuse
            for leaf, array in zip(layout.leaves, arrays, strict=True):
                array[~read] = nearest_zero(leaf.space)
        return layout.build(arrays)


def _reward_gain(stages: Sequence[Transform]) -> float:
    """The factor by which the stages multiply a reward, or 0 if one of them is no `Scale`."""
    sample = {"reward": np.ones((), np.float32)}
    for stage in stages:
        if "reward" in stage.keys:
            if not isinstance(stage, Scale):
                return 0.0
            sample = stage(sample)
    return float(sample["reward"])
