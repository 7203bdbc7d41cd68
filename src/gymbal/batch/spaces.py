"""One space that holds the values of several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.core.text import is_text, with_plain_text


def cover(parts: Sequence[Any]) -> Any:
    """The narrowest space that holds all `parts`, which must be of one kind and nest alike.

    A smaller array is taken to be padded with zeros at the end of each axis.
    """
    first = parts[0]
    if isinstance(first, spaces.Dict | spaces.Tuple):
        keys: Sequence[Any] = list(first.spaces) if isinstance(first, spaces.Dict) else range(len(first))
        inner = {key: cover([part[key] for part in parts]) for key in keys}
        if all(space is first[key] for key, space in inner.items()):
            return first
        is_dict = isinstance(first, spaces.Dict)
        return spaces.Dict(list(inner.items())) if is_dict else spaces.Tuple(inner.values())
    if all(_is_same(part, first) for part in parts):
        return first
    if is_text(first):
        texts = list(map(with_plain_text, parts))
        return spaces.Text(
            max(text.max_length for text in texts),
            min_length=min(text.min_length for text in texts),
            charset=frozenset().union(*(text.character_set for text in texts)),
        )
    if isinstance(first, spaces.Discrete):
        start = min(int(part.start) for part in parts)
        return spaces.Discrete(max(int(part.start + part.n) for part in parts) - start, start=start)
    shape = tuple(np.max([part.shape for part in parts], axis=0).astype(int).tolist())
    if isinstance(first, spaces.MultiBinary):
        return spaces.MultiBinary(shape if len(shape) > 1 else shape[0])
    is_box, dtype = isinstance(first, spaces.Box), np.result_type(*{part.dtype for part in parts})
    lows, highs = np.zeros((2, len(parts), *shape), dtype)
    for index, part in enumerate(parts):
        place = index, *corner(part.shape)
        lows[place] = part.low if is_box else part.start
        highs[place] = part.high if is_box else part.start + part.nvec - 1
    low, high = np.asarray(lows.min(axis=0)), np.asarray(highs.max(axis=0))
    if is_box:
        return spaces.Box(low, high, shape, dtype.type)
    return spaces.MultiDiscrete(high - low + 1, dtype, start=low)


def differ_only_in_bounds(one: Any, other: Any) -> bool:
    """Whether the values of two spaces have the same nesting, shapes and dtypes."""
    if one is other:
        return True
    if type(one) is not type(other):
        return bool(one == other)
    if isinstance(one, spaces.Dict):
        return one.keys() == other.keys() and all(differ_only_in_bounds(one[k], other[k]) for k in one)
    if isinstance(one, spaces.Tuple):
        return len(one) == len(other) and all(map(differ_only_in_bounds, one, other))
    return (one.shape, one.dtype) == (other.shape, other.dtype)


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    """The index of an array of this shape within a padded one."""
    return tuple(map(slice, shape))


def _is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if not (isinstance(one, spaces.Box) and isinstance(other, spaces.Box)):
        return bool(one == other)
    # A Box's own comparison has a tolerance.
    has_same_bounds = np.array_equal(one.low, other.low) and np.array_equal(one.high, other.high)
    return one.dtype == other.dtype and has_same_bounds
