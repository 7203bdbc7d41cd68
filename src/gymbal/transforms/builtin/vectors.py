"""Transforms along a vector's dimensions: `Pad`, `Slice`, `Threshold` and `RangeClip`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, Constant, Tensor, cast, dtype_of, namespace
from gymbal.arrays.coefficients import FLOAT32
from gymbal.arrays.portable import ArrayFunction
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.transforms.base import Keys, Transform, bound_spaces
from gymbal.transforms.builtin.scaling import require_fit
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import DtypeRestorer, check_dimensions, check_finite, check_real, float_for
from gymbal.transforms.spaces import NO_BOUND, Space, Spaces, bounds, box, require_small


class VectorTransform(Transform):
    """A transform that needs spaces to be exported, since a policy's inputs do not show the raw arrays."""

    def check_env(self, spec: Spec | None) -> None:
        if spec is None and self.spaces is None:
            raise UsageError(f"{self!r} needs spaces: bind the pipeline before you export it")

    def _raw_space(self, key: str) -> Space:
        if self.spaces is None:
            raise UsageError(f"the inverse of {self!r} needs the width of {key}: use .bind(spaces)")
        return self.spaces[key]


def _width(shape: Sequence[int], key: str) -> int:
    if not shape:
        raise UsageError(f"{key} is one number, not a vector: put a Flatten before it")
    return shape[-1]


def _chosen(indices: list[int], shape: Sequence[int], key: str) -> Array:
    """The dimensions, counted from the front."""
    width = _width(shape, key)
    if not all(-width <= at < width for at in indices) or len({at % width for at in indices}) < len(indices):
        raise UsageError(f"{key} has shape {tuple(shape)}, so it has no different dimensions {indices}")
    return np.array([at % width for at in indices])


def _appender(numbers: Array, dtype: np.dtype[Any], key: str) -> ArrayFunction:
    """The function that puts these numbers after each vector."""
    if dtype.kind != "f" and (DtypeRestorer(dtype)(numbers, key) != numbers).any():
        raise UsageError(f"the {dtype} of {key} cannot hold {np.unique(numbers).tolist()}")
    constant = Constant(numbers.astype(dtype))

    def append(x: Tensor) -> Tensor:
        xp = namespace(x)
        tail = xp.broadcast_to(constant.to_device_of(x), (*x.shape[:-1], len(numbers)))
        return xp.concat([x, tail], axis=-1) if len(numbers) else x

    return append


class Pad(VectorTransform):
    """Appends a constant to each vector (the last axis), up to a width.

    The inverse cuts it to the width of its space, and so needs spaces.

    Args:
        keys: The vectors.
        size: The new width.
        value: The number to append.

    >>> Pad("state", 4)({"state": [7, 8]})["state"].tolist()
    [7, 8, 0, 0]
    """

    inverse_kind = "exact"

    def __init__(self, keys: Keys, size: int, *, value: float = 0) -> None:
        super().__init__(keys)
        self._size, self._value = check_int("size", size, 1), check_finite("value", value, 0)
        require_small((self._size,))

    def space(self, space: Space, key: str) -> Space:
        require_small((*space.shape[:-1], self._size))
        low, high = (self.prepare(side, key, Context())(side) for side in bounds(space))
        return box(low, high, low.shape, space.dtype)

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        if (spare := self._size - _width(like.shape, key)) < 0:
            raise UsageError(f"{self!r} cannot shorten {key}, which has shape {tuple(like.shape)}: use Slice")
        return _appender(np.full(spare, self._value), dtype_of(like), key)

    def backward(self, y: Tensor, key: str) -> Tensor:
        space = self._raw_space(key)
        return DtypeRestorer(space.dtype, space)(y[..., : space.shape[-1]], key)


class Slice(VectorTransform):
    """Keeps some dimensions of each vector (the last axis), in a given order.

    It has an inverse if it has spaces, and either keeps all dimensions or has a `fill`.

    Args:
        keys: The vectors.
        indices: The dimensions to keep. Negative ones count from the end.
        fill: What the inverse puts in the dropped dimensions: one number for all, or one for each.

    >>> Slice("state", [-1, 0])({"state": [7, 8, 9]})["state"].tolist()
    [9, 7]
    """

    inverse_kind = "lossy"

    def __init__(self, keys: Keys, indices: int | Sequence[int], *, fill: ArrayLike | None = None) -> None:
        super().__init__(keys)
        self._indices = check_dimensions("indices", indices, from_end=True)
        self._fill = None if fill is None else check_finite("fill", fill, 1)

    def map_spaces(self, spaces: Spaces) -> Spaces:
        result, raw = super().map_spaces(spaces), bound_spaces(self)
        if all(result[key].shape == space.shape for key, space in raw.items()):
            self.inverse_kind = "exact"
        elif self._fill is None:
            self.inverse_kind = "absent"
        return result

    def space(self, space: Space, key: str) -> Space:
        low, high = (side[..., _chosen(self._indices, space.shape, key)] for side in bounds(space))
        if self._fill is not None:
            dropped = space.shape[-1] - len(self._indices)
            require_fit("the numbers in fill", self._fill.shape, f"what is dropped of {key}", (dropped,))
        return box(low, high, low.shape, space.dtype)

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        kept = Constant(_chosen(self._indices, like.shape, key))
        return lambda x: x[..., kept.to_device_of(x)]

    def prepare_inverse(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        space = self._raw_space(key)
        kept = _chosen(self._indices, space.shape, key)
        dropped = np.setdiff1d(np.arange(space.shape[-1]), kept)
        append = _appender(np.full(len(dropped), 0 if self._fill is None else self._fill), space.dtype, key)
        order, restore = Constant(np.argsort([*kept, *dropped])), DtypeRestorer(space.dtype)
        return lambda y: append(restore(y, key))[..., order.to_device_of(y)]


class Threshold(Transform):
    """Replaces numbers by 1.0 above a threshold, and otherwise by 0.0, as for a gripper. NaN stays NaN.

    Args:
        keys: The arrays.
        at: The threshold, or one for each dimension that it changes.
        indices: The dimensions of the last axis to change, by default all.
        low: What the inverse gives for a number up to 0.5. By default it is the space's lower bound.
        high: What it gives for a number above 0.5. By default it is the space's upper bound.

    >>> gripper = Threshold("action", 0.04, indices=[1], low=0, high=0.5)
    >>> gripper({"action": [0.25, 0.07]})["action"].tolist(), gripper.inverse({"action": [3, 0.9]})["action"]
    ([0.25, 1.0], array([3. , 0.5]))
    """

    inverse_kind = "lossy"

    def __init__(
        self,
        keys: Keys,
        at: ArrayLike,
        indices: int | Sequence[int] | None = None,
        *,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
    ) -> None:
        super().__init__(keys)
        self._at = check_finite("at", at, 1)
        self._indices = None if indices is None else check_dimensions("indices", indices, from_end=True)
        self._sides = [
            None if side is None else check_finite("low and high", side, 1) for side in (low, high)
        ]

    def space(self, space: Space, key: str) -> Space:
        is_chosen = self._spread(np.array(True), space.shape, key)
        for numbers in (self._at, *self._sides):
            if numbers is not None:
                self._spread(numbers, space.shape, key)
        low, high = bounds(space)
        return box(
            np.where(is_chosen, 0, low), np.where(is_chosen, 1, high), space.shape, float_for(space.dtype)
        )

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        dtype = float_for(self.spaces[key].dtype if self.spaces else dtype_of(like))
        return self._chooser(like, key, dtype, self._spread(self._at, like.shape, key), 0, 1)

    def prepare_inverse(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        space, is_chosen = (self.spaces or {}).get(key), self._spread(np.array(True), like.shape, key)
        limits = (np.array(-np.inf), np.array(np.inf)) if space is None else bounds(space)
        sides = []
        for given, limit, binary in zip(self._sides, limits, (0, 1), strict=True):
            side = limit if given is None else self._spread(given, like.shape, key)
            is_open = is_chosen & (np.abs(side, dtype=float) > NO_BOUND) & (given is None)
            if is_open.any() and (self._at != 0.5).any():
                raise UsageError(f"{key} has no bounds, so the inverse of {self!r} needs `low` and `high`")
            sides.append(np.where(is_open, binary, side))
        restore = DtypeRestorer(float_for(dtype_of(like)) if space is None else space.dtype, space)
        choose = self._chooser(like, key, restore.float_dtype, 0.5, *sides)
        return lambda y: restore(choose(y), key)

    def _spread(self, numbers: Array, shape: Sequence[int], key: str) -> Array:
        """The numbers in the chosen dimensions of a vector of zeros."""
        if self._indices is None:
            require_fit(f"the numbers of {self!r}", numbers.shape, key, tuple(shape))
            return numbers
        require_fit(f"the numbers of {self!r}", numbers.shape, "indices", (len(self._indices),))
        vector = np.zeros(_width(shape, key), numbers.dtype)
        vector[_chosen(self._indices, shape, key)] = numbers
        return vector

    def _chooser(self, like: Tensor, key: str, dtype: np.dtype[Any], *numbers: ArrayLike) -> ArrayFunction:
        """The function for these `numbers`: the threshold, and the results below and above it."""
        mask = Constant(self._spread(np.array(True), like.shape, key))
        constants = [Constant(np.array(each, dtype)) for each in numbers]

        def choose(x: Tensor) -> Tensor:
            x, xp = cast(x, dtype), namespace(x)
            is_chosen, at, low, high = (each.to_device_of(x) for each in (mask, *constants))
            return xp.where(is_chosen & (x > at), high, xp.where(is_chosen & (x <= at), low, x))

        return choose


class RangeClip(Transform):
    """Scales each vector (the last axis) by its own range, and clips it, as float32. It has no inverse.

    The top of the range maps to 1, and its bottom to 0. The bottom is the smallest value that is not
    negative, or 0 if none lies below the top. Infinities are ordinary input.

    Args:
        keys: The vectors.
        low: The least result.
        high: The greatest result.
        ceiling: The top of the range is the largest value below this, but at least 1.
        margin: What is added to the top.

    >>> RangeClip("x")({"x": [2, 4, 10, np.inf, -np.inf]})["x"].tolist()
    [0.0, 0.25, 1.0, 1.0, -1.0]
    """

    def __init__(
        self, keys: Keys, low: float = -1, high: float = 1, ceiling: float = 1000, *, margin: float = 0
    ) -> None:
        super().__init__(keys)
        ends = check_real("low", low), check_real("high", high, low)
        self._limits = *ends, check_real("ceiling", ceiling), check_real("margin", margin, 0, 1e30)

    def space(self, space: Space, key: str) -> Space:
        _require_vectors(space.shape, key)
        return box(*self._limits[:2], space.shape, FLOAT32)

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        _require_vectors(like.shape, key)
        return lambda x: context.primitives(x).range_clip(x, *self._limits)


def _require_vectors(shape: tuple[int, ...], key: str) -> None:
    if not shape or not shape[-1]:
        raise UsageError(f"RangeClip takes vectors, but {key} has shape {tuple(shape)}")
