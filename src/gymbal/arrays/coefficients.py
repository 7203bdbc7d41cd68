"""The fixed numbers and the running ones that the primitives take."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gymbal.arrays.backend import Constant, Tensor, dtype_of, to_host

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

NEUTRAL = {"centre": 0.0, "gain": 1.0, "divisor": 1.0, "offset": 0.0, "low": -np.inf, "high": np.inf}
"""The terms of an `Affine`, in order, with the values that change nothing."""

VARIANCE_FLOOR = 1e-8
LEAST_COUNT = 1e-30
"""The stand-in for a count of 0. The prior of another library is a count below 1."""
LARGEST_LEARNED = 1e150
"""The square of a larger number might overflow, so it counts as not finite."""
LARGEST_LEARNED_IN_FLOAT32 = 1e14


def working_dtype(given: np.dtype[Any], wanted: np.dtype[Any]) -> np.dtype[Any]:
    """Every body computes in this dtype, so that they round alike."""
    return FLOAT64 if FLOAT64 in (given, wanted) else FLOAT32


class Affine:
    """`clip((x - centre) * gain / divisor + offset, low, high)`, as a `[6, ...]` table for each dtype."""

    def __init__(self, double: NDArray[Any], single: NDArray[Any]) -> None:
        self.tables = {FLOAT64: double, FLOAT32: single}
        self.shape: tuple[int, ...] = double.shape[1:]
        self.terms = {
            dtype: [
                None if (term == neutral).all() else Constant(np.asarray(term))
                for term, neutral in zip(table, NEUTRAL.values(), strict=True)
            ]
            for dtype, table in self.tables.items()
        }
        self.plans: dict[object, tuple[NDArray[Any], int]] = {}
        """The compiled body's tables, by the shape and dtypes of a call."""

    @classmethod
    def of(cls, **terms: ArrayLike) -> Affine:
        """The map with these terms, and neutral ones for the rest."""
        double = table_of(**terms)
        with np.errstate(over="ignore"):
            single = double.astype(FLOAT32)
            # What float32 loses of the centre may be large beside the divisor. The offset makes up for it.
            single[3] = double[3] - (double[0] - single[0]) * double[1] / double[2]
        return cls(double, single)


def table_of(**terms: ArrayLike) -> NDArray[Any]:
    return np.array(
        np.broadcast_arrays(*(terms.get(name, value) for name, value in NEUTRAL.items())), FLOAT64
    )


class Running:
    """Running moments, and how they scale a value. `table` is `[3, size]` float64, on any device.

    Its rows are the count, the mean, and the sum of squared distances from the mean. On a device without
    float64 it is `[6, size]` float32, and the last three rows have what the first three lost by rounding.
    Unless `is_centred` no mean is removed, and a value passes unchanged until there is some variance.
    """

    def __init__(self, shape: tuple[int, ...], limit: float, is_centred: bool) -> None:
        self.shape, self.limit, self.is_centred = shape, limit, is_centred
        self.table: Tensor = np.zeros((3, math.prod(shape)))
        self.has_learned = False
        """True only if it has. The compiled body does not set it."""
        self.derived: dict[np.dtype[Any], Constant] = {}
        """The portable body's terms, until the table changes."""
        self.is_compiled_in = False
        """Whether a function under `jax.jit` holds those terms as constants."""
        self.plans: dict[object, list[NDArray[Any]]] = {}
        """The compiled body's scratch arrays."""

    def forget_derived(self) -> None:
        """Drop what was computed from the table. Call it before the table changes, for Ctrl-C's sake."""
        if self.is_compiled_in:  # JAX has no way to trace only the affected functions again
            sys.modules["jax"].clear_caches()
        self.derived, self.is_compiled_in = {}, False

    def replace(self, table: Tensor) -> None:
        """Take a new table."""
        self.forget_derived()
        self.has_learned, self.table = False, table
        # On a device, a look at the count would wait for it.
        self.has_learned = not isinstance(table, np.ndarray) or bool(table[0].any())

    def table_in(self, dtype: np.dtype[Any]) -> Tensor:
        """The table in float64, or as two halves in float32."""
        if dtype_of(self.table) == dtype:
            return self.table
        table = self.host_table()
        return (
            table if dtype == FLOAT64 else np.concatenate([table, table - table.astype(dtype)], dtype=dtype)
        )

    def host_table(self) -> NDArray[Any]:
        """A copy of the table, as `[3, size]` float64 in NumPy."""
        table: NDArray[Any] = to_host(self.table).astype(FLOAT64, copy=False)
        return table if len(table) == 3 else table[:3] + table[3:]


class Taps:
    """A linear map along one axis. Both arrays are `[taps, outputs]`, and no weight is 0."""

    def __init__(self, sources: ArrayLike, weights: ArrayLike) -> None:
        self.sources = Constant(np.array(sources, np.int32, order="C"))
        self.reach = int(self.sources.value.max()) + 1
        self.weights = {dtype: Constant(np.array(weights, dtype, order="C")) for dtype in (FLOAT32, FLOAT64)}
