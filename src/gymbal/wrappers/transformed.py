"""A pipeline around an Env."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.core.actions import ActionCheck, check_nesting
from gymbal.core.arguments import Seed, check_where
from gymbal.core.env import Env, Wrapper
from gymbal.core.errors import UsageError
from gymbal.core.learning import is_evaluating
from gymbal.core.masks import has_any
from gymbal.core.nest import Layout, map_nest
from gymbal.core.records import Array, Nest, Spec, Step, Transition
from gymbal.ops.arrays import cast, namespace
from gymbal.ops.terms import FLOAT32
from gymbal.transforms.base import Transform
from gymbal.transforms.nesting import nest_spaces
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.samples import Sample, checked
from gymbal.transforms.spaces import bounds, root_of, under
from gymbal.transforms.stream import Stream

_ROOTS = ("observation", "action", "reward")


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
        with self.pipeline._all_or_nothing():
            self.spec = _bind(self.pipeline, env.spec)
            self._backward = _stages_beyond(self.pipeline, {"observation", "reward"})[::-1]
            for stage in self._backward:
                stage._require_live()
        self._stream = Stream(self.pipeline, env.spec.rows, _stages_beyond(self.pipeline, {"action"}))
        self._call = self._stream._call
        self._call.is_training = bool(learn)
        self._is_on_host = env.spec.device is None
        self._seen, self._shown = (
            Layout("observation", each.observation_space) for each in (env.spec, self.spec)
        )
        self._check, self._commands = ActionCheck(self.spec), Layout("action", env.spec.action_space)
        self._acting = np.zeros(env.spec.rows, bool)
        # Actions of this shape and dtype need no check here: whatever is wrong with them stays so.
        leaves = self._check.layout.leaves + self._commands.leaves
        is_plain = all(leaf.key == "action" and leaf.dtype.kind == "f" for leaf in leaves)
        self._plain = ((env.spec.rows, *leaves[0].shape), leaves[0].dtype) if is_plain else None

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        return self._show(self.env.reset(seed=seed, where=where, options=options))

    def step(self, actions: Nest, *, where: ArrayLike | None = None) -> Step:
        return self._show(self.env.step(self._invert(actions, where), where=where))

    def _step_and_restart(self, actions: Nest) -> Transition | None:
        now = self.env._step_and_restart(self._invert(actions, None))
        if now is not None:
            now.final_observation, now.reward = self._forward(now.final_observation, now.reward, None, None)
            if has_any(now.first):
                nothing = np.zeros_like(now.reward)
                now.observation, _ = self._forward(now.observation, nothing, now.first, now.first)
            else:
                now.observation = map_nest(np.ndarray.copy, now.final_observation)
        return now

    def _show(self, step: Step) -> Step:
        observation, reward = self._forward(step.observation, step.reward, step.first, step.valid)
        if self._call.first is not None and reward is not step.reward:
            # A first step without reward has earned nothing, wherever a transform would send 0.
            reward = namespace(reward).where(step.first & (step.reward == 0), step.reward, reward)
        if self._is_on_host:
            self._acting = step.acting.copy()
        shown = object.__new__(Step)  # keyword arguments would triple its cost
        shown.observation, shown.reward, shown.raw_reward = observation, reward, step.raw_reward
        shown.valid, shown.first, shown.acting = step.valid, step.first, step.acting
        shown.terminated, shown.truncated, shown.world_done = step.terminated, step.truncated, step.world_done
        shown.legal, shown.info = step.legal, step.info
        return shown

    def _forward(self, observation: Nest, reward: Array, first: Any, valid: Any) -> tuple[Nest, Array]:
        call = self._call
        call.learns = call.is_training and not is_evaluating.get()
        sample = _as_sample(self._seen, observation)
        sample["reward"] = reward
        sample = self._stream._advance(sample, first, valid, self._is_on_host)
        reward = sample["reward"]
        return _as_nest(self._shown, sample), reward if reward.dtype is FLOAT32 else cast(reward, FLOAT32)

    def _invert(self, actions: Nest, where: ArrayLike | None) -> Nest:
        if not self._backward:
            return actions
        if type(actions) is np.ndarray and (actions.shape, actions.dtype) == self._plain:
            sample = {"action": actions}
        else:
            sample = self._take(actions, where)
        for stage in self._backward:
            stage._inverse(sample, self._call)
        return _as_nest(self._commands, sample)

    def _take(self, actions: Nest, where: ArrayLike | None) -> Sample:
        layout = self._check.layout
        if not self._is_on_host:
            check_nesting("action", layout.space, actions)
            return checked(_as_sample(layout, actions), self.pipeline._outputs, (self.spec.rows,))
        read = self._acting & check_where(where, self.spec.num_envs).repeat(len(self.spec.agents))
        arrays = self._check(actions, read, None)
        if has_any(~read):  # they may hold any number, which an inverse might refuse
            for leaf, array in zip(layout.leaves, arrays, strict=True):
                array[~read] = np.clip(0, *bounds(leaf.space))
        return _as_sample(layout, layout.build(arrays))


def _bind(pipeline: Pipeline, spec: Spec) -> Spec:
    given = dict(zip(_ROOTS, (spec.observation_space, spec.action_space, spec.reward_space), strict=True))
    before, after = pipeline.bind(given)._bound, pipeline._outputs or {}
    if strays := [key for key in after if root_of(key) not in _ROOTS and key not in before]:
        raise UsageError(f"an Env has no place for {strays}: name them like 'observation.{strays[0]}'")
    for root in _ROOTS:
        if not under(root, after):
            raise UsageError(f"the pipeline leaves no {root}: its keys are {list(after)}")
    observation, action, reward = (nest_spaces(root, after, space) for root, space in given.items())
    if reward.shape != ():
        raise UsageError(f"a reward is one number for each row, but the pipeline makes it {reward}")
    if spec.masked and action != spec.action_space:
        raise UsageError(f"`legal` is a mask for {spec.action_space}, so the action cannot become {action}")
    return replace(spec, observation_space=observation, action_space=action, reward_space=reward)


def _stages_beyond(pipeline: Pipeline, roots: set[str]) -> list[Transform]:
    """The stages that read, write or drop anything outside these roots."""

    def touches(stage: Transform) -> set[str]:
        changed = (stage._inputs or {}).keys() ^ (stage._outputs or {}).keys()
        return set(map(root_of, changed | stage._bound.keys()))

    return [stage for stage in pipeline.transforms if touches(stage) - roots]


def _as_sample(layout: Layout, nest: Nest) -> Sample:
    return {layout.root: nest} if layout.is_flat else {leaf.key: leaf.pick(nest) for leaf in layout.leaves}


def _as_nest(layout: Layout, sample: Sample) -> Nest:
    return (
        sample[layout.root] if layout.is_flat else layout.build([sample[leaf.key] for leaf in layout.leaves])
    )
