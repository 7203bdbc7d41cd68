"""A pipeline at work on the arrays of an Env."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array, Tensor, cast
from gymbal.arrays.coefficients import FLOAT32
from gymbal.arrays.masks import rows_of
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.spec import Spec
from gymbal.core.status import evaluating
from gymbal.transforms.base import Transform
from gymbal.transforms.nesting import nest_spaces
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import root_of, under
from gymbal.transforms.stream import Stream

_ROOTS = ("observation", "action", "reward")


@dataclass(frozen=True, slots=True)
class _Lanes:
    """What the stages do to each array of a plain step, if none is nested. It spares the step a sample."""

    form: tuple[Any, ...]
    """The shape and dtype of the observation and of the reward."""
    stages: dict[str, list[Transform]]
    """Those that take each of the two."""
    observation: list[Callable[[Tensor], Tensor]]
    reward: list[Callable[[Tensor], Tensor]]
    action: list[Callable[[Tensor], Tensor]]


class BoundPipeline:
    """It binds `pipeline` to `spec`. Its own `spec` is what the model sees."""

    def __init__(self, pipeline: Pipeline, spec: Spec, learn: bool) -> None:
        with pipeline._all_or_nothing():
            for stage in pipeline.transforms:
                stage._meet(spec)
            self.spec = _bind(pipeline, spec)
            self._backward = _stages_beyond(pipeline, {"observation", "reward"})[::-1]
            for stage in self._backward:
                stage._require_live()
        self.changes_actions = bool(self._backward)
        self._stream = Stream(pipeline, spec.rows, _stages_beyond(pipeline, {"action"}))
        self._call = self._stream._call
        self._call.is_training = learn
        self._is_on_host = spec.device is None
        self._seen, self._shown = (
            Layout("observation", each.observation_space) for each in (spec, self.spec)
        )
        self._commands, self._decisions = (Layout("action", each.action_space) for each in (spec, self.spec))
        self._shapes = {leaf.key: (spec.rows, *leaf.shape) for leaf in self._seen.leaves} | {
            "reward": (spec.rows,)
        }
        self._plain, self._unpaid = (bytes(spec.rows), b"\1" * spec.rows), bytes(4 * spec.rows)
        self._lanes: _Lanes | None = None
        self._may_have_lanes = self._is_on_host and self._seen.is_flat and self._commands.is_flat
        self._may_have_lanes &= all(map(_works_by_key, pipeline.transforms))

    def forward(self, observation: Tree, reward: Array, first: Any, valid: Any) -> tuple[Tree, Array]:
        """`first` and `valid` may both be None, for a plain step of all rows."""
        call, lanes = self._call, self._lanes
        call.learns = call.is_training and not evaluating.get()
        if lanes is None or (observation.shape, observation.dtype, reward.shape, reward.dtype) != lanes.form:
            return self._forward_sample(observation, reward, first, valid)
        if valid is not None and (masks := (first.tobytes(), valid.tobytes())) != self._plain:
            if masks[0] == masks[1] and 1 in masks[0] and reward.tobytes() == self._unpaid:
                return self._restart(observation, reward, first, lanes)
            return self._forward_sample(observation, reward, first, valid)
        call.first = call.chosen = None
        for encode in lanes.observation:
            observation = encode(observation)
        for encode in lanes.reward:
            reward = encode(reward)
        return observation, reward

    def inverse(self, actions: Tree) -> Tree:
        """The Env's actions, from the checked ones of a model."""
        if self._lanes is None:
            return self.inverse_chunk(as_sample(self._decisions, actions))
        for decode in self._lanes.action:
            actions = decode(actions)
        return actions

    def inverse_chunk(self, sample: Sample) -> Tree:
        """The same from a sample, whose arrays may have more leading axes than the rows."""
        for stage in self._backward:
            stage._inverse(sample, self._call)
        return as_tree(self._commands, sample)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lanes": None}  # a copy of a closure would still serve this one

    def _lay_lanes(self) -> _Lanes:
        (leaf,), call = self._seen.leaves, self._call
        stages = {
            key: [stage for stage in self._stream._stages if key in stage._bound] for key in self._shapes
        }
        observation = [stage._prepare("observation", call, True) for stage in stages["observation"][:-1]]
        observation += [stage._prepare_last("observation", call) for stage in stages["observation"][-1:]]
        reward = [stage._prepare("reward", call, True) for stage in stages["reward"]]
        if self.spec.reward_space.dtype != FLOAT32:
            reward.append(lambda y: cast(y, FLOAT32))
        action = [
            stage._prepare("action", call, False) for stage in self._backward if "action" in stage._bound
        ]
        form = self._shapes[leaf.key], leaf.dtype, self._shapes["reward"], FLOAT32
        return _Lanes(form, stages, observation, reward, action)

    def _restart(self, observation: Array, reward: Array, first: Array, lanes: _Lanes) -> tuple[Array, Array]:
        """Some rows begin without a reward, and nothing happens to the others."""
        call = self._call
        call.chosen = rows = rows_of(first)
        call.first, seen, paid = first[rows], observation[rows], reward[rows]
        for stage in lanes.stages["observation"]:
            seen = stage._encode(seen, "observation", call)
        for stage in lanes.stages["reward"]:  # only for their state: a first step without reward has none
            paid = stage._encode(paid, "reward", call)
        return call.repeat("observation", seen) if lanes.observation else observation, reward

    def _forward_sample(self, observation: Tree, reward: Array, first: Any, valid: Any) -> tuple[Tree, Array]:
        sample = as_sample(self._seen, observation)
        sample["reward"] = reward
        for key, shape in self._shapes.items():
            if sample[key].shape != shape:
                raise SimulatorError(f"{key} has shape {tuple(sample[key].shape)}, but the spec says {shape}")
        sample = self._stream._advance(sample, first, valid, self._is_on_host)
        paid = sample["reward"]
        if self._lanes is None and self._may_have_lanes:
            self._lanes = self._lay_lanes()
        return as_tree(self._shown, sample), paid if paid.dtype is FLOAT32 else cast(paid, FLOAT32)


def as_sample(layout: Layout, nest: Tree) -> Sample:
    return {layout.root: nest} if layout.is_flat else {leaf.key: leaf.pick(nest) for leaf in layout.leaves}


def as_tree(layout: Layout, sample: Sample) -> Tree:
    return (
        sample[layout.root] if layout.is_flat else layout.build([sample[leaf.key] for leaf in layout.leaves])
    )


def _works_by_key(stage: Transform) -> bool:
    return (type(stage)._forward, type(stage)._inverse) == (Transform._forward, Transform._inverse)


def _bind(pipeline: Pipeline, spec: Spec) -> Spec:
    given = dict(zip(_ROOTS, (spec.observation_space, spec.action_space, spec.reward_space), strict=True))
    # Two simulators of one task may differ in what they declare of its rewards. The first bounds stay.
    first: Any = (pipeline._inputs or {}).get("reward", spec.reward_space)
    if is_redeclared := first != spec.reward_space and (first.shape, first.dtype) == (
        (),
        spec.reward_space.dtype,
    ):
        given["reward"] = first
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
    # An agent's own space says nothing of what a stage has written.
    written = {root_of(key) for stage in pipeline.transforms for key in stage._writes()}
    if is_redeclared:
        reward = spaces.Box(-np.inf, np.inf, ()) if "reward" in written else spec.reward_space
    own: dict[str, Any] = {
        f"agent_{root}_spaces": None for root in ("observation", "action") if root in written
    }
    return replace(spec, observation_space=observation, action_space=action, reward_space=reward, **own)


def _stages_beyond(pipeline: Pipeline, roots: set[str]) -> list[Transform]:
    """The stages that read, write or drop anything outside these roots."""

    def touches(stage: Transform) -> set[str]:
        changed = (stage._inputs or {}).keys() ^ (stage._outputs or {}).keys()
        return set(map(root_of, changed | stage._bound.keys()))

    return [stage for stage in pipeline.transforms if touches(stage) - roots]
