"""An entry: the statistics of one key."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import Array, as_numbers
from gymbal.core.errors import UsageError

Entry: TypeAlias = dict[str, Array]
Stats: TypeAlias = dict[str, Entry]


def check_entry(given: Mapping[str, Any], key: str) -> Entry:
    """Finite float64 arrays of one shape. `mask` is bool, and `count` has a shape of its own."""
    entry = {
        name: _check(value, f"the {name} of {key}") for name, value in given.items() if value is not None
    }
    shapes = {name: array.shape for name, array in entry.items() if name != "count"}
    widest = max(shapes.values(), key=len, default=())
    for name, shape in shapes.items():
        # One number may stand for all, and one mask for every step of a chunk.
        if shape not in (widest, (), widest[-1:] if name == "mask" else ()):
            raise UsageError(f"the statistics of {key} differ in width: {shapes}")
        entry[name] = np.broadcast_to(entry[name], widest).copy()
    if "mask" in entry:
        entry["mask"] = entry["mask"] != 0
    return entry


def _check(value: Any, what: str) -> Array:
    array = as_numbers(value)
    if array is None:
        raise UsageError(f"{what} is not an array of numbers: {reprlib.repr(value)}")
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        place = f" at {index}" if index else ""
        raise UsageError(f"{what} is not finite: it is {array[tuple(index)]}{place}")
    checked: Array = array.astype(np.float64)
    return checked
