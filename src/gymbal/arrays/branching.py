"""Trees whose leaves are arrays, tensors or lists with an entry for each world or row."""

from __future__ import annotations

from typing import Any

import numpy as np

from gymbal.arrays.backend import Array, namespace
from gymbal.arrays.masks import select
from gymbal.arrays.tree import Tree


def choose_worlds(where: Array, chosen: Tree, other: Tree) -> Tree:
    """A tree of `chosen` in the worlds of the mask `where`, and of `other` in the rest.

    Where one of them lacks a key, its worlds get zeros, or None among objects.
    """
    if chosen is None and other is None:
        return None
    like = other if chosen is None else chosen
    if isinstance(like, dict):
        chosen, other = chosen or {}, other or {}
        return {key: choose_worlds(where, chosen.get(key), other.get(key)) for key in chosen | other}
    if isinstance(like, tuple):
        pairs = zip(chosen or [None] * len(like), other or [None] * len(like), strict=True)
        return tuple(choose_worlds(where, *pair) for pair in pairs)
    rows = where.repeat(len(like) // len(where))
    chosen, other = (_absent(like) if side is None else side for side in (chosen, other))
    if isinstance(like, list):
        return [new if is_chosen else old for is_chosen, new, old in zip(rows, chosen, other, strict=True)]
    if chosen.shape != other.shape:  # info that has changed its shape
        return np.fromiter(choose_worlds(where, list(chosen), list(other)), object)
    return select(rows, chosen, other)


def _absent(like: Any) -> Any:
    if isinstance(like, list):
        return [None] * len(like)
    return np.full_like(like, None) if like.dtype == object else namespace(like).zeros_like(like)
