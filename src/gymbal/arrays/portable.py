"""The primitives over the array API. They never wait for a device, and they pass gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gymbal.arrays.backend import (
    Constant,
    Tensor,
    cast,
    detach,
    dtype_of,
    in_float64,
    namespace,
    to_device_of,
)
from gymbal.arrays.coefficients import (
    FLOAT32,
    FLOAT64,
    LARGEST_LEARNED,
    LEAST_COUNT,
    VARIANCE_FLOOR,
    Affine,
    Running,
    Taps,
    working_dtype,
)


def bound(x: Tensor, low: Any, high: Any) -> Tensor:
    """A clip that keeps NaN, and the whole gradient of a value on a bound. None is no bound."""
    xp = namespace(x)
    if low is not None:
        x = xp.where(x < low, low, x)
    return x if high is None else xp.where(x > high, high, x)


class Portable:
    def affine(self, x: Tensor, affine: Affine, dtype: np.dtype[Any]) -> Tensor:
        work = working_dtype(dtype_of(x), dtype)
        y = cast(x, work)
        centre, gain, divisor, offset, low, high = (
            term and term.to_device_of(y) for term in affine.terms[dtype_of(y)]
        )
        y = y if centre is None else y - centre
        y = y if gain is None else y * gain
        y = y if divisor is None else y / divisor
        y = y if offset is None else y + offset
        return cast(bound(y, low, high), dtype)

    def prepare_affine(
        self, like: Tensor, affine: Affine, dtype: np.dtype[Any]
    ) -> Callable[[Tensor], Tensor]:
        """`affine` for arrays of the shape and dtype of `like`."""
        return lambda x: self.affine(x, affine, dtype)

    def standardize(self, x: Tensor, running: Running, learns: bool, valid: Any) -> Tensor:
        """If it `learns`, it first does so from the rows that are valid and finite."""
        if learns:
            _accumulate(running, x, valid)
        y = cast(x, working_dtype(dtype_of(x), FLOAT32))
        mean, rest, deviation, limit = _derive(running, y)
        return cast(bound((y - mean - rest) / deviation, -limit, limit), FLOAT32)

    def prepare_standardize(self, like: Tensor, running: Running) -> Callable[[Tensor, bool, Any], Tensor]:
        """`(x, learns, echo) ->` the result, for NumPy arrays like this one whose rows are all valid.

        `echo` is None, or a contiguous float32 array that gets a copy of the result.
        """

        def apply(x: Tensor, learns: bool, echo: Any) -> Tensor:
            y = self.standardize(x, running, learns, None)
            if echo is not None:
                echo[...] = y
            return y

        return apply

    def unstandardize(self, y: Tensor, running: Running, dtype: np.dtype[Any]) -> Tensor:
        x = cast(y, working_dtype(dtype_of(y), dtype))
        mean, rest, deviation, _ = _derive(running, x)
        return x * deviation + rest + mean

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
        """Also gives the new discounted returns, from which it learns. The old ones may be overwritten."""
        xp = namespace(reward)
        with in_float64(reward):
            paid = cast(detach(reward), FLOAT64)
            kept = xp.zeros_like(paid) if returns is None else returns * gamma
            counts = xp.abs(paid) < LARGEST_LEARNED
            returns = (kept if first is None else xp.where(first, 0.0, kept)) + xp.where(counts, paid, 0.0)
            if first is not None:
                counts = counts & ~(first & (paid == 0))
            if learns:
                _accumulate(running, returns, counts if valid is None else counts & valid)
        return self.standardize(reward, running, False, None), returns

    def range_clip(self, x: Tensor, low: float, high: float, ceiling: float, margin: float) -> Tensor:
        xp, y = namespace(x), cast(x, working_dtype(dtype_of(x), FLOAT32))
        top = xp.max(xp.where((y > 1) & (y < ceiling), y, 1.0), axis=-1, keepdims=True) + margin
        bottom = xp.min(xp.where((y >= 0) & (y < top), y, top), axis=-1, keepdims=True)
        bottom = xp.where(bottom == top, 0.0, bottom)
        return cast(bound((y - bottom) / (top - bottom), low, high), FLOAT32)

    def resample(self, x: Tensor, axis: int, taps: Taps) -> Tensor:
        """`axis` counts from the end."""
        xp, y = namespace(x), cast(x, working_dtype(dtype_of(x), FLOAT32))
        sources, weights = taps.sources.to_device_of(y), taps.weights[dtype_of(y)].to_device_of(y)
        parts = (
            xp.take(y, source, axis=y.ndim + axis) * weight.reshape((-1, *[1] * (-axis - 1)))
            for source, weight in zip(sources, weights, strict=True)
        )
        return sum(parts, next(parts))


def _accumulate(running: Running, x: Tensor, valid: Tensor | None) -> None:
    xp, size = namespace(x), running.table.shape[1]
    if not math.prod(x.shape):
        return
    with in_float64(x):
        rows = cast(detach(x), FLOAT64).reshape((-1, size))
        counts = xp.all(xp.abs(rows) < LARGEST_LEARNED, axis=1)
        counts = (counts if valid is None else counts & valid.reshape((-1,)))[:, None]
        rows, ones = xp.where(counts, rows, 0.0), cast(counts, FLOAT64)
        count, mean, squares = to_device_of(running.table, rows)
        # Distances are taken from the mean, or at first from some row, so that nothing large cancels.
        mean = xp.where(count > 0, mean, xp.take(rows, xp.argmax(ones, axis=0), axis=0)[0])
        distances = (rows - mean) * ones
        count, total = count + xp.sum(ones), xp.sum(distances, axis=0)
        shift = total / bound(count, 1.0, None)
        squares = squares + bound(xp.sum(distances * distances, axis=0) - total * shift, 0.0, None)
        running.replace(xp.stack([count, mean + shift, squares]))


def _derive(running: Running, x: Tensor) -> Tensor:
    """In the dtype of `x`: the mean, what that dtype lost of it, the divisor and the limit."""
    dtype, table = dtype_of(x), running.table
    if running.derived is None:
        running.derived = {}
    if dtype not in running.derived:
        with in_float64(table):
            xp = namespace(table)
            count, mean, squares = table
            deviation = xp.sqrt(squares / bound(count, LEAST_COUNT, None) + VARIANCE_FLOOR)
            limit = xp.full_like(mean, running.limit)
            if not running.is_centred:
                mean = xp.zeros_like(mean)
                deviation, limit = (
                    xp.where(squares > 0, deviation, 1.0),
                    xp.where(squares > 0, limit, math.inf),
                )
            terms = xp.stack([mean, mean - cast(cast(mean, dtype), FLOAT64), deviation, limit])
            running.derived[dtype] = Constant(cast(terms, dtype).reshape((4, *running.shape)))
    return running.derived[dtype].to_device_of(x)


PORTABLE = Portable()
