"""The primitives over the array API. They never wait for a device, and they pass gradients."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from array_api_compat import is_torch_array
from numpy import add, divide, multiply, subtract

from gymbal.arrays.backend import (
    Constant,
    Tensor,
    cast,
    detach,
    dtype_of,
    has_float64,
    in_float64,
    is_numpy,
    jit_on_jax,
    namespace,
    to_device_of,
)
from gymbal.arrays.coefficients import (
    FLOAT32,
    FLOAT64,
    LARGEST_LEARNED,
    LARGEST_LEARNED_IN_FLOAT32,
    LEAST_COUNT,
    VARIANCE_FLOOR,
    Affine,
    Running,
    Taps,
    working_dtype,
)
from gymbal.arrays.tracing import is_tracer, is_under_jit

ArrayFunction: TypeAlias = Callable[[Tensor], Tensor]
Standardizer: TypeAlias = Callable[[Tensor, bool, Tensor, Tensor], Tensor]
"""`(x, learns, valid, echo)` -> the result. `echo` is None, or a NumPy array that gets a copy of it."""


def bound(x: Tensor, low: Any, high: Any) -> Tensor:
    """A clip that keeps NaN, and the whole gradient of a value on a bound. None is no bound."""
    if type(x) is not np.ndarray and is_torch_array(x) and x.is_floating_point() and not x.requires_grad:
        return x if low is None and high is None else x.clamp(low, high)  # one kernel in place of up to six
    xp = namespace(x)
    if low is not None:
        x = xp.where(x < low, low, x)
    return x if high is None else xp.where(x > high, high, x)


_AFFINE_STEPS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    operator.sub,
    operator.mul,
    operator.truediv,
    operator.add,
    lambda x, low: bound(x, low, None),
    lambda x, high: bound(x, None, high),
)


class Portable:
    """The primitives for arrays of any library, on any device."""

    def affine(self, x: Tensor, affine: Affine, dtype: np.dtype[Any]) -> Tensor:
        """The map of `x`, as `dtype`."""
        return self.prepare_affine(x, affine, dtype)(x)

    def prepare_affine(self, like: Tensor, affine: Affine, dtype: np.dtype[Any]) -> ArrayFunction:
        """`affine` for arrays like this one, with any number of rows."""
        work = working_dtype(dtype_of(like), dtype)
        terms = affine.terms[work if is_numpy(like) else dtype_of(cast(like, work))]
        steps = [(step, term) for step, term in zip(_AFFINE_STEPS, terms, strict=True) if term]
        numbers = [(step, term.value) for step, term in steps]

        def apply(x: Tensor) -> Tensor:
            x = cast(x, work)
            for step, term in steps:
                x = step(x, term.to_device_of(x))
            return cast(x, dtype)

        def apply_to_numpy(x: Tensor) -> Tensor:
            for step, number in numbers:
                x = step(x, number)
            return x

        needs_no_cast = type(like) is np.ndarray and like.ndim and like.dtype == work == dtype
        if needs_no_cast and len(numbers) == 2:  # a robot's Normalize, where loops and operators would show
            (one, a), (other, b) = numbers
            if (one, other) == (operator.sub, operator.truediv):
                return lambda x: divide(subtract(x, a), b)
            if (one, other) == (operator.mul, operator.add):
                return lambda x: add(multiply(x, a), b)
        return apply_to_numpy if needs_no_cast else apply

    def standardize(self, x: Tensor, running: Running, learns: bool, valid: Tensor | None) -> Tensor:
        """`x` scaled by the moments. If it `learns`, they first take in the valid and finite rows."""
        return self.prepare_standardize(x, running, math.prod(x.shape))(x, learns, valid, None)

    def prepare_standardize(self, like: Tensor, running: Running, size: int) -> Standardizer:
        """`standardize` for arrays like this one, which mostly have `size` numbers."""

        def apply(x: Tensor, learns: bool, valid: Tensor | None, echo: Tensor | None) -> Tensor:
            if learns:
                self._accumulate(running, x, valid)
            y = cast(x, working_dtype(dtype_of(x), FLOAT32))
            mean, rest, deviation, limit = _derive(running, y)
            y = cast(bound((y - mean - rest) / deviation, -limit, limit), FLOAT32)
            if echo is not None:
                echo[...] = y
            return y

        return apply

    def unstandardize(self, y: Tensor, running: Running, dtype: np.dtype[Any]) -> Tensor:
        """The inverse of `standardize`, in the working dtype."""
        x = cast(y, working_dtype(dtype_of(y), dtype))
        mean, rest, deviation, _ = _derive(running, x)
        return x * deviation + rest + mean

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
        """The scaled reward and the new returns, from which it learns. The old ones may be overwritten."""
        xp = namespace(reward)
        with in_float64(reward, dtype := self._widest_float(reward)):
            wide = cast(detach(reward), dtype)
            kept = xp.zeros_like(wide) if returns is None else returns * gamma
            counts = _is_learnable(wide)
            returns = (kept if first is None else xp.where(first, 0.0, kept)) + xp.where(counts, wide, 0.0)
            if first is not None:
                counts = counts & ~(first & (wide == 0))
            if learns:
                self._accumulate(running, returns, counts if valid is None else counts & valid)
        return self.standardize(reward, running, False, None), returns

    def range_clip(self, x: Tensor, low: float, high: float, ceiling: float, margin: float) -> Tensor:
        """Each vector scaled by its own range, and clipped."""
        xp, y = namespace(x), cast(x, working_dtype(dtype_of(x), FLOAT32))
        top = xp.max(xp.where((y > 1) & (y < ceiling), y, 1.0), axis=-1, keepdims=True) + margin
        bottom = xp.min(xp.where((y >= 0) & (y < top), y, top), axis=-1, keepdims=True)
        bottom = xp.where(bottom == top, 0.0, bottom)
        return cast(bound((y - bottom) / (top - bottom), low, high), FLOAT32)

    def resample(self, x: Tensor, axis: int, taps: Taps) -> Tensor:
        """The linear map of `x` along `axis`, which counts from the end."""
        xp, y = namespace(x), cast(x, working_dtype(dtype_of(x), FLOAT32))
        sources, weights = taps.sources.to_device_of(y), taps.weights[dtype_of(y)].to_device_of(y)
        parts = (
            xp.take(y, source, axis=y.ndim + axis) * weight.reshape((-1, *[1] * (-axis - 1)))
            for source, weight in zip(sources, weights, strict=True)
        )
        return sum(parts, next(parts))

    def _widest_float(self, x: Tensor) -> np.dtype[Any]:
        return FLOAT32 if is_torch_array(x) and not has_float64(x.device) else FLOAT64

    def _accumulate(self, running: Running, x: Tensor, valid: Tensor | None) -> None:
        """Replace the table by one that has also seen the valid and finite rows of `x`."""
        if math.prod(x.shape):
            with in_float64(x, dtype := self._widest_float(x)):
                table = to_device_of(running.table_in(dtype), x)
                running.replace(_accumulated(cast(detach(x), dtype), valid, table))


def _is_learnable(x: Tensor) -> Tensor:
    return namespace(x).abs(x) < (LARGEST_LEARNED if dtype_of(x) == FLOAT64 else LARGEST_LEARNED_IN_FLOAT32)


@jit_on_jax
def _accumulated(x: Tensor, valid: Tensor | None, table: Tensor) -> Tensor:
    """The table that has also seen `x`, which is of its dtype."""
    xp, dtype, rows = namespace(x), dtype_of(x), x.reshape((-1, table.shape[1]))
    counts = xp.all(_is_learnable(rows), axis=1)
    counts = (counts if valid is None else counts & valid.reshape((-1,)))[:, None]
    rows, ones = xp.where(counts, rows, 0.0), cast(counts, dtype)
    count, added = table[0], xp.sum(ones)
    # Distances are taken from the mean, or at first from some row, so that nothing large cancels.
    mean = xp.where(count > 0, table[1], rows[xp.argmax(ones, axis=0)][0])
    distances = (rows - mean if dtype == FLOAT64 else rows - mean - table[4]) * ones
    offset = xp.sum(distances, axis=0) / bound(added, 1.0, None)
    shift = offset * (added / bound(count + added, 1.0, None))
    squares = xp.sum(((distances - offset) * ones) ** 2, axis=0) + offset * shift * count
    old = xp.stack([count, mean, table[2]])
    change = xp.stack([xp.broadcast_to(added, count.shape), shift, squares])
    return old + change if dtype == FLOAT64 else xp.concat(two_sum(old, change + table[3:]))


def two_sum(old: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of two floats, and what it has lost by rounding, after Knuth."""
    new = old + change
    kept = new - old
    return new, (old - (new - kept)) + (change - kept)


def _derive(running: Running, x: Tensor) -> Tensor:
    """The mean, its rounding error, the divisor and the limit, all in the dtype of `x`."""
    dtype, table = dtype_of(x), running.table
    if not is_tracer(table) and is_under_jit(x):
        running.is_compiled_in = True
        table = running.host_table()  # or the terms would be tracers, which must not be kept
    if dtype not in running.derived:
        with in_float64(table):
            xp = namespace(table)
            count, mean, squares = table[:3]
            deviation = xp.sqrt(squares / bound(count, LEAST_COUNT, None) + VARIANCE_FLOOR)
            limit = xp.full_like(mean, running.limit)
            if running.is_centred:
                rest = mean - cast(cast(mean, dtype), FLOAT64) if len(table) == 3 else table[4]
            else:
                mean = rest = xp.zeros_like(mean)
                varies = squares > 0
                deviation, limit = xp.where(varies, deviation, 1.0), xp.where(varies, limit, math.inf)
            terms = xp.stack([mean, rest, deviation, limit])
            running.derived[dtype] = Constant(cast(terms, dtype).reshape((4, *running.shape)))
    return running.derived[dtype].to_device_of(x)


PORTABLE = Portable()
