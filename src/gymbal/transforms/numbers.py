"""Numbers as arguments, and the way back to a raw dtype."""

from __future__ import annotations

import math
import reprlib
from contextvars import ContextVar
from numbers import Real
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array, Constant, Tensor, as_numbers, cast, dtype_of, is_numpy, namespace
from gymbal.arrays.coefficients import FLOAT32, FLOAT64
from gymbal.arrays.portable import bound
from gymbal.core.errors import UsageError
from gymbal.transforms.spaces import Space, bounds

_EXACT_INTEGERS = 2**20
"""Integers up to this size come back from any fixed scaling in float32."""
NAN_FLAGS: ContextVar[list[tuple[str, Tensor]] | None] = ContextVar("nan_flags", default=None)
"""In a stream's inverse: whether each key held NaN on a device. The host reads them with the result."""


def refuse_nan(x: Tensor, key: str) -> None:
    """Raise if a NumPy array holds NaN. For any other, leave a flag in `NAN_FLAGS`, so as not to wait."""
    if is_numpy(x):
        if np.isnan(x).any():
            raise nan_error(key)
    elif (flags := NAN_FLAGS.get()) is not None and not getattr(x, "is_meta", False):
        flags.append((key, namespace(x).isnan(x).any()))


def nan_error(key: str) -> UsageError:
    return UsageError(f"{key} holds NaN, which no whole number can stand for")


def check_real(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        within = "" if math.isinf(low) else f" from {low:g} to {high:g}"
        raise UsageError(f"{name} must be a number{within}, not {reprlib.repr(value)}")
    return float(value)


def check_numbers(name: str, value: object) -> Array:
    """A float64 array of our own."""
    array: Array | None = as_numbers(value)
    if array is None:
        raise UsageError(f"{name} must be an array of numbers, not {reprlib.repr(value)}")
    return array.astype(FLOAT64)


def check_finite(name: str, value: object, axes: int) -> Array:
    """`check_numbers`, for finite ones with at most this many axes."""
    array = check_numbers(name, value)
    if array.ndim > axes or not np.isfinite(array).all():
        several = ", or one for each dimension" if axes else ""
        raise UsageError(f"{name} must be a finite number{several}, not {reprlib.repr(value)}")
    return array


def check_dimensions(name: str, value: object, *, from_end: bool = False) -> list[int]:
    """One dimension of a vector or several different ones, as a list. `from_end` allows negative ones."""
    array: Array | None = as_numbers(value)
    listed = [] if array is None or array.dtype.kind not in "iu" or array.ndim > 1 else array.ravel().tolist()
    if not listed or (min(listed) < 0 and not from_end) or len(set(listed)) < len(listed):
        what = "a dimension" if from_end else "a dimension from 0 on"
        raise UsageError(
            f"{name} must be {what}, or a list or range of different ones, not {reprlib.repr(value)}"
        )
    return listed


def float_for(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def range_of(dtype: np.dtype[Any]) -> tuple[float, float]:
    """The least and the greatest value of a dtype. Those of floats are infinite."""
    if dtype.kind == "f":
        return -math.inf, math.inf
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def survives_float32(space: Space) -> bool:
    """Whether every value of the space comes back from float32."""
    low, high = bounds(space)
    return bool(
        space.dtype.kind == "f" or np.abs(np.array([low, high], float)).max(initial=0) <= _EXACT_INTEGERS
    )


class DtypeRestorer:
    """Casts back to a raw dtype. To integers it rounds, and saturates at the space's or dtype's bounds."""

    def __init__(self, dtype: np.dtype[Any], space: Space = None) -> None:
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise TypeError(f"{dtype} is not a dtype of real numbers")
        self.dtype = dtype
        self.is_float, self.float_dtype = dtype.kind == "f", float_for(dtype)
        self._bounds: dict[np.dtype[Any], list[Constant]] = {}
        if not self.is_float:
            low, high = np.array(range_of(dtype), dtype) if space is None else bounds(space)
            self._bounds = {
                work: [_inward(low, work, 1), _inward(high, work, -1)] for work in (FLOAT32, FLOAT64)
            }

    def __call__(self, x: Tensor, key: str) -> Tensor:
        if self.is_float:
            return x if x.dtype is self.dtype else cast(x, self.dtype)
        # float32 holds every integer of up to 16 bits.
        is_wide = dtype_of(x) == FLOAT64 or (dtype_of(x).kind != "f" and dtype_of(x).itemsize > 2)
        x = cast(x, FLOAT64 if is_wide else FLOAT32)
        refuse_nan(x, key)
        low, high = (side.to_device_of(x) for side in self._bounds[dtype_of(x)])
        return cast(bound(namespace(x).round(x), low, high), self.dtype)


def _inward(side: Any, work: np.dtype[Any], way: int) -> Constant:
    """An integer bound as a float that does not pass it, or the cast back would wrap."""
    if side.size and side.min() == side.max():
        side = side.min()  # a camera's bounds would take 24 bytes for each of its numbers
    near = np.asarray(side).astype(work)
    is_rough = np.array(np.abs(near) > 2.0 ** np.finfo(work).nmant)
    is_rough[is_rough] = near[is_rough].astype(object) != np.asarray(side)[is_rough].astype(object)
    return Constant(np.where(is_rough, np.nextafter(near, np.array(way * np.inf, work)), near).astype(work))
