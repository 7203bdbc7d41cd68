"""The assertions of the conformance suite."""

from __future__ import annotations

from typing import Any

import numpy as np

from gymbal.checks.compare import arrays, first_difference


def require(holds: Any, rule: str) -> None:
    """Raise AssertionError unless a bool, or all of an array, is true. `python -O` would drop an `assert`."""
    if holds is not True and not np.asarray(holds).all():
        at = f" (at index {np.argwhere(~holds)[0].tolist()})" if np.ndim(holds) else ""
        raise AssertionError(f"{rule}{at}")


def require_equal(one: Any, other: Any, rule: str) -> None:
    if difference := first_difference(one, other):
        raise AssertionError(f"{rule}: {difference}")


def overwrite(value: Any) -> None:
    """Overwrite every array, as its owner may."""
    for key, array in arrays(value):
        require(array.flags.writeable, f"returned arrays are the caller's, but {key} is read-only")
        array[...] = ~array if array.dtype == bool else 77
