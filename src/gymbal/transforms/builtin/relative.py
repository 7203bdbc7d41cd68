"""`Relative`: actions as offsets from a state."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from gymbal.arrays.backend import Constant, Tensor, cast, copy, dtype_of, namespace, to_device_of
from gymbal.arrays.coefficients import working_dtype
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import DtypeRestorer, float_for, survives_float32
from gymbal.transforms.samples import Sample, as_array
from gymbal.transforms.spaces import Spaces, bounds, box, under


class Relative(Transform):
    """`keys` as offsets from the vector `to`, as that is at this place in the pipeline. It is the anchor.

    `indices` has, for each dimension of `keys`, that of `to`, or None for one that stays absolute. Without
    it the two are equally wide. A window of actions `[..., n, width]` shares one anchor. A stream keeps
    each row's latest for the inverse. Until a row has been valid, its anchor is 0, as its observation is.

    >>> relative = Relative("action", to="state", indices=[1, None])
    >>> offsets = relative({"state": [7, 10], "action": [[11, 1], [12, 0]]})["action"]
    >>> offsets.tolist()
    [[1.0, 1.0], [2.0, 0.0]]
    >>> relative.inverse({"action": offsets}, given={"state": [7, 20]})["action"].tolist()
    [[21.0, 1.0], [22.0, 0.0]]
    """

    inverse_kind = "exact"
    _has_anchor = True

    def __init__(self, keys: Keys, to: str, indices: Sequence[int | None] | None = None) -> None:
        super().__init__(keys)
        if not isinstance(to, str) or not to or any(under(key, [to]) for key in self.keys):
            raise UsageError(f"to must be one key outside {list(self.keys)}, not {reprlib.repr(to)}")
        self._to = to
        self._indices = None if indices is None else _check_indices(indices)
        if self._indices is not None:
            self._sources = Constant(np.array([index or 0 for index in self._indices]))
            self._is_relative = Constant(np.array([index is not None for index in self._indices]))
        self._raws: dict[str, DtypeRestorer] = {}

    def _recipe(self) -> dict[str, object]:
        recipe = super()._recipe()
        return recipe | {"indices": self._indices} if "indices" in recipe else recipe

    def _named(self) -> tuple[str, ...]:
        return (*self.keys, self._to)

    def _reads(self, spaces: Spaces) -> Spaces:
        if self._to not in spaces:
            raise UsageError(f"Relative: {self._to!r} names no one array; the keys are {list(spaces)}")
        if len(spaces[self._to].shape) != 1:
            raise UsageError(
                f"Relative needs a vector, but {self._to} has shape {spaces[self._to].shape}: "
                "put it before any Stack, and after a Flatten"
            )
        return super()._reads(spaces) | {self._to: spaces[self._to]}

    def _writes(self) -> list[str]:
        return list(self._raws)

    def _image(self, spaces: Spaces) -> Spaces:
        moved = {key: space for key, space in self._bound.items() if key != self._to}
        least, most = map(self._pick, bounds(spaces[self._to]))
        self._raws, image = {key: DtypeRestorer(space.dtype, space) for key, space in moved.items()}, {}
        for key, space in moved.items():
            if not isinstance(space, Box):
                raise UsageError(f"Relative takes a Box, but {key} is {space}")
            if space.dtype.kind != "f" and not all(map(survives_float32, (space, spaces[self._to]))):
                self.inverse_kind = "lossy"
            with np.errstate(over="ignore"):
                low, high = self._subtract(space.low, most, key), self._subtract(space.high, least, key)
            image[key] = box(low, high, space.shape, low.dtype)
        return spaces | image

    def _forward(self, sample: Sample, call: Context) -> None:
        anchor = self._own(sample)
        if call.memory is not None and anchor is not None:
            call.remember(self, copy(anchor))
        elif call.memory is not None:
            anchor = call.recall(self)
        for key in self._moved(sample):
            if anchor is None:
                raise UsageError(f"{self!r} needs {self._to} in the sample, or earlier in its stream")
            x = sample[key]
            # An episode's last observation has no action.
            sample[key] = self._subtract(
                x, anchor[: len(x)] if call.is_episode and anchor.ndim > 1 else anchor, key
            )

    def _inverse(self, sample: Sample, call: Context) -> None:
        for key in self._moved(sample):
            anchor = call.memory.get(self) if call.memory else None
            if anchor is None and (anchor := self._own(sample)) is None:
                raise UsageError(
                    f"{self!r} has no anchor: use a stream that has seen {self._to}, "
                    "or inverse(sample, given=raw_sample)"
                )
            raw = self._raws.get(key) or DtypeRestorer(float_for(dtype_of(sample[key])))
            y, anchor = self._align(sample[key], anchor, key)
            sample[key] = raw(y + anchor, key)

    def _moved(self, sample: Sample) -> list[str]:
        return self._unbound(sample) if self.spaces is None else [key for key in self._raws if key in sample]

    def _own(self, sample: Sample) -> Tensor | None:
        return self._pick(as_array(sample[self._to], self._to)) if self._to in sample else None

    def _pick(self, state: Tensor) -> Tensor:
        """What is taken from each dimension."""
        if not state.ndim or (self._indices and self._sources.value.max() >= state.shape[-1]):
            raise UsageError(f"{self!r} reaches outside {self._to}, which has shape {tuple(state.shape)}")
        state = cast(state, float_for(dtype_of(state)))
        if self._indices is None:
            return state
        picked = state[..., self._sources.to_device_of(state)]
        if None not in self._indices:
            return picked
        return namespace(state).where(self._is_relative.to_device_of(state), picked, 0)

    def _subtract(self, x: Tensor, anchor: Tensor, key: str) -> Tensor:
        dtype = float_for(self._raws[key].dtype if key in self._raws else dtype_of(x))
        x, anchor = self._align(x, anchor, key)
        return cast(x - anchor, dtype)

    def _align(self, x: Tensor, anchor: Tensor, key: str) -> tuple[Tensor, Tensor]:
        """Both in one library and dtype, and the anchor with an axis for each of a window's."""
        *leading, width = anchor.shape
        if x.shape[-1:] != (width,):
            source = "indices has" if self._indices else f"{self._to} has"
            raise UsageError(
                f"{key} has shape {tuple(x.shape)}, but {source} {width} entries: "
                f"`indices` must give each dimension of {key} one of {self._to}, or None"
            )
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


def _check_indices(indices: object) -> list[int | None]:
    listed = indices.tolist() if isinstance(indices, np.ndarray) else indices
    if not isinstance(listed, Sequence) or isinstance(listed, str) or not listed:
        raise UsageError(f"indices must be a list of dimensions and None, not {reprlib.repr(indices)}")
    return [None if index is None else check_int("an index", index, 0) for index in listed]
