"""The dtype and shape of a world's attribute, and the check of a value for it."""

from __future__ import annotations

import math
import reprlib
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.batch.layout import Leaf
from gymbal.batch.results import stack
from gymbal.core.arguments import check_int
from gymbal.core.errors import SimulatorError, UsageError


class Field(NamedTuple):
    """The dtype and shape of one attribute of a world."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def convert(self, name: str, value: Any) -> Array:
        """`value` as an array of this dtype and shape. Any loss but a float's rounding is refused."""
        if isinstance(value, np.ndarray) and not value.ndim:
            value = value[()]
        if not self.shape and (not isinstance(value, Real | np.bool_) or value != value):
            raise UsageError(f"{name} must be a number, not {reprlib.repr(value)}")
        try:
            return stack(Leaf(name, (), None, self.shape, self.dtype), [value], [0])[0, ...]
        except SimulatorError as error:
            raise UsageError(error.problem) from None

    def convert_each(self, name: str, values: list[Any], where: Array) -> Array:
        """The values of the worlds in `where`, as one array."""
        chosen = [values[world] for world in where.nonzero()[0].tolist()]
        if self == FLOAT64 and all(isinstance(x, float) and math.isfinite(x) for x in chosen):
            return np.array(chosen)  # the usual draws, which `convert` would take far longer to check
        return np.array([self.convert(name, x) for x in chosen], self.dtype).reshape(len(chosen), *self.shape)


FLOAT64 = Field(np.dtype(np.float64))
LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def declared_field(name: str, kind: Any) -> Field:
    """The field that an entry of `state` declares: a dtype, or `(dtype, shape)`."""
    given, shape = kind if isinstance(kind, tuple | list) and len(kind) == 2 else (kind, ())
    try:
        dtype = np.dtype(
            np.int64 if given is int else given if isinstance(given, type | str | np.dtype) else "O"
        )
    except TypeError:
        dtype = np.dtype(object)
    if not (dtype.kind in "biu" or dtype.char in "fd") or not dtype.isnative:
        raise UsageError(
            f"{name} needs a dtype or (dtype, shape), of bools, integers, float32 or float64 "
            f"(not float16), but has {reprlib.repr(kind)}"
        )
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    return Field(dtype, tuple(check_int(f"each size of {name}", size, 0) for size in sizes))


def field_like(name: str, default: Any) -> Field:
    """The field of a parameter or an option that has this default."""
    try:
        array = np.asarray(default)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{name} must be a number or an array of numbers, not {reprlib.repr(default)}")
    return declared_field(name, (int if type(default) is int else array.dtype, array.shape))
