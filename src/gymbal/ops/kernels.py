"""The loops of the compiled body. Arrays are flat, and they round exactly as the portable body does."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

from gymbal.ops.terms import LARGEST_LEARNED, LEAST_COUNT, VARIANCE_FLOOR

Function = TypeVar("Function", bound=Callable[..., Any])


def _compile(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, error_model="numpy")(function))


def _working_zero(x: Any) -> Any:
    """0, in the `working_dtype` for `x` and float32."""


@numba.extending.overload(_working_zero)
def _choose_zero(x):  # type: ignore[no-untyped-def]  # Numba wants the signature of what it returns
    return (lambda x: 0.0) if x.dtype == numba.float64 else lambda x: np.float32(0)


@_compile
def _bound(value: Any, low: Any, high: Any) -> Any:
    value = low if value < low else value
    return high if value > high else value


@_compile
def affine(x: Any, table: Any, repeats: int, out: Any) -> None:
    """Each column of `table` serves `repeats` numbers in a row, and the columns come round again."""
    centre, gain, divisor, offset, low, high = table[0], table[1], table[2], table[3], table[4], table[5]
    work, size = table.dtype.type, table.shape[1]
    if size == 1:
        repeats = len(x)
    for start in range(0, len(x), size * repeats):
        if repeats == 1:
            for j in range(size):
                y = (work(x[np.uintp(start + j)]) - centre[j]) * gain[j] / divisor[j] + offset[j]
                out[np.uintp(start + j)] = _bound(y, low[j], high[j])
        else:
            for j in range(size):
                a, m, d, b, least, most = centre[j], gain[j], divisor[j], offset[j], low[j], high[j]
                for i in range(start + j * repeats, start + (j + 1) * repeats):
                    out[np.uintp(i)] = _bound((work(x[np.uintp(i)]) - a) * m / d + b, least, most)


@_compile
def _is_finite(x: Any, start: int, size: int) -> bool:
    is_finite: Any = True
    for j in range(size):
        is_finite &= abs(np.float64(x[np.uintp(start + j)])) < LARGEST_LEARNED
    return bool(is_finite)


@_compile
def _span(x: Any, size: int) -> int:
    """How many numbers, of whole rows, to take at once. One narrow row cannot fill vector instructions."""
    rows = 16 * max(1, 8 // size)
    return size * rows if size < 128 and len(x) >= 2 * size * rows else size


@_compile
def _accumulate(table: Any, x: Any) -> None:
    count, mean, squares, size = table[0], table[1], table[2], table.shape[1]
    if count[0] == 0:
        for start in range(0, len(x), size):
            if _is_finite(x, start, size):
                for j in range(size):
                    mean[j] = x[start + j]
                break
    span, rows = _span(x, size), 0
    sums = np.empty((3, span))
    total, spread, centre = sums[0], sums[1], sums[2]
    for j in range(span):
        centre[j] = mean[j] if j < size else centre[j - size]
    for is_careful in (False, True):  # rows are looked at one by one only if the sums show a bad one
        total[:] = spread[:] = 0
        rows, step = len(x) // size, size if is_careful else span
        for start in range(0, len(x), step):
            if is_careful and not _is_finite(x, start, size):
                rows -= 1
                continue
            for j in range(min(step, len(x) - start)):
                distance = np.float64(x[np.uintp(start + j)]) - centre[j]
                total[j] += distance
                spread[j] += distance * distance
        if _is_finite(spread, 0, span):
            break
    for start in range(size, span, size):
        for j in range(size):
            total[j] += total[np.uintp(start + j)]
            spread[j] += spread[np.uintp(start + j)]
    for j in range(size if rows else 0):
        count[j] += rows
        shift = total[j] / count[j]
        mean[j] += shift
        squares[j] += max(spread[j] - total[j] * shift, 0.0)


@_compile
def standardize(x: Any, table: Any, limit: float, is_centred: bool, learns: bool, out: Any) -> bool:
    """Returns whether the table has learned anything yet."""
    if learns:
        _accumulate(table, x)
    work, size = type(_working_zero(x)), table.shape[1]
    span = _span(x, size)
    terms = np.empty((3, span), work)
    mean, rest, deviation = terms[0], terms[1], terms[2]
    for j in range(size):
        centre = table[1, j] if is_centred else 0.0
        mean[j] = centre
        rest[j] = centre - mean[j]
        deviation[j] = math.sqrt(table[2, j] / max(table[0, j], LEAST_COUNT) + VARIANCE_FLOOR)
    if not is_centred and table[2, 0] == 0:
        deviation[0], limit = 1.0, math.inf
    for j in range(size, span):
        mean[j], rest[j], deviation[j] = mean[j - size], rest[j - size], deviation[j - size]
    high = work(limit)
    for start in range(0, len(x), span):
        for j in range(min(span, len(x) - start)):
            y = (work(x[np.uintp(start + j)]) - mean[j] - rest[j]) / deviation[j]
            out[np.uintp(start + j)] = _bound(y, -high, high)
    return bool(table[0, 0] > 0)


@_compile
def standardize_rewards(
    reward: Any, table: Any, limit: float, learns: bool, returns: Any, first: Any, gamma: float, out: Any
) -> bool:
    """`first` may be None. Returns whether the table has learned anything yet."""
    rows, total, spread = 0, 0.0, 0.0
    count, mean = table[0, 0], table[1, 0]
    for row in range(len(reward)):
        paid, kept = np.float64(reward[row]), returns[row] * gamma
        is_finite = counts = abs(paid) < LARGEST_LEARNED
        if first is not None and first[row]:
            kept, counts = 0.0, counts and paid != 0
        returns[row] = value = kept + paid if is_finite else kept
        if counts:
            mean = value if count + rows == 0 else mean
            rows += 1
            total += value - mean
            spread += (value - mean) * (value - mean)
    if learns and rows:
        shift = total / (count + rows)
        table[0, 0], table[1, 0] = count + rows, mean + shift
        table[2, 0] += max(spread - total * shift, 0.0)
    return standardize(reward, table, limit, is_centred=False, learns=False, out=out)


@_compile
def range_clip(x: Any, size: int, limits: Any, out: Any) -> None:
    work, (low, high, ceiling, margin) = limits.dtype.type, limits
    for start in range(0, len(x), size):
        vector, top = x[start : start + size], work(1)
        for value in vector:
            top = work(value) if top < work(value) < ceiling else top
        bottom = top = top + margin
        for value in vector:
            bottom = work(value) if 0 <= work(value) < bottom else bottom
        bottom = work(0) if bottom == top else bottom
        for j in range(size):
            out[np.uintp(start + j)] = _bound((work(vector[j]) - bottom) / (top - bottom), low, high)


@_compile
def resample(x: Any, sources: Any, weights: Any, out: Any) -> None:
    """`x` and `out` are `[before, axis, after]`."""
    work = weights.dtype.type
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            if out.shape[2] < 8:  # too short for vector instructions
                for k in range(out.shape[2]):
                    total = work(0)
                    for tap in range(len(sources)):
                        total += work(x[i, np.uintp(sources[tap, j]), k]) * weights[tap, j]
                    out[i, j, k] = total
                continue
            target = out[i, j]
            target[:] = 0
            for tap in range(len(sources)):
                source, weight = x[i, sources[tap, j]], weights[tap, j]
                for k in range(len(target)):
                    target[k] += work(source[k]) * weight
