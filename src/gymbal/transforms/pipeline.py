"""`Pipeline`: transforms in a row."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from gymbal.arrays.backend import namespace, to_host
from gymbal.arrays.tracing import forget_traces, is_traced
from gymbal.core.arguments import Seed, world_seeds
from gymbal.core.errors import UsageError
from gymbal.transforms.arguments import are_equal, defaults_of
from gymbal.transforms.base import INVERSE_KINDS, Transform, all_or_nothing, plan_of
from gymbal.transforms.builtin.normalize import Normalize
from gymbal.transforms.context import Context, EpisodeContext
from gymbal.transforms.io import files, importers, lerobot
from gymbal.transforms.memory import StreamContext
from gymbal.transforms.plan import Link, Plan
from gymbal.transforms.raw_rotations import raw_rotations
from gymbal.transforms.rotation_dims import RotationDims
from gymbal.transforms.route import Route
from gymbal.transforms.samples import Sample, as_array_or_text
from gymbal.transforms.saving import PipelineState
from gymbal.transforms.spaces import ANY_REWARD, Spaces, all_under, describe
from gymbal.transforms.stream import Stream, forward_one


class Pipeline(Transform):
    """Transforms in a row, for datasets, simulators and robots alike. It is itself a transform.

    A sample is a flat dict of arrays, with dotted keys such as `"observation.state"`. Calling the pipeline
    takes one from raw units to a model's, and `inverse` takes one back.

    Args:
        transforms: The transforms in their forward order. A Pipeline among them stands for its own.
        spaces: The Gymnasium space of each raw key, as for `bind`. `Transformed` binds a pipeline itself.

    >>> from gymnasium.spaces import Box
    >>> from gymbal import transforms as T
    >>> pipeline = Pipeline([T.Rescale("action")], spaces={"action": Box(0, 10, (1,))})
    >>> pipeline({"action": [[5], [10]]})["action"].tolist()
    [[0.0], [1.0]]
    >>> pipeline.inverse({"action": [-0.5]})["action"].tolist()
    [2.5]
    """

    _native = PipelineState()

    def __init__(
        self, transforms: Transform | Iterable[Transform], spaces: Mapping[str, Any] | None = None
    ) -> None:
        if isinstance(transforms, str | os.PathLike):
            raise UsageError(f"a pipeline takes Transform objects: read {transforms!r} with Pipeline.load")
        given = list(transforms) if isinstance(transforms, Iterable) else [transforms]
        for each in given:
            if not isinstance(each, Transform):
                raise UsageError(f"a pipeline takes a list of Transform objects, not {each!r}")
        self.transforms: tuple[Transform, ...] = tuple(stage for each in given for stage in each._plan.stages)
        self._plan = Plan(self.transforms)
        named = (key for stage in self.transforms for key in stage.keys + stage.extra_keys)
        self.keys = tuple(dict.fromkeys(named))
        self.learns = any(stage.learns for stage in self.transforms)
        self._has_borrowed_spaces = False
        if spaces is not None:
            self.bind(spaces)
        elif given and given[0]._plan.is_bound:
            with suppress(UsageError):  # a later stage may need more
                self.bind(given[0]._plan.input_spaces)
                self._has_borrowed_spaces = True

    def bind(self, spaces: Mapping[str, Any]) -> Self:
        with all_or_nothing(self):
            if self._has_borrowed_spaces:  # its stages still hold it to what they read
                self._plan, self._has_borrowed_spaces = Plan(self.transforms), False
            return super().bind(spaces)

    @property
    def history(self) -> int:  # type: ignore[override]
        """The most past frames on which an output may depend."""
        return min(sum(stage.history for stage in self.transforms), sys.maxsize)

    @property
    def inverse_kind(self) -> str:  # type: ignore[override]
        """The worst `inverse_kind` among its transforms."""
        return max(
            (stage.inverse_kind for stage in self.transforms), key=INVERSE_KINDS.index, default="exact"
        )

    @property
    def output_spaces(self) -> Spaces | None:
        """Once it is bound: the space of each key that comes out."""
        return dict(self._plan.output_spaces) if self._plan.is_bound else None

    def rotations(self) -> list[RotationDims]:
        """The rotations and wrapped angles that its stages declare, as they lie in the raw action."""
        return raw_rotations(plan_of(self))

    def stream(self, rows: int | None = None, *, seed: Seed = None) -> Stream:
        """A new stream, which takes samples in their order and keeps their history, such as a frame stack.

        `stream(sample, first=None, valid=None)` goes forward, `stream.inverse(sample)` goes back, and
        `stream.reset()` forgets the history.

        Args:
            rows: The length of the batch axis, or None for samples without one, as a robot has.
            seed: It fixes the draws of random transforms, as that of `Env.reset` does.
        """
        return Stream(self, rows, seed)

    def replay(
        self,
        episode: Mapping[str, Any],
        first: Any = None,
        *,
        seed: int | None = None,
        training: bool = False,
    ) -> Sample:
        """What a stream gives for a whole episode, as arrays `[time, ...]`.

        Args:
            episode: Raw arrays `[time, ...]`. A key may be longer than the others, as observations are with
                their last one. Actions may be windows `[time, n, ...]`.
            first: The `[time]` bool mask of the frames at which further episodes begin.
            seed: It fixes the draws of random transforms.
            training: Whether the stages that augment act. None learns.
        """
        plan = plan_of(self)
        result = plan.inputs.check(episode)
        if first is None and seed is None and not self.history and not training:
            at_once, whole = result.copy(), EpisodeContext()
            plan.forward(at_once, whole)
            if not whole.was_first_read:
                return at_once
        samples, result = self._unroll(result)
        begins = np.zeros(len(samples), bool) if first is None else to_host(first)
        if begins.dtype != bool or begins.shape != (len(samples),):
            raise UsageError(
                f"first must be bool of shape ({len(samples)},), not {begins.dtype} of {begins.shape}"
            )
        context, columns = StreamContext(None), dict[str, list[Any]]()
        context.is_training_data = training
        if seeds := world_seeds(seed, 1):
            context.seed(seeds, plan.salt)
        route = Route()
        for time, (sample, is_first) in enumerate(zip(samples, begins.tolist(), strict=True)):
            if route.fits(sample) and not is_first:
                route.follow(sample, context)
            else:
                route = Route(sample.copy(), forward_one(plan, sample, context, is_first, time == 0))
            for key, value in sample.items():
                columns.setdefault(key, []).append(value)
        plan.forward(result, Context())
        return result | {key: namespace(column[0]).stack(column) for key, column in columns.items()}

    def update(self, batch: Mapping[str, Any], *, episode: bool = False) -> None:
        """Let the transforms that learn do so from raw data. If it raises, none has learned.

        Args:
            batch: Raw arrays, with any leading axes.
            episode: Whether they are one episode `[time, ...]`, as a stage with history needs.
        """
        plan = plan_of(self)
        sample = plan.inputs.check(batch)
        if any(map(is_traced, sample.values())):
            raise UsageError("update changes the pipeline, which jax.jit cannot follow: call it outside")
        learners = [index for index, stage in enumerate(self.transforms) if stage.learns]
        plan = plan.first_stages(max(learners, default=-1) + 1)
        context = StreamContext(None) if episode else Context()
        context.is_training = context.learns = True
        before = {index: self.transforms[index].get_state() for index in learners}
        forget_traces(plan.stages)
        try:
            if isinstance(context, StreamContext):
                for time, frame in enumerate(self._unroll(sample)[0]):
                    forward_one(plan, frame, context, time == 0)
            else:
                plan.forward(sample, context)
        except BaseException:
            for index, state in before.items():
                self.transforms[index].set_state(state)
            raise

    def merge(self, other: Pipeline) -> Pipeline:
        """A new pipeline that has learned from the data of both. What they have in common counts once."""
        if not isinstance(other, Pipeline) or not are_equal(_settings(self), _settings(other)):
            raise UsageError(f"only equal pipelines can be merged, not\n{self}\nand\n{other}")
        merged = copy.deepcopy(self)
        if other.spaces is not None:
            merged.bind(other.spaces)
        for ours, theirs in zip(merged.transforms, other.transforms, strict=True):
            if ours.learns:
                ours.merge_state(theirs)
        return merged

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe, the spaces and all that was learned to one file, whole or not at all."""
        files.save(plan_of(self).stages, self.spaces, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Pipeline:
        """Read what `save` wrote. Nothing is unpickled or imported: register your own transforms first."""
        return files.load(path, cls)

    @classmethod
    def from_lerobot(
        cls, folder: str | os.PathLike[str], *, skip: Sequence[str] = (), raw: bool = False
    ) -> Pipeline:
        """A LeRobot checkpoint's processors. `skip` names steps that you do yourself, such as a tokenizer.

        With `raw`, it takes pictures as H x W x C bytes and states of any dtype, as a simulator gives them.
        """
        return cls(lerobot.read_processors(folder, skip, raw))

    @classmethod
    def from_sb3(cls, env: Any) -> Pipeline:
        """The settings and statistics of a live SB3 `VecNormalize`, which may lie inside other wrappers."""
        return cls(*importers.from_sb3(env))

    @classmethod
    def from_gymnasium(cls, env: Any) -> Pipeline:
        """Those of the `NormalizeObservation` and `NormalizeReward` around a live env, single or vector."""
        return cls(*importers.from_gymnasium(env))

    def __repr__(self) -> str:
        return f"Pipeline({list(self.transforms)})"

    def __str__(self) -> str:
        count = "1 transform" if len(self.transforms) == 1 else f"{len(self.transforms)} transforms"
        lines = [f"Pipeline of {count}, {'unbound' if self.spaces is None else 'bound'}"]
        for number, link in enumerate(self._plan.links, 1):
            changes = (f"      {line}" for line in _changes(link))
            lines += [f"{number:2}. {link.stage!r}", *changes, f"      inverse: {link.stage.inverse_kind}"]
        return "\n".join(lines)

    def _unroll(self, whole: Sample) -> tuple[list[Sample], Sample]:
        """The sample at each time of a checked episode, and what has no time axis."""
        names = all_under([*self.keys, "agent"], whole)
        arrays = {
            key: as_array_or_text(x, key)
            for key, x in whole.items()
            if key in names and not isinstance(x, str)
        }
        timed = {key: x for key, x in arrays.items() if x.ndim and x.shape[0]}
        if not timed:
            raise UsageError("an episode needs arrays of shape [time, ...], with at least one step")
        always = {key: x for key, x in arrays.items() if key == "agent" and not x.ndim}
        times = range(max(x.shape[0] for x in timed.values()))
        samples = [always | {key: x[t, ...] for key, x in timed.items() if t < x.shape[0]} for t in times]
        return samples, {key: value for key, value in whole.items() if key not in timed}


def _changes(link: Link) -> Iterator[str]:
    if not link.before:
        for key, entry in link.stage.statistics.items() if isinstance(link.stage, Normalize) else ():
            yield f"{key}, by statistics of shape {list(next(iter(entry.values())).shape)}"
        return
    before = [f"{key} {describe(link.before.get(key, ANY_REWARD))}" for key in link.reads]
    after = [f"{key} {describe(link.after[key])}" for key in link.writes]
    if len(before) != len(after):
        before, after = [", ".join(before)], [", ".join(after)]
    yield from (f"{one} -> {other}" for one, other in zip(before, after, strict=True))


def _settings(pipeline: Pipeline) -> list[tuple[type, dict[str, Any]]]:
    return [
        (type(stage), defaults_of(type(stage).__init__) | stage.arguments | {"keys": stage.keys})
        for stage in pipeline.transforms
    ]
