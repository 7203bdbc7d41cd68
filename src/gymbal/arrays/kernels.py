"""The loops of the compiled body. Arrays are flat, and they round exactly as the portable body does."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numba
import numpy as np

from gymbal.arrays.coefficients import LARGEST_LEARNED, LEAST_COUNT, VARIANCE_FLOOR
from gymbal.arrays.numba_cache import Function, cached_njit


def _compile(function: Function, fastmath: Any = False) -> Function:
    """No loop allocates, so Numba need not count references, which would double the cost of a small call."""
    return cached_njit(function, error_model="numpy", fastmath=fastmath, _nrt=False)


def _working_zero(x: Any) -> Any:
    """0, in the `working_dtype` for `x` and float32."""
    return 0.0 if x.dtype == np.float64 else np.float32(0)  # for NUMBA_DISABLE_JIT=1


@numba.extending.overload(_working_zero, jit_options={"_nrt": False})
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
        repeats = max(len(x), 1)
    for start in range(0, len(x) - size * repeats + 1, size * repeats):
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
def _tile(row: Any, size: int) -> None:
    """Repeat the first `size` numbers along the row, by doubling."""
    while size < len(row):
        for j in range(min(size, len(row) - size)):
            row[np.uintp(size + j)] = row[j]
        size *= 2


@_compile
def _add_span(x: Any, start: int, length: int, sums: Any) -> None:
    total, spread, centre = sums[0], sums[1], sums[2]
    for j in range(length):
        distance = np.float64(x[np.uintp(start + j)]) - centre[j]
        total[j] += distance
        spread[j] += distance * distance


@_compile
def _add_four_spans(x: Any, start: int, sums: Any) -> None:
    """Loading and storing the sums costs more than the arithmetic, so this does it a quarter as often."""
    total, spread, centre, span = sums[0], sums[1], sums[2], sums.shape[1]
    for j in range(span):
        a = np.float64(x[np.uintp(start + j)]) - centre[j]
        b = np.float64(x[np.uintp(start + span + j)]) - centre[j]
        c = np.float64(x[np.uintp(start + 2 * span + j)]) - centre[j]
        d = np.float64(x[np.uintp(start + 3 * span + j)]) - centre[j]
        total[j] += (a + b) + (c + d)
        spread[j] += (a * a + b * b) + (c * c + d * d)


@_compile
def _accumulate(table: Any, x: Any, sums: Any) -> None:
    x = x[: len(x) - len(x) % table.shape[1]]  # a stage that breaks its space must not end the interpreter
    count, mean, squares, size = table[0], table[1], table[2], table.shape[1]
    if count[0] == 0:
        for start in range(0, len(x), size):
            if _is_finite(x, start, size):
                for j in range(size):
                    mean[j] = x[start + j]
                break
    total, spread, centre, span = sums[0], sums[1], sums[2], sums.shape[1]
    for j in range(size):
        centre[j] = mean[j]
    _tile(centre, size)
    total[:] = spread[:] = 0
    rows, most = len(x) // size, len(x) - len(x) % (4 * span)
    for start in range(0, most, 4 * span):
        _add_four_spans(x, start, sums)
    for start in range(most, len(x), span):
        _add_span(x, start, min(span, len(x) - start), sums)
    if not _is_finite(spread, 0, span):  # only then are the rows looked at one by one
        total[:] = spread[:] = 0
        for start in range(0, len(x), size):
            if _is_finite(x, start, size):
                _add_span(x, start, size, sums)
            else:
                rows -= 1
    while span > size:
        span //= 2
        for j in range(span):
            total[j] += total[np.uintp(span + j)]
            spread[j] += spread[np.uintp(span + j)]
    for j in range(size if rows else 0):
        count[j] += rows
        shift = total[j] / count[j]
        mean[j] += shift
        squares[j] += max(spread[j] - total[j] * shift, 0.0)


@_compile
def _deviation(table: Any, j: int) -> float:
    return math.sqrt(table[2, j] / max(table[0, j], LEAST_COUNT) + VARIANCE_FLOOR)


@_compile
def standardize(
    x: Any,
    table: Any,
    limit: float,
    is_centred: bool,
    learns: bool,
    sums: Any,
    terms: Any,
    out: Any,
    echo: Any,
) -> None:
    """Scale `x` by the moments in `table`, after they have learned from it if `learns`.

    `echo` is None, or gets a copy of `out`. `sums` (float64) and `terms` (the working dtype) are room of
    `[3, span]`. A span is a power of two of rows, since one narrow row cannot fill vector instructions.
    """
    if learns:
        _accumulate(table, x, sums)
    work, size, span = terms.dtype.type, table.shape[1], terms.shape[1]
    mean, rest, deviation = terms[0], terms[1], terms[2]
    for j in range(size):
        centre = table[1, j] if is_centred else 0.0
        mean[j] = centre
        rest[j] = centre - mean[j]
        deviation[j] = _deviation(table, j)
    if not is_centred and table[2, 0] == 0:
        deviation[0], limit = 1.0, math.inf
    for row in (mean, rest, deviation):
        _tile(row, size)
    high = work(limit)
    for start in range(0, len(x), span):
        for j in range(min(span, len(x) - start)):
            y = (work(x[np.uintp(start + j)]) - mean[j] - rest[j]) / deviation[j]
            out[np.uintp(start + j)] = y = _bound(y, -high, high)
            if echo is not None:
                echo[np.uintp(start + j)] = y


@_compile
def _counts(reward: Any, first: Any, row: int) -> Any:
    """A first step without reward says nothing of the returns."""
    is_finite = abs(np.float64(reward[row])) < LARGEST_LEARNED
    return is_finite if first is None else is_finite & ~(first[row] & (reward[row] == 0))


@_compile
def _distance(value: float, mean: float) -> float:
    """Apart from the sums, so that it is not reordered with them, and equal values give exactly 0."""
    return value - mean


@partial(_compile, fastmath={"reassoc"})  # or the sums could not use vector instructions
def _sum_counted(returns: Any, reward: Any, first: Any, mean: float) -> tuple[int, float, float]:
    rows, total, spread = 0, 0.0, 0.0
    for row in range(len(reward)):
        counts = _counts(reward, first, row)
        distance = _distance(returns[row], mean) if counts else 0.0
        rows, total, spread = rows + counts, total + distance, spread + distance * distance
    return rows, total, spread


@_compile
def standardize_rewards(
    reward: Any, table: Any, limit: float, learns: bool, returns: Any, first: Any, gamma: float, out: Any
) -> None:
    """Update the discounted `returns`, and scale `reward` by their deviation. `first` may be None."""
    for row in range(len(reward)):
        value, kept = np.float64(reward[row]), returns[row] * gamma
        kept = 0.0 if first is not None and first[row] else kept
        returns[row] = kept + value if abs(value) < LARGEST_LEARNED else kept
    count, mean = table[0, 0], table[1, 0]
    for row in range(len(reward) if count == 0 else 0):
        if _counts(reward, first, row):
            mean = returns[row]
            break
    rows, total, spread = _sum_counted(returns, reward, first, mean)
    if learns and rows:
        shift = total / (count + rows)
        table[0, 0], table[1, 0] = count + rows, mean + shift
        table[2, 0] += max(spread - total * shift, 0.0)
    work, varies = type(_working_zero(reward)), table[2, 0] != 0
    deviation, high = work(_deviation(table, 0) if varies else 1.0), work(limit if varies else math.inf)
    for row in range(len(reward)):
        out[row] = _bound(work(reward[row]) / deviation, -high, high)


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
