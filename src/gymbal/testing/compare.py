"""Looking into Steps and Transitions, array by array."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from gymbal.core.step import Step, Transition


def require(holds: Any, rule: str) -> None:
    """`holds` is a bool, or an array of them. It is no `assert`, which `python -O` would drop."""
    if not np.all(holds):
        at = f" (at index {np.argwhere(~holds)[0].tolist()})" if np.ndim(holds) else ""
        raise AssertionError(f"{rule}{at}")


def arrays(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every array in a Step, a Transition or a tree, by dotted name."""
    if isinstance(value, Step | Transition):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping | tuple):
        for name, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from arrays(part, f"{key}.{name}" if key else str(name))
    elif value is not None:
        yield key, value


def require_equal(one: Any, other: Any, rule: str) -> None:
    ours, theirs = dict(arrays(one)), dict(arrays(other))
    require(ours.keys() == theirs.keys(), f"{rule}: only one has {sorted(ours.keys() ^ theirs.keys())}")
    for key, array in ours.items():
        require(array.dtype == theirs[key].dtype, f"{rule}: {key} is {array.dtype} and {theirs[key].dtype}")
        if array.dtype != object:  # an object need not equal its own copy
            is_equal = np.array_equal(array, theirs[key], equal_nan=array.dtype.kind in "fcmM")
            require(is_equal, f"{rule}: {key} differs")


def spoil(value: Any) -> None:
    """Overwrite every array, as its owner may."""
    for key, array in arrays(value):
        require(array.flags.writeable, f"returned arrays are the caller's, but {key} is read-only")
        array[...] = ~array if array.dtype == bool else 77
