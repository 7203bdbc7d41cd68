"""The arithmetic that the simulators share."""

from __future__ import annotations

import numpy as np

FLOAT32_WINS = bool((np.float32(1) * 1.0).dtype == np.float32)
"""NumPy 2 multiplies a float32 by a Python float in float32, and NumPy 1 in float64. Gymnasium's envs do
that with their actions, so the same episodes need the same rounding."""


def clip(x: float, low: float, high: float) -> float:
    return low if x < low else high if x > high else x


def single(x: float, is_single: bool) -> float:
    """`x`, rounded to float32 if `is_single`."""
    return np.float64(np.float32(x)) if is_single else x
