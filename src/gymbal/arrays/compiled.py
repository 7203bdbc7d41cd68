"""The primitives in Numba, for NumPy batches. Importing this loads Numba."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gymbal.arrays import kernels
from gymbal.arrays.backend import Tensor, aligned_zeros
from gymbal.arrays.coefficients import FLOAT32, FLOAT64, Affine, Running, Taps, working_dtype
from gymbal.arrays.portable import PORTABLE, Portable

_MOST_PLANS = 64
_SPAN = 256
"""So many numbers keep a loop of vector instructions busy."""


class Compiled(Portable):
    """Its arrays are not empty, and hold only rows that are valid. `empty` stands in for `np.empty`."""

    def __init__(self, empty: Callable[[tuple[int, ...], np.dtype[Any]], Any]) -> None:
        self._empty = empty

    def affine(self, x: Tensor, affine: Affine, dtype: np.dtype[Any]) -> Tensor:
        return self.prepare_affine(x, affine, dtype)(x)

    def prepare_affine(
        self, like: Tensor, affine: Affine, dtype: np.dtype[Any]
    ) -> Callable[[Tensor], Tensor]:
        if dtype.itemsize < 4:
            return PORTABLE.prepare_affine(like, affine, dtype)
        shape, empty = like.shape, self._empty
        if (form := (shape, like.dtype, dtype)) not in affine.plans:
            if len(affine.plans) > _MOST_PLANS:
                affine.plans.clear()
            affine.plans[form] = _plan(affine.tables[working_dtype(like.dtype, dtype)], shape)
        table, repeats = affine.plans[form]

        def apply(x: Tensor) -> Tensor:
            out = empty(shape, dtype)
            kernels.affine(x.ravel(), table, repeats, out.ravel())
            return out

        return apply

    def standardize(self, x: Tensor, running: Running, learns: bool, valid: Any) -> Tensor:
        return self.prepare_standardize(x, running)(x, learns, None)

    def prepare_standardize(self, like: Tensor, running: Running) -> Callable[[Tensor, bool, Any], Tensor]:
        span = running.table.shape[1]
        while span < _SPAN and 8 * span < like.size:
            span *= 2
        if (form := (span, like.dtype)) not in running.plans:
            dtypes = FLOAT64, working_dtype(like.dtype, FLOAT32)
            running.plans[form] = [aligned_zeros((3, span), dtype) for dtype in dtypes]
        sums, terms = running.plans[form]
        shape, empty, limit = like.shape, self._empty, running.limit

        def apply(x: Tensor, learns: bool, echo: Any) -> Tensor:
            out, table = empty(shape, FLOAT32), running.table
            table = table if type(table) is np.ndarray else running.to_host()
            echo = None if echo is None else echo.ravel()
            running.has_learned = kernels.standardize(
                x.ravel(), table, limit, running.is_centred, learns, sums, terms, out.ravel(), echo
            )
            if learns:
                running.derived = None
            return out

        return apply

    def standardize_rewards(
        self,
        reward: Tensor,
        running: Running,
        learns: bool,
        valid: Any,
        returns: Any,
        first: Any,
        gamma: float,
    ) -> tuple[Tensor, Tensor]:
        out, table = np.empty(len(reward), FLOAT32), running.table
        table = table if type(table) is np.ndarray else running.to_host()
        returns = np.zeros(len(reward)) if returns is None else returns
        running.has_learned = kernels.standardize_rewards(
            reward, table, running.limit, learns, returns, first, gamma, out
        )
        running.derived = None
        return out, returns

    def range_clip(self, x: Tensor, low: float, high: float, ceiling: float, margin: float) -> Tensor:
        out, limits = (
            self._empty(x.shape, FLOAT32),
            np.array([low, high, ceiling, margin], working_dtype(x.dtype, FLOAT32)),
        )
        kernels.range_clip(x.ravel(), x.shape[-1], limits, out.ravel())
        return out

    def resample(self, x: Tensor, axis: int, taps: Taps) -> Tensor:
        weights = taps.weights[working_dtype(x.dtype, FLOAT32)].value
        before, length, after = x.shape[:axis], x.shape[axis], x.shape[x.ndim + axis + 1 :]
        out = self._empty((*before, weights.shape[1], *after), weights.dtype)
        source = x.ravel().reshape(math.prod(before), length, -1)
        kernels.resample(source, taps.sources.value, weights, out.reshape(len(source), weights.shape[1], -1))
        return out


def _plan(table: Any, shape: tuple[int, ...]) -> tuple[Any, int]:
    """The table as `[6, columns]`, and how many numbers in a row share a column."""
    sides = [axis for axis in range(-1, -table.ndim, -1) if table.shape[axis] > 1]
    if not sides or (table == table.reshape(6, -1)[:, :1].reshape(6, *[1] * (table.ndim - 1))).all():
        return table.reshape(6, -1)[:, :1].copy(), 1
    begin, end = len(shape) + sides[-1], len(shape) + sides[0] + 1
    core = table.reshape(6, *table.shape[sides[-1] :][: end - begin])
    return np.broadcast_to(core, (6, *shape[begin:end])).reshape(6, -1).copy(), math.prod(shape[end:])
