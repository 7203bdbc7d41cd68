"""The primitives in Numba, for NumPy batches. Importing this loads Numba."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from gymbal.arrays import kernels
from gymbal.arrays.backend import Array, Tensor, aligned_zeros
from gymbal.arrays.coefficients import FLOAT32, FLOAT64, Affine, Running, Taps, working_dtype
from gymbal.arrays.numba_cache import entry_point
from gymbal.arrays.portable import PORTABLE, ArrayFunction, Portable, Standardizer
from gymbal.core.errors import UsageError

_MOST_PLANS = 64
_SPAN = 256
"""So many numbers keep a loop of vector instructions busy."""


class Compiled(Portable):
    """The primitives for NumPy arrays that are not empty, and hold only valid rows.

    `empty` stands in for `np.empty`.
    """

    def __init__(self, empty: Callable[[tuple[int, ...], np.dtype[Any]], Any]) -> None:
        self._empty = empty

    def prepare_affine(self, like: Tensor, affine: Affine, dtype: np.dtype[Any]) -> ArrayFunction:
        if dtype.itemsize < 4:
            return PORTABLE.prepare_affine(like, affine, dtype)
        if (form := (like.shape, like.dtype, dtype)) not in affine.plans:
            if len(affine.plans) > _MOST_PLANS:
                affine.plans.clear()
            affine.plans[form] = _lay_out(affine.tables[working_dtype(like.dtype, dtype)], like.shape)
        (table, repeats), empty, kind = affine.plans[form], self._empty, like.dtype
        kernel = entry_point(kernels.affine, np.empty(0, kind), table, repeats, np.empty(0, dtype))

        def apply(x: Tensor) -> Tensor:
            out = empty(x.shape, dtype)
            (kernel if x.dtype is kind else kernels.affine)(x.ravel(), table, repeats, out.ravel())
            return out

        return apply

    def prepare_standardize(self, like: Tensor, running: Running, size: int) -> Standardizer:
        span = running.table.shape[1]
        while span < _SPAN and 8 * span < size:
            span *= 2
        if (form := (span, like.dtype)) not in running.plans:
            dtypes = FLOAT64, working_dtype(like.dtype, FLOAT32)
            running.plans[form] = [aligned_zeros((3, span), dtype) for dtype in dtypes]
        (sums, terms), empty, kind = running.plans[form], self._empty, like.dtype
        limit, is_centred = float(running.limit), running.is_centred
        examples = np.empty(0, kind), sums, limit, is_centred, True, sums, terms, np.empty(0, FLOAT32), None
        usual = entry_point(kernels.standardize, *examples)

        def apply(x: Tensor, learns: bool, valid: Tensor | None, echo: Tensor | None) -> Tensor:
            if running.derived or type(running.table) is not ndarray:
                _make_ready(running, learns)
            out, echo = empty(x.shape, FLOAT32), None if echo is None else echo.ravel()
            kernel = usual if echo is None and x.dtype is kind else kernels.standardize
            kernel(x.ravel(), running.table, limit, is_centred, learns, sums, terms, out.ravel(), echo)
            return out

        return apply

    def standardize_rewards(
        self,
        reward: Tensor,
        running: Running,
        learns: bool,
        valid: Tensor | None,
        returns: Tensor | None,
        first: Tensor | None,
        gamma: float,
    ) -> tuple[Tensor, Tensor]:
        if running.derived or type(running.table) is not ndarray:
            _make_ready(running, learns)
        out = np.empty(len(reward), FLOAT32)
        returns = np.zeros(len(reward)) if returns is None else returns
        if len(returns) != len(reward):  # they may come from a file, and Numba checks no index
            raise UsageError(f"there are discounted returns for {len(returns)} rows, not for {len(reward)}")
        kernels.standardize_rewards(reward, running.table, running.limit, learns, returns, first, gamma, out)
        return out, returns

    def range_clip(self, x: Tensor, low: float, high: float, ceiling: float, margin: float) -> Tensor:
        out = self._empty(x.shape, FLOAT32)
        limits = np.array([low, high, ceiling, margin], working_dtype(x.dtype, FLOAT32))
        kernels.range_clip(x.ravel(), x.shape[-1], limits, out.ravel())
        return out

    def resample(self, x: Tensor, axis: int, taps: Taps) -> Tensor:
        weights = taps.weights[working_dtype(x.dtype, FLOAT32)].value
        before, length, after = x.shape[:axis], x.shape[axis], x.shape[x.ndim + axis + 1 :]
        if taps.reach > length:
            raise UsageError(f"an array of shape {x.shape} is smaller than its space")
        out = self._empty((*before, weights.shape[1], *after), weights.dtype)
        source = x.ravel().reshape(math.prod(before), length, -1)
        kernels.resample(source, taps.sources.value, weights, out.reshape(len(source), weights.shape[1], -1))
        return out


def _make_ready(running: Running, learns: bool) -> None:
    """Bring the table to the host, and drop what a kernel that learns would outdate."""
    if type(running.table) is not ndarray:
        running.replace(running.host_table())
    elif learns:
        running.forget_derived()


def _lay_out(table: Array, shape: tuple[int, ...]) -> tuple[Array, int]:
    """The table as `[6, columns]`, and how many numbers in a row share a column."""
    sides = [axis for axis in range(-1, -table.ndim, -1) if table.shape[axis] > 1]
    if not sides or (table == table.reshape(6, -1)[:, :1].reshape(6, *[1] * (table.ndim - 1))).all():
        return table.reshape(6, -1)[:, :1].copy(), 1
    begin, end = len(shape) + sides[-1], len(shape) + sides[0] + 1
    core = table.reshape(6, *table.shape[sides[-1] :][: end - begin])
    return np.broadcast_to(core, (6, *shape[begin:end])).reshape(6, -1).copy(), math.prod(shape[end:])
