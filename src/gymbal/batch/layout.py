"""Nested spaces, and the trees of arrays that follow them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array, blank
from gymbal.arrays.tree import Tree
from gymbal.core.errors import UsageError
from gymbal.core.text import TEXT, is_text

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True, slots=True)
class Leaf:
    """One array of a tree, for one row."""

    key: str
    """Its dotted name, such as `observation.pixels`."""
    path: tuple[Any, ...]
    space: Any
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    limits: tuple[float, float] = field(init=False)
    """The least and the greatest finite number that the dtype holds."""
    is_text: bool = field(init=False)
    """Its array has one Python string for each row, and stays on the host."""

    def __post_init__(self) -> None:
        limits: tuple[float, float] = (0, 1)
        if self.dtype.kind == "f":
            limits = float(np.finfo(self.dtype).min), float(np.finfo(self.dtype).max)
        elif self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        object.__setattr__(self, "limits", limits)
        object.__setattr__(self, "is_text", self.dtype == TEXT)

    def pick(self, tree: Tree) -> Any:
        """This leaf's part of `tree`. Raises LookupError if it has none."""
        try:
            for part in self.path:
                tree = tree[part]
        except (LookupError, TypeError) as error:
            raise LookupError(f"{self.key} is missing") from error
        return tree


class Layout:
    """A space as a flat list of leaves, and the way back."""

    def __init__(self, root: str, space: spaces.Space[Any]) -> None:
        self.root = root
        self.space = space
        self.leaves = list(_leaves(root, (), space))
        self.tuples = list(_tuples(root, (), space))
        """The key, path and length of each Tuple."""
        self.is_flat = isinstance(space, _ARRAY_SPACES)
        self.has_text = any(leaf.is_text for leaf in self.leaves)
        self.row_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in self.leaves)
        if not self.leaves:
            raise UsageError(f"the {root} space {space} is empty")
        parts = space.spaces if isinstance(space, spaces.Dict) else {}
        self._keys = list(parts) if [leaf.path for leaf in self.leaves] == [(key,) for key in parts] else []
        """The keys of a Dict of arrays, which is built without a walk of the space."""

    def flatten(self, tree: Tree) -> list[Any]:
        return [tree] if self.is_flat else [leaf.pick(tree) for leaf in self.leaves]

    def build(self, values: Sequence[Any]) -> Tree:
        if self.is_flat:
            return values[0]
        return dict(zip(self._keys, values, strict=False)) if self._keys else _build(self.space, iter(values))

    def build_copy(self, arrays: Sequence[Array]) -> Tree:
        return arrays[0].copy() if self.is_flat else self.build([array.copy() for array in arrays])

    def zeros(self, rows: int) -> list[Array]:
        """An array for each leaf. Text is empty."""
        return [blank((rows, *leaf.shape), leaf.dtype) for leaf in self.leaves]


def lies_within(array: Array, low: float, high: float) -> bool:
    """Whether no number is NaN or outside these bounds. `argmin` finds a NaN, and is quicker than `min`."""
    return not array.size or bool(low <= array.item(array.argmin()) and array.item(array.argmax()) <= high)


def _leaves(key: str, path: tuple[Any, ...], space: spaces.Space[Any]) -> Iterator[Leaf]:
    if isinstance(space, _ARRAY_SPACES):
        yield Leaf(key, path, space, tuple(space.shape or ()), np.dtype(space.dtype))
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for name, part in _parts(space):
            yield from _leaves(f"{key}.{name}", (*path, name), part)
    elif is_text(space) and key.partition(".")[0] != "action":
        yield Leaf(key, path, space, (), TEXT)
    else:
        raise UsageError(
            f"{key} is a {type(space).__name__} space, which does not fit an array: wrap the simulator "
            "to give Box, Discrete, MultiDiscrete or MultiBinary, alone or in Dict and Tuple. "
            "An observation may also have Text"
        )


def _tuples(
    key: str, path: tuple[Any, ...], space: spaces.Space[Any]
) -> Iterator[tuple[str, tuple[Any, ...], int]]:
    if isinstance(space, spaces.Tuple) and space.spaces:
        yield key, path, len(space.spaces)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, part in _parts(space):
            yield from _tuples(f"{key}.{name}", (*path, name), part)


def _parts(space: Any) -> Iterable[tuple[Any, spaces.Space[Any]]]:
    return space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)


def _build(space: spaces.Space[Any], values: Iterator[Any]) -> Tree:
    if isinstance(space, spaces.Dict):
        return {name: _build(part, values) for name, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_build(part, values) for part in space.spaces)
    return next(values)
