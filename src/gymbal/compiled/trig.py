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
    """Within 3e-16 of `math.sin(x)` for `abs(x)` up to a million."""
    return _wave(x, 0.0)


def cos(x: float) -> float:
    """Within 3e-16 of `math.cos(x)` for `abs(x)` up to a million."""
    return _wave(x, 1.0)


def _wave(x: float, lead: float) -> float:
    quarters = np.rint(x * (2 / math.pi))
    rest = x - quarters * _QUARTER_TURN[0] - quarters * _QUARTER_TURN[1] - quarters * _QUARTER_TURN[2]
    square = rest * rest
    sine = rest + rest * square * _polynomial(_SINE, square)
    cosine = 1.0 + square * _polynomial(_COSINE, square)
    quadrant = quarters + lead - 4.0 * np.floor((quarters + lead) * 0.25)
    value = cosine if (quadrant == 1.0) | (quadrant == 3.0) else sine
    return float(-value if quadrant >= 2.0 else value)


def _polynomial(c: tuple[float, ...], x: float) -> float:
    return ((((((c[0] * x + c[1]) * x + c[2]) * x + c[3]) * x + c[4]) * x + c[5]) * x + c[6]) * x + c[7]
