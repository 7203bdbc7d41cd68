"""`Relative`: actions as offsets from a state. `Anchored` is what it shares with `RelativePose`."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from gymbal.arrays.backend import Constant, Tensor, cast, dtype_of, namespace, to_device_of
from gymbal.arrays.coefficients import working_dtype
from gymbal.arrays.rotations import wrap
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Keys, Transform, bound_spaces
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import DtypeRestorer, check_dimensions, float_for, survives_float32
from gymbal.transforms.rotation_dims import RotationDims, turn_into_bounds
from gymbal.transforms.samples import Sample, as_array
from gymbal.transforms.spaces import Space, Spaces, bounds, box, root_of, under


class Anchored(Transform):
    """A transform of `keys` by an anchor, which comes from the vector `to`. A stream keeps the latest."""

    def __init__(self, keys: Keys, to: str) -> None:
        super().__init__(keys)
        if not isinstance(to, str) or not to or any(under(key, [to]) for key in self.keys):
            raise UsageError(f"to must be one key outside {list(self.keys)}, not {reprlib.repr(to)}")
        self._to, self.extra_keys = to, (to,)
        self._restorers: dict[str, DtypeRestorer] = {}

    def _pick(self, state: Tensor) -> Tensor:
        """The anchor, from the floats of `to`."""
        raise NotImplementedError

    def _subtract(self, x: Tensor, anchor: Tensor, key: str) -> Tensor:
        """The raw `x`, relative to the anchor."""
        raise NotImplementedError

    def _add(self, y: Tensor, anchor: Tensor, key: str, context: Context) -> Tensor:
        """The inverse of `_subtract`."""
        raise NotImplementedError

    def _image(self, space: Box, anchor_space: Space, key: str) -> Space:
        """The space of what `_subtract` gives."""
        raise NotImplementedError

    def map_spaces(self, spaces: Spaces) -> Spaces:
        name, moved = type(self).__name__, bound_spaces(self)
        if self._to not in spaces:
            raise UsageError(f"{name}: {self._to!r} names no one array; the keys are {list(spaces)}")
        if len(spaces[self._to].shape) != 1:
            raise UsageError(
                f"{name} needs a vector, but {self._to} has shape {spaces[self._to].shape}: "
                "put it before any Stack, and after a Flatten"
            )
        for key, space in moved.items():
            if not isinstance(space, Box):
                raise UsageError(f"{name} takes a Box, but {key} is {space}")
        self._restorers = {key: DtypeRestorer(space.dtype, space) for key, space in moved.items()}
        with np.errstate(over="ignore"):
            return spaces | {key: self._image(space, spaces[self._to], key) for key, space in moved.items()}

    def apply(self, sample: Sample, context: Context) -> None:
        anchor, keys = self._anchor_in(sample), self.keys_in(sample)
        if context.has_memory:
            if anchor is not None or context.first is not None or self._is_new_frame(sample, keys):
                context.remember("anchor", anchor)
            else:
                anchor = context.peek("anchor")
        for key in keys:
            if anchor is None:
                raise UsageError(f"{self!r} needs {self._to} in the sample, or earlier in its stream")
            x = sample[key]
            has_time = context.is_episode and anchor.ndim > 1  # an episode's last observation has no action
            y = self._subtract(x, anchor[: len(x)] if has_time else anchor, key)
            sample[key] = cast(y, float_for(self._restorers[key].dtype if self._restorers else dtype_of(x)))

    def invert(self, sample: Sample, context: Context) -> None:
        for key in self.keys_in(sample):
            anchor = context.peek("anchor") if context.has_memory else None
            if anchor is None and (anchor := self._anchor_in(sample)) is None:
                raise UsageError(
                    f"{self!r} has no anchor: use a stream whose latest observation had {self._to}, "
                    "or inverse(sample, given=raw_sample)"
                )
            restore = self._restorers.get(key) or DtypeRestorer(float_for(dtype_of(sample[key])))
            sample[key] = restore(self._add(sample[key], anchor, key, context), key)

    def _is_new_frame(self, sample: Sample, moved: list[str]) -> bool:
        """Whether the sample has other sensors' readings, beside which the last anchor would be stale."""
        others = (key for key in sample if key not in moved and not isinstance(sample[key], str))
        return any(root_of(key) not in ("action", "reward", "agent") for key in others)

    def _anchor_in(self, sample: Sample) -> Tensor | None:
        if self._to not in sample:
            return None
        state = as_array(sample[self._to], self._to)
        return self._pick(cast(state, float_for(dtype_of(state))))

    def _align(self, x: Tensor, anchor: Tensor, key: str) -> tuple[Tensor, Tensor]:
        """The two arrays in one library and dtype. The anchor gets an axis for each of a window's."""
        leading = list(anchor.shape[:-1])
        if list(x.shape[:-1][: len(leading)]) != leading:
            raise UsageError(
                f"{key} has shape {tuple(x.shape)}, so it does not begin with the axes "
                f"{tuple(leading)} of its anchor {self._to}. If that is an episode with its last "
                "observation, use `replay`, or leave that observation out"
            )
        if leading and x.ndim > anchor.ndim:
            anchor = anchor[(..., *[None] * (x.ndim - anchor.ndim), slice(None))]
        work = working_dtype(dtype_of(x), dtype_of(anchor))
        return cast(x, work), cast(to_device_of(anchor, x), work)


class Relative(Anchored):
    """Turns vectors, usually actions, into offsets from another vector, the anchor. The inverse adds it back.

    A chunk of actions `[..., n, width]` shares one anchor. A stream keeps each row's latest for the inverse.
    Until a row has been valid, its anchor is 0, as its observation is.

    Args:
        keys: The vectors to make relative.
        to: The key of the anchor. Its value is that at this place in the pipeline.
        indices: For each dimension of `keys`, the anchor's dimension, or None for one that stays absolute.
            Without it the two must be equally wide.
        angles: The dimensions of `keys` that are radians, whose offsets wrap at pi.

    >>> relative = Relative("action", to="state", indices=[1, None])
    >>> offsets = relative({"state": [7, 10], "action": [[11, 1], [12, 0]]})["action"]
    >>> offsets.tolist()
    [[1.0, 1.0], [2.0, 0.0]]
    >>> relative.inverse({"action": offsets}, given={"state": [7, 20]})["action"].tolist()
    [[21.0, 1.0], [22.0, 0.0]]
    """

    inverse_kind = "exact"

    def __init__(
        self,
        keys: Keys,
        to: str,
        indices: Sequence[int | None] | None = None,
        *,
        angles: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(keys, to)
        self._indices = None if indices is None else _check_indices(indices)
        if self._indices is not None:
            self._sources = Constant(np.array([index or 0 for index in self._indices]))
            self._is_relative = Constant(np.array([index is not None for index in self._indices]))
        self._angles = [] if angles is None else check_dimensions("angles", angles)
        if self._angles:
            self.inverse_kind = "lossy"  # an angle may come back a whole turn away

    def rotations(self) -> list[RotationDims]:
        return [RotationDims(key, "angle", [at]) for key in self.spaces or self.keys for at in self._angles]

    def _image(self, space: Box, anchor_space: Space, key: str) -> Space:
        if space.dtype.kind != "f" and not all(map(survives_float32, (space, anchor_space))):
            self.inverse_kind = "lossy"
        least, most = (self._pick(cast(side, float_for(side.dtype))) for side in bounds(anchor_space))
        low = np.subtract(*self._pair(space.low, most, key))
        high = np.subtract(*self._pair(space.high, least, key))
        low[..., self._angles], high[..., self._angles] = -math.pi, math.pi
        return box(low, high, space.shape, float_for(space.dtype))

    def _pick(self, state: Tensor) -> Tensor:
        if not state.ndim or (self._indices and self._sources.value.max() >= state.shape[-1]):
            raise UsageError(f"{self!r} reaches outside {self._to}, which has shape {tuple(state.shape)}")
        if self._indices is None:
            return state
        picked = state[..., self._sources.to_device_of(state)]
        if None not in self._indices:
            return picked
        return namespace(state).where(self._is_relative.to_device_of(state), picked, 0)

    def _subtract(self, x: Tensor, anchor: Tensor, key: str) -> Tensor:
        x, anchor = self._pair(x, anchor, key)
        y = x - anchor
        return namespace(y).where(self._is_angle(y), wrap(y), y) if self._angles else y

    def _add(self, y: Tensor, anchor: Tensor, key: str, context: Context) -> Tensor:
        y, anchor = self._pair(y, anchor, key)
        x = y + anchor
        if not self._angles or not self.spaces:
            return x
        return namespace(x).where(self._is_angle(x), turn_into_bounds(x, *bounds(self.spaces[key])), x)

    def _is_angle(self, x: Tensor) -> Tensor:
        return to_device_of(np.isin(np.arange(x.shape[-1]), self._angles), x)

    def _pair(self, x: Tensor, anchor: Tensor, key: str) -> tuple[Tensor, Tensor]:
        """`_align`, for arrays that must be equally wide."""
        width = anchor.shape[-1]
        if x.shape[-1:] != (width,):
            source = "indices has" if self._indices else f"{self._to} has"
            raise UsageError(
                f"{key} has shape {tuple(x.shape)}, but {source} {width} entries: "
                f"`indices` must give each dimension of {key} one of {self._to}, or None"
            )
        if self._angles and max(self._angles) >= width:
            raise UsageError(f"{self!r} reaches outside {key}, which has shape {tuple(x.shape)}")
        return self._align(x, anchor, key)


def _check_indices(indices: object) -> list[int | None]:
    listed = indices.tolist() if isinstance(indices, np.ndarray) else indices
    if not isinstance(listed, Sequence) or isinstance(listed, str) or not listed:
        raise UsageError(f"indices must be a list of dimensions and None, not {reprlib.repr(indices)}")
    return [None if index is None else check_int("an index", index, 0) for index in listed]
