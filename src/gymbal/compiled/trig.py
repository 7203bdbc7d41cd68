"""Sine and cosine as polynomials. A call to `math.sin` would keep a loop from using vector instructions."""

from __future__ import annotations

import math

import numpy as np

# pi / 2 as a sum. The first two terms have 33 bits, so their products with a count below 2**20 are exact.
_QUARTER_TURN = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
# Taylor's coefficients, from the highest power down. They leave under 1e-17 within an eighth of a turn.
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(8, 0, -1))
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in range(8, 0, -1))


def sin(x: float) -> float:
    """The sine, within 3e-16 of `math.sin(x)` for `abs(x)` up to a million."""
    return _shifted_sine(x, 0.0)


def cos(x: float) -> float:
    """The cosine, within 3e-16 of `math.cos(x)` for `abs(x)` up to a million."""
    return _shifted_sine(x, 1.0)


def _shifted_sine(x: float, lead: float) -> float:
    """The sine of `x` plus `lead` quarter turns."""
    quarters = np.rint(x * (2 / math.pi))
    rest = multiply_add(-quarters, _QUARTER_TURN[0], x)
    rest = multiply_add(-quarters, _QUARTER_TURN[2], multiply_add(-quarters, _QUARTER_TURN[1], rest))
    square = rest * rest
    sine = multiply_add(rest * square, _polynomial(_SINE, square), rest)
    cosine = multiply_add(square, _polynomial(_COSINE, square), 1.0)
    quadrant = quarters + lead - 4.0 * np.floor((quarters + lead) * 0.25)
    value = cosine if (quadrant == 1.0) | (quadrant == 3.0) else sine
    return float(-value if quadrant >= 2.0 else value)


def _polynomial(c: tuple[float, ...], x: float) -> float:
    """The polynomial with coefficients `c`, by Estrin's scheme: few of its operations wait for each other."""
    square = x * x
    high = multiply_add(multiply_add(c[0], x, c[1]), square, multiply_add(c[2], x, c[3]))
    low = multiply_add(multiply_add(c[4], x, c[5]), square, multiply_add(c[6], x, c[7]))
    return multiply_add(high, square * square, low)


def multiply_add(a: float, b: float, c: float) -> float:
    """`a * b + c`, rounded once. Compiled code has one instruction in its place."""
    if not math.isfinite(a * b + c):
        return a * b + c
    (a_top, a_bottom), (b_top, b_bottom), (c_top, c_bottom) = (float(x).as_integer_ratio() for x in (a, b, c))
    return (a_top * b_top * c_bottom + c_top * a_bottom * b_bottom) / (a_bottom * b_bottom * c_bottom)
