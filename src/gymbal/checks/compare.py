"""The comparison of Steps and Transitions, array by array."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from gymbal.arrays.convert import to_numpy
from gymbal.core.step import Step, Transition


def arrays(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every array in a Step, a Transition or a tree, by dotted name."""
    if isinstance(value, Step | Transition):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping | tuple):
        for name, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            path = f"{key}.{name}" if key else str(name)
            yield from [(path, part)] if isinstance(part, np.ndarray) else arrays(part, path)
    elif value is not None:
        yield key, value


def fingerprint(value: Any) -> bytes:
    """Bytes that are equal for equal arrays, numbers or strings."""
    array = np.asarray(to_numpy(value), object if isinstance(value, str) else None)
    return ascii(array.tolist()).encode() if array.dtype == object else array.tobytes()


def first_difference(one: Any, other: Any) -> str | None:
    """The first difference between two Steps, Transitions or trees, in words. Returns None if they agree."""
    ours, theirs = dict(arrays(one)), dict(arrays(other))
    if ours.keys() != theirs.keys():
        return f"only one has {sorted(ours.keys() ^ theirs.keys())}"
    for key in ours:
        a, b = to_numpy(ours[key]), to_numpy(theirs[key])
        if a.dtype != b.dtype:
            return f"{key} is {a.dtype} and {b.dtype}"
        is_info = key.partition(".")[0].endswith("info")
        if a.dtype == object and not is_info and _words(a) != _words(b):
            return f"{key} differs"
        # Any other object need not equal its own copy.
        if a.dtype == object or (a.shape == b.shape and a.tobytes() == b.tobytes()):
            continue
        if not np.array_equal(a, b, equal_nan=a.dtype.kind in "fcmM"):
            return f"{key} differs"
    return None


def _words(objects: Any) -> list[str | None]:
    return [x if isinstance(x, str) else None for x in objects.flat]
