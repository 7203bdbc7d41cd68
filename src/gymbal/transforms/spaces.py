"""Spaces by dotted key."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Text
from numpy.typing import ArrayLike, DTypeLike

from gymbal.arrays.backend import Array
from gymbal.batch.actions import integer_bounds
from gymbal.batch.layout import Layout
from gymbal.core.errors import UsageError
from gymbal.core.text import TEXT, with_plain_text

Space: TypeAlias = Any
"""A Box, Discrete, MultiDiscrete, MultiBinary or ShapedText. Gymnasium leaves shape and dtype optional."""
Spaces: TypeAlias = dict[str, Space]
"""key -> the space of one array of one row"""

MOST_NUMBERS = 2**27
"""The limit for one array of one row."""
NO_BOUND = 1e6
"""Bounds past this count as none: many spaces write "no bound" as their dtype's largest number."""
ROOTS = ("observation", "action", "reward")
ANY_REWARD = Box(-np.inf, np.inf, ())


class ShapedText(Text):
    """A Text with the shape and the dtype of its entry in an array, as every other space has them."""

    def __init__(self, text: Text) -> None:
        super().__init__(text.max_length, min_length=text.min_length, charset="".join(text.character_list))
        self._shape, self.dtype = (), TEXT

    def plain(self) -> Text:
        return Text(self.max_length, min_length=self.min_length, charset="".join(self.character_list))


def flatten_spaces(spaces: object) -> Spaces:
    """The space of each array in `{root: space}`, by dotted key."""
    if not isinstance(spaces, Mapping):
        raise UsageError(f"spaces must be a dict of keys and Gymnasium spaces, not {type(spaces).__name__}")
    flat: Spaces = {}
    for root, space in spaces.items():
        if not isinstance(root, str) or not isinstance(space, gymnasium.Space):
            raise UsageError(f"spaces must map keys to Gymnasium spaces, not {root!r} to {space!r}")
        for leaf in Layout(root, space).leaves:
            if leaf.key in flat:
                raise UsageError(f"two spaces have the key {leaf.key!r}: rename one of them")
            flat[leaf.key] = ShapedText(with_plain_text(leaf.space)) if leaf.is_text else leaf.space
    return flat


def under(key: str, names: Iterable[str]) -> list[str]:
    """The names that `key` stands for: itself, and all in the nest below it."""
    return [name for name in names if name == key or (isinstance(name, str) and name.startswith(key + "."))]


def all_under(keys: Iterable[str], names: Collection[str]) -> list[str]:
    """The names that any of `keys` stands for, each once."""
    return list(dict.fromkeys(name for key in keys for name in under(key, names)))


def require_same(bound: Spaces, given: Spaces) -> None:
    """Raise unless the two share a root, and agree in every root that they share."""
    ours, theirs = set(map(root_of, bound)), set(map(root_of, given))
    shared = ours & theirs
    if ours and theirs and not shared:
        shared = ours | theirs
    for key in bound | given:
        old, new = bound.get(key, "nothing"), given.get(key, "missing")
        if isinstance(old, Text) and isinstance(new, Text):  # their limits bind nothing
            continue
        if root_of(key) in shared and not _is_same(old, new):
            raise UsageError(
                f"spaces are bound once: {key} was bound to {old}, and is now {new}. "
                "Give the simulator the first space, or build another pipeline for this one"
            )


def _is_same(old: Space, new: Space) -> bool:
    """Whether two spaces are equal. A Box may write "no bound" as infinity or as its largest number."""
    if not (isinstance(old, Box) and isinstance(new, Box)):
        return bool(old == new)
    # Gymnasium's `==` takes nearly equal bounds as equal.
    pairs = zip(map(np.nan_to_num, bounds(old)), map(np.nan_to_num, bounds(new)), strict=True)
    return old.dtype == new.dtype and all(np.array_equal(*pair) for pair in pairs)


def root_of(key: str) -> str:
    return key.partition(".")[0]


def bounds(space: Space) -> tuple[Array, Array]:
    """The least and greatest value of any space, as arrays of its shape and dtype."""
    low, high = integer_bounds(space) or (space.low, space.high)
    return np.full(space.shape, low, space.dtype), np.full(space.shape, high, space.dtype)


def finite_bounds(space: Space) -> tuple[Array, Array]:
    """Bounds in float64 for trial values. Where the space has none, they are near 0."""
    low, high = (side.astype(float) for side in bounds(space))
    middle, is_open = np.clip(0, low, high), (low < -NO_BOUND) | (high > NO_BOUND)
    low, high = np.where(is_open, np.clip([middle - 2, middle + 2], low, high), [low, high])
    return low, high


def nearest_zero(space: Space) -> Array:
    """One row's action, for a row that must have one although nothing reads it."""
    return np.asarray(np.clip(0, *bounds(space)), space.dtype)


def box(low: ArrayLike, high: ArrayLike, shape: tuple[int, ...], dtype: DTypeLike) -> Box:
    require_small(shape)
    kind: Any = np.dtype(dtype).type
    return Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, kind)


def require_small(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_NUMBERS:
        raise UsageError(f"the shape {shape} is past the limit of {MOST_NUMBERS:,} numbers for one row")


def describe(space: Space) -> str:
    if isinstance(space, Text):
        return "text"
    return f"{space.dtype}[{', '.join(map(str, space.shape))}]"
