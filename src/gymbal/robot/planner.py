"""`Planner`: the way from one episode's frames, through the pipeline and the policy, to raw chunks."""

from __future__ import annotations

import copy
import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box

from gymbal.arrays.backend import Array, as_numbers
from gymbal.arrays.convert import to_numpy
from gymbal.core.errors import ControlError
from gymbal.robot.sensors import missing_sensor
from gymbal.transforms.base import plan_of
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Space, Spaces, root_of, under
from gymbal.wrappers.schedule import Schedule

ChunkPolicy: TypeAlias = Callable[[Sample], Any]
"""A function from a sample in a model's units to a chunk `[n, ...]`, or to a dict of chunks by key."""


class Planner:
    """Turns one episode's frames into raw chunks. It runs in the policy's thread, when the policy is asked.

    So its stream is still at the frame that a chunk answers when that chunk is inverted, however late it is.
    `observe` is for a policy with a history of its own, and is given each frame that the policy is not.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        spaces: Spaces,
        schedule: Schedule,
        policy: ChunkPolicy,
        observe: Callable[[Sample], object] | None,
    ) -> None:
        self._pipeline, self._stream, self._schedule = pipeline, pipeline.stream(), schedule
        self._policy, self._observe = policy, observe
        self._spaces, self._model_spaces = spaces, (pipeline.output_spaces or {}) if pipeline.keys else spaces
        self._queue: Sample = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._step: int | None = None

    def for_next_episode(self) -> Planner:
        """A planner without history. This one may still be at work, so it is left as it is."""
        planner = copy.copy(self)
        planner._stream, planner._queue, planner._step = self._pipeline.stream(), {}, None
        return planner

    def plan(self, frames: list[Sample], step: int) -> Sample:
        """The raw commands `[n, ...]` from `step` on. `frames` are the new ones up to that of `step`."""
        try:
            return self._plan(frames, step)
        except ControlError:
            raise
        except Exception as error:
            raise ControlError(f"the pipeline raised {type(error).__name__}: {error}") from error

    def history(self) -> int:
        """The number of earlier frames that `plan` needs. It is known once that has run."""
        state = self._stream._context.state
        for link in plan_of(self._pipeline).links:
            is_declared = link.stage.history or link.stage.extra_keys  # an anchor is of the latest frame
            if not is_declared and any(name.startswith(link.scope) for name in state):
                return sys.maxsize
        return sys.maxsize if self._observe else self._pipeline.history

    def _plan(self, frames: list[Sample], step: int) -> Sample:
        is_first = self._step is None
        for frame in frames[:-1]:
            sample = self._stream(frame)
            if self._observe:
                self._observe(sample)
        sample = self._stream(frames[-1], first=is_first)
        if is_first and self._pipeline.spaces is None:
            self._require_observations(frames[-1], sample)
        chunk = self._as_commands(self._stream.inverse(self._ask(sample, is_first)), frames[-1])
        elapsed, self._step = step - (self._step or 0), step
        rows = {key: x[None] for key, x in chunk.items()}
        if self._queue and any(x.dtype.kind != self._queue[key].dtype.kind for key, x in chunk.items()):
            self._queue = {}  # without spaces, whole numbers are choices, which have no mean to go on from
        self._queue = self._schedule.add(self._queue, rows, np.array([elapsed]))
        if not all(np.isfinite(self._queue[key]).all() for key in chunk):
            raise ControlError("the policy's actions are so large that the commands overflow")
        return {key: self._queue[key][0] for key in chunk}

    def _require_observations(self, frame: Sample, sample: Sample) -> None:
        """Refuse a frame that lacks an observation which a stage names. Without spaces, only this tells."""
        for link in plan_of(self._pipeline).links:
            for key in link.writes:
                if root_of(key) == "observation" and not under(key, [*frame, *sample]):
                    raise missing_sensor(key, frame)

    def _ask(self, sample: Sample, is_first: bool) -> Sample:
        try:
            if is_first and hasattr(self._policy, "reset_rows"):
                self._policy.reset_rows(np.ones(1, bool))
            answer = self._policy(sample)
        except ControlError:
            raise
        except Exception as error:
            raise ControlError(f"the policy raised {type(error).__name__}: {error}") from error
        parts = answer if isinstance(answer, Mapping) and answer else {"action": answer}
        chunk = {key: self._as_chunk(value, key) for key, value in parts.items()}
        if len({len(x) for x in chunk.values()}) > 1:
            lengths = {key: len(x) for key, x in chunk.items()}
            raise ControlError(f"the policy returned chunks of unequal length: {lengths}")
        return chunk

    def _as_chunk(self, value: Any, key: str) -> Array:
        """An array of our own. It is checked before the inverse, where a Clip might hide an infinity."""
        x: Array | None = as_numbers(to_numpy(value))
        if x is None:
            raise ControlError(
                f"the policy must return {key} as an array [n, ...], not {reprlib.repr(value)}"
            )
        require_finite(x, key)
        space = self._model_spaces.get(key)
        if space is None:
            if self._model_spaces:
                raise ControlError(
                    f"the policy returned {key!r}, but the spaces are {list(self._model_spaces)}"
                )
            if x.ndim != 2 and not (x.ndim == 1 and x.dtype.kind != "f"):
                raise ControlError(
                    f"the policy returned {key} of shape {x.shape}, but a chunk is [n, width], without a "
                    "batch axis. For an action that is no vector, give the pipeline spaces"
                )
            return x
        if not x.ndim or x.shape[1:] != space.shape:
            wanted = ", ".join(map(str, ("n", *space.shape)))
            raise ControlError(f"the policy returned {key} of shape {x.shape}, but a chunk is [{wanted}]")
        return _in_dtype(x, key, space)

    def _as_commands(self, chunk: Sample, frame: Sample) -> Sample:
        """The raw chunk in the dtypes of its spaces. With the frame, it must cover all of those."""
        for key in self._spaces:
            if key not in chunk and key not in frame and key != "reward":
                raise ControlError(
                    f"{key} has a space, but is neither among the sensors nor the policy's actions"
                )
        shapes = {key: x.shape[1:] for key, x in chunk.items()}
        if self._shapes not in ({}, shapes):
            raise ControlError(f"the policy's commands had the shapes {self._shapes}, and now have {shapes}")
        self._shapes, spaces = shapes, self._spaces
        return {key: _in_dtype(x, key, spaces[key]) if key in spaces else x for key, x in chunk.items()}


def require_finite(x: Array, key: str) -> None:
    """Raise if a policy's output holds NaN or infinity."""
    if not np.isfinite(x).all():
        raise ControlError(f"the policy returned {'NaN' if np.isnan(x).any() else 'infinity'} in {key}")


def _in_dtype(x: Array, key: str, space: Space) -> Array:
    """A chunk in the dtype of its space. A choice must be valid, and an integer must not wrap."""
    with np.errstate(all="ignore"):
        cast: Array = x.astype(space.dtype)
    if isinstance(space, Box):
        fits = space.dtype.kind == "f" or (cast == np.trunc(x)).all()
    else:
        fits = (cast == x).all() and all(map(space.contains, cast))
    if not fits:
        raise ControlError(f"the policy's {key} is outside {space}: {reprlib.repr(x.tolist())}")
    return cast
