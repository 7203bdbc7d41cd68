"""`Pipeline`: transforms in a row."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from gymbal.arrays.backend import namespace, to_device_of, to_host
from gymbal.core.errors import UsageError
from gymbal.transforms.arguments import are_equal, defaults_of
from gymbal.transforms.base import INVERSE_KINDS, Transform
from gymbal.transforms.builtin.normalize import Normalize
from gymbal.transforms.builtin.running import Learned
from gymbal.transforms.context import NEVER, Context
from gymbal.transforms.io import files, importers, lerobot
from gymbal.transforms.samples import Sample, as_array, checked
from gymbal.transforms.spaces import Spaces, describe, under
from gymbal.transforms.stream import Stream


class Pipeline(Transform):
    """Transforms in a row, for datasets, simulators and robots alike. It is itself a transform.

    >>> from gymnasium.spaces import Box
    >>> from gymbal import transforms as T
    >>> pipeline = Pipeline([T.Rescale("action")], spaces={"action": Box(0, 10, (1,))})
    >>> pipeline({"action": [[5], [10]]})["action"].tolist()
    [[0.0], [1.0]]
    >>> pipeline.inverse({"action": [-0.5]})["action"].tolist()
    [2.5]
    """

    def __init__(
        self, transforms: Transform | Iterable[Transform], spaces: Mapping[str, Any] | None = None
    ) -> None:
        if isinstance(transforms, str | os.PathLike):
            raise UsageError(f"a pipeline takes Transform objects: read {transforms!r} with Pipeline.load")
        given = list(transforms) if isinstance(transforms, Iterable) else [transforms]
        for each in given:
            if not isinstance(each, Transform):
                raise UsageError(f"a pipeline takes a list of Transform objects, not {each!r}")
        self.transforms: tuple[Transform, ...] = tuple(stage for each in given for stage in each._stages())
        self.keys = tuple(dict.fromkeys(key for stage in self.transforms for key in stage._named()))
        self._has_borrowed = False
        if spaces is not None:
            self.bind(spaces)
        elif given and given[0]._inputs is not None:
            with suppress(UsageError):  # a later stage may need more
                self.bind(given[0]._inputs)
                self._has_borrowed = True

    def bind(self, spaces: Mapping[str, Any]) -> Self:
        with self._all_or_nothing():
            if self._has_borrowed:  # its stages still hold it to what they read
                self._inputs, self._has_borrowed = None, False
            return super().bind(spaces)

    @property
    def inverse_kind(self) -> str:  # type: ignore[override]
        """The worst of its transforms'."""
        return max(
            (stage.inverse_kind for stage in self.transforms), key=INVERSE_KINDS.index, default="exact"
        )

    @property
    def output_spaces(self) -> Spaces | None:
        """Once it is bound: the space of each key that comes out."""
        return self._outputs and dict(self._outputs)

    def stream(self, rows: int | None = None) -> Stream:
        """A stream holds row state, such as a frame stack. Without `rows`, its samples have no batch axis."""
        return Stream(self, rows)

    def replay(self, episode: Mapping[str, Any], first: Any = None) -> Sample:
        """What a stream gives for arrays of shape `[time, ...]`. `first` marks where further episodes begin.

        A key may be longer than the others, as observations are with their last one. Actions may be
        windows `[time, n, ...]`.
        """
        if first is None and not any(stage._needs_history for stage in self.transforms):
            result, call = checked(episode, self._ends()[0]), Context()
            call.is_episode = True
            self._forward(result, call)
            return result
        stream, columns = self.stream(), dict[str, list[Any]]()
        samples, fixed = self._unroll(episode)
        opens = np.zeros(len(samples), bool) if first is None else to_host(first)
        if opens.dtype != bool or opens.shape != (len(samples),):
            raise UsageError(
                f"first must be bool of shape ({len(samples)},), not {opens.dtype} of {opens.shape}"
            )
        for sample, is_first in zip(samples, opens, strict=True):
            for key, value in stream(sample, is_first).items():
                columns.setdefault(key, []).append(value)
        return self(fixed) | {key: namespace(column[0]).stack(column) for key, column in columns.items()}

    def update(self, batch: Mapping[str, Any], *, episode: bool = False) -> None:
        """Learn from raw data. With `episode`, it is one whole episode `[time, ...]`, as history needs."""
        learning = [index for index, stage in enumerate(self.transforms) if stage._learns]
        stages = self.transforms[: max(learning, default=-1) + 1]
        samples = self._unroll(batch)[0] if episode else [checked(batch, self._ends()[0])]
        call = Context(NEVER if episode else 2, has_memory=episode)
        call.is_training = call.learns = True
        before = [stage._state() for stage in stages]
        try:
            for time, sample in enumerate(samples):
                is_first = episode and not time and "reward" in sample
                call.first = to_device_of(np.array(True), sample["reward"]) if is_first else None
                for stage in stages:
                    stage._forward(sample, call)
        except BaseException:
            for stage, state in zip(stages, before, strict=True):
                if stage._learns:
                    stage._restore(state)
            raise

    def merge(self, other: Pipeline) -> Pipeline:
        """A new pipeline, whose moments are those of the data that both have seen."""
        if not isinstance(other, Pipeline) or not are_equal(_settings(self), _settings(other)):
            raise UsageError(f"only equal pipelines can be merged, not\n{self}\nand\n{other}")
        merged = copy.deepcopy(self)
        if other._inputs is not None:
            merged.bind(other._inputs)
        for ours, theirs in zip(merged.transforms, other.transforms, strict=True):
            if isinstance(ours, Learned) and isinstance(theirs, Learned):
                ours._absorb(theirs)
        return merged

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the recipe, the spaces and all that was learned to one file, whole or not at all."""
        files.save(self.transforms, self._ends()[0], path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Pipeline:
        """Read what `save` wrote. Nothing is unpickled or imported: register your own transforms first."""
        return files.load(path, cls)

    @classmethod
    def from_lerobot(cls, folder: str | os.PathLike[str], *, skip: Sequence[str] = ()) -> Pipeline:
        """A LeRobot checkpoint's processors. `skip` names steps that you do yourself, such as a tokenizer."""
        return cls(lerobot.read_processors(folder, skip))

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
        count, state = len(self.transforms), "unbound" if self._inputs is None else "bound"
        lines = [f"Pipeline of {count} transform{'s' * (count != 1)}, {state}"]
        for number, stage in enumerate(self.transforms, 1):
            lines += [f"{number:2}. {stage!r}", *_changes(stage), f"      inverse: {stage.inverse_kind}"]
        return "\n".join(lines)

    def _ends(self) -> tuple[Spaces | None, Spaces | None]:
        if self._inputs is None and (
            bound := [stage for stage in self.transforms if stage.spaces is not None]
        ):
            raise UsageError(f"{bound[0]!r} has spaces, so the whole pipeline needs them: use .bind(spaces)")
        return self._inputs, self._outputs

    def _unroll(self, episode: Mapping[str, Any]) -> tuple[list[Sample], Sample]:
        """The sample at each time, and what has no time axis."""
        whole = checked(episode, self._ends()[0])
        names = {name for key in (*self.keys, "agent") for name in under(key, whole)}
        arrays = {
            key: as_array(x, key) for key, x in whole.items() if key in names and not isinstance(x, str)
        }
        timed = {key: x for key, x in arrays.items() if x.ndim and x.shape[0]}
        if not timed:
            raise UsageError("an episode needs arrays of shape [time, ...], with at least one step")
        always = {key: x for key, x in arrays.items() if key == "agent" and not x.ndim}
        times = range(max(x.shape[0] for x in timed.values()))
        samples = [always | {key: x[t, ...] for key, x in timed.items() if t < x.shape[0]} for t in times]
        return samples, {key: value for key, value in whole.items() if key not in timed}

    def _stages(self) -> Sequence[Transform]:
        return self.transforms

    def _connect(self, spaces: Spaces) -> Spaces:
        self.spaces = self._inputs = spaces
        for stage in self.transforms:
            spaces = stage._connect(spaces)
        self._outputs = spaces
        return spaces

    def _forward(self, sample: Sample, call: Context) -> None:
        for stage in self.transforms:
            stage._forward(sample, call)

    def _inverse(self, sample: Sample, call: Context) -> None:
        for stage in reversed(self.transforms):
            stage._inverse(sample, call)


def _changes(stage: Transform) -> Iterator[str]:
    if stage.spaces is None or stage._outputs is None:
        for key, entry in stage._stats.items() if isinstance(stage, Normalize) else ():
            yield f"      {key}, by statistics of shape {list(next(iter(entry.values())).shape)}"
        return
    before = [f"{key} {describe(space)}" for key, space in stage.spaces.items()]
    after = [f"{key} {describe(stage._outputs[key])}" for key in stage._writes()]
    pairs = (
        zip(before, after, strict=True)
        if len(before) == len(after)
        else [(", ".join(before), ", ".join(after))]
    )
    yield from (f"      {one} -> {other}" for one, other in pairs)


def _settings(pipeline: Pipeline) -> list[Any]:
    return [
        (type(stage), defaults_of(type(stage).__init__) | stage._recipe() | {"keys": stage.keys})
        for stage in pipeline.transforms
    ]
