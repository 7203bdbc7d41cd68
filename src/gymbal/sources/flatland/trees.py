"""A Flatland tree as three flat arrays, with the nodes in pre-order. A missing node is all -inf."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError

_GROUPS = {"data": slice(0, 6), "distance": slice(6, 7), "agents": slice(7, 12)}
"""Which of a node's numbers go where."""
_NUMBERS = 12
_DEEPEST = 8


def tree_widths(depth: int) -> dict[str, int]:
    if depth > _DEEPEST:
        raise UsageError(f"a tree of depth {depth} is past the limit of {_DEEPEST}")
    return {name: (group.stop - group.start) * _tree_size(depth) for name, group in _GROUPS.items()}


def tree_space(depth: int) -> spaces.Dict:
    widths = tree_widths(depth).items()
    return spaces.Dict([(name, spaces.Box(-np.inf, np.inf, (width,), np.float64)) for name, width in widths])


def flatten_trees(trees: Sequence[Any], depth: int) -> dict[str, Array]:
    """Each group as `[trees, numbers]`, from the library's nodes."""
    places, nodes = [], []

    def visit(node: Any, place: int, size: int) -> None:
        places.append(place)
        nodes.append(node[:_NUMBERS])
        if node.childs:
            size = (size - 1) // 4
            for index, way in enumerate("LFRB"):
                if isinstance(child := node.childs[way], tuple):
                    visit(child, place + 1 + index * size, size)

    size = _tree_size(depth)
    for index, tree in enumerate(trees):
        if tree is not None:
            visit(tree, index * size, size)
    table = np.full((len(trees) * size, _NUMBERS), -np.inf)
    numbers = np.fromiter(chain.from_iterable(nodes), float, _NUMBERS * len(nodes))
    table[places] = numbers.reshape(-1, _NUMBERS)
    return {name: table[:, group].reshape(len(trees), -1) for name, group in _GROUPS.items()}


def split_trees(groups: Mapping[str, Array]) -> list[dict[str, Array]]:
    """Each train's observation, from groups of `[trains, numbers]`."""
    rows = zip(groups["data"], groups["distance"], groups["agents"], strict=True)
    return [{"data": data, "distance": distance, "agents": agents} for data, distance, agents in rows]


def _tree_size(depth: int) -> int:
    return int(4 ** (depth + 1) - 1) // 3
