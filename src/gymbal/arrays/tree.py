"""Trees: an array, or dicts and tuples of them, nested as a space is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy import ndarray

Tree: TypeAlias = Any
"""An array `[rows, ...]`, or dicts and tuples of them, as the space nests."""


def map_tree(function: Callable[[Any], Any], nest: Tree) -> Tree:
    if type(nest) is ndarray:  # the usual case, and a test for a Mapping is slow
        return function(nest)
    if type(nest) is dict or isinstance(nest, Mapping):
        return {name: map_tree(function, part) for name, part in nest.items()}
    if isinstance(nest, tuple):
        return tuple(map_tree(function, part) for part in nest)
    return function(nest)


def copy_tree(nest: Tree) -> Tree:
    return nest.copy() if type(nest) is ndarray else map_tree(np.copy, nest)
