"""The primitives in Numba, for NumPy batches. Importing this loads Numba."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gymbal.ops import kernels
from gymbal.ops.arrays import Tensor, to_host
from gymbal.ops.portable import Portable
from gymbal.ops.terms import FLOAT32, FLOAT64, Affine, Running, Taps, working_dtype

_SINGLE = np.float32(0)
_MOST_PLANS = 64


class Compiled(Portable):
    """Its arrays are not empty, and hold only rows that are valid. `empty` stands in for `np.empty`."""

    def __init__(self, empty: Callable[[tuple[int, ...], np.dtype[Any]], Any]) -> None:
        self._empty = empty

    def affine(self, x: Tensor, affine: Affine, dtype: np.dtype[Any]) -> Tensor:
        if dtype.itemsize < 4:
            return super().affine(x, affine, dtype)
        form = x.shape, x.dtype, dtype
        plan = affine.plans.get(form)
        if plan is None:
            if len(affine.plans) > _MOST_PLANS:
                affine.plans.clear()
            plan = affine.plans[form] = _plan(affine.tables[working_dtype(x.dtype, dtype)], x.shape)
        out = self._empty(x.shape, dtype)
        kernels.affine(x.ravel(), plan[0], plan[1], out.ravel())
        return out

    def accumulate(self, running: Running, x: Tensor, valid: Tensor | None) -> None:
        running.has_learned = kernels.accumulate(_on_host(running), x.ravel())
        running.derived = None

    def standardize(self, x: Tensor, running: Running) -> Tensor:
        out, like = self._empty(x.shape, FLOAT32), 0.0 if x.dtype == FLOAT64 else _SINGLE
        kernels.standardize(
            x.ravel(), _on_host(running), running.limit, running.is_centred, like, out.ravel()
        )
        return out

    def discount(
        self, running: Running | None, returns: Tensor, reward: Tensor, first: Any, valid: Any, gamma: float
    ) -> Tensor:
        returns = np.zeros(len(reward)) if returns is None else returns
        has_learned = kernels.discount(running and _on_host(running), returns, reward, first, gamma)
        if running is not None:
            running.has_learned, running.derived = has_learned, None
        return returns

    def range_clip(self, x: Tensor, low: float, high: float, ceiling: float) -> Tensor:
        out, limits = (
            self._empty(x.shape, FLOAT32),
            np.array([low, high, ceiling], working_dtype(x.dtype, FLOAT32)),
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


def _on_host(running: Running) -> Any:
    if type(running.table) is not np.ndarray:
        running.replace(to_host(running.table))
    return running.table
