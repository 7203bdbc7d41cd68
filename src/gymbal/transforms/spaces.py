"""Spaces by dotted key."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from numpy.typing import ArrayLike, DTypeLike

from gymbal.batch.actions import integer_bounds
from gymbal.batch.layout import Layout
from gymbal.core.errors import UsageError

Spaces: TypeAlias = dict[str, Any]
"""key -> the space of one array of one row"""

MOST_NUMBERS = 2**27
"""In one array of one row."""


def flatten_spaces(spaces: Any) -> Spaces:
    if not isinstance(spaces, Mapping):
        raise UsageError(f"spaces must be a dict of keys and Gymnasium spaces, not {type(spaces).__name__}")
    flat: Spaces = {}
    for root, space in spaces.items():
        if not isinstance(root, str) or not isinstance(space, gymnasium.Space):
            raise UsageError(f"spaces must map keys to Gymnasium spaces, not {root!r} to {space!r}")
        for leaf in Layout(root, space).leaves:
            if flat.setdefault(leaf.key, leaf.space) is not leaf.space:
                raise UsageError(f"two spaces have the key {leaf.key!r}")
    return flat


def under(key: str, names: Iterable[str]) -> list[str]:
    """The names that `key` stands for: itself, and all in the nest below it."""
    return [name for name in names if name == key or (isinstance(name, str) and name.startswith(key + "."))]


def are_same(one: Any, other: Any) -> bool:
    """Gymnasium takes Boxes with nearly equal bounds as equal."""
    return bool(one == other) and all(map(np.array_equal, bounds(one), bounds(other)))


def root_of(key: str) -> str:
    return key.partition(".")[0]


def bounds(space: Any) -> tuple[Any, Any]:
    """The least and greatest value of any space, as arrays of its shape and dtype."""
    low, high = integer_bounds(space) or (space.low, space.high)
    return np.full(space.shape, low, space.dtype), np.full(space.shape, high, space.dtype)


def nearest_zero(space: Any) -> Any:
    """One row's action, for a row that must have one although nothing reads it."""
    return np.asarray(np.clip(0, *bounds(space)), space.dtype)


def box(low: ArrayLike, high: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike) -> Box:
    require_small(shape)
    kind: Any = np.dtype(dtype).type
    return Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, kind)


def require_small(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_NUMBERS:
        raise UsageError(f"the shape {shape} is past the limit of {MOST_NUMBERS:,} numbers for one row")


def describe(space: Any) -> str:
    return f"{space.dtype}[{', '.join(map(str, space.shape))}]"
