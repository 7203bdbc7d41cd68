"""One row space for agents whose own spaces differ."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.batch.results import stack
from gymbal.batch.spaces import corner, cover
from gymbal.core.errors import SimulatorError, UsageError


class Padding:
    """The shared space of agents whose spaces are `own`. An array grows at the end of each axis, by zeros."""

    def __init__(self, root: str, own: Mapping[str, spaces.Space[Any]]) -> None:
        first, *others = own.values()
        self.is_needed = any(space is not first and space != first for space in others)
        if self.is_needed:
            _require_paddable(root, dict(own))
        self.space = cover(list(own.values())) if self.is_needed else first
        self._row = Layout(root, self.space)
        self._own = [Layout(root, space) for space in own.values()] if self.is_needed else []

    def pad(self, agent: int, tree: Tree) -> Tree:
        leaves = {leaf.path: leaf for leaf in self._own[agent].leaves}
        padded = [np.zeros(leaf.shape, leaf.dtype) for leaf in self._row.leaves]
        for wide, target in zip(self._row.leaves, padded, strict=True):
            leaf = leaves[wide.path]
            try:
                target[corner(leaf.shape)] = stack(leaf, [leaf.pick(tree)], [0])[0]
            except LookupError as error:
                raise SimulatorError(str(error)) from None
        return self._row.build(padded)

    def cut(self, agent: int, tree: Tree) -> Tree:
        own = self._own[agent]
        return own.build([leaf.pick(tree)[corner(leaf.shape)].astype(leaf.dtype) for leaf in own.leaves])


def _require_paddable(key: str, own: dict[str, Any]) -> None:
    (agent, first), *others = own.items()
    for other, space in others:
        if why := _why_unpaddable(key, first, space):
            raise UsageError(
                f"{key} cannot be padded to one space: {agent} has {first} and {other} has {space}, {why}"
            )
    if isinstance(first, spaces.Dict | spaces.Tuple):
        for part in first.spaces if isinstance(first, spaces.Dict) else range(len(first)):
            _require_paddable(f"{key}.{part}", {agent: space[part] for agent, space in own.items()})


def _why_unpaddable(key: str, one: Any, other: Any) -> str | None:
    if type(one) is not type(other):
        return "which are of different kinds"
    if isinstance(one, spaces.Dict):
        return None if one.keys() == other.keys() else "whose keys differ"
    if isinstance(one, spaces.Tuple):
        return None if len(one) == len(other) else "whose lengths differ"
    if len(one.shape or ()) != len(other.shape or ()):
        return "whose numbers of axes differ"
    is_choice = isinstance(one, spaces.MultiDiscrete) or (
        isinstance(one, spaces.Discrete) and key != "action"
    )
    if is_choice and key.partition(".")[0] == "action" and one != other:
        return "and only a lone Discrete has a mask to rule the padding out"
    return None
