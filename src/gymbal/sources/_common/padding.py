"""One row space for agents whose own spaces differ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.batch.results import stack
from gymbal.core.errors import SimulatorError, UsageError


class Padding:
    """`own` has each agent's space. An array grows at the end of each axis, by zeros."""

    def __init__(self, root: str, own: Mapping[str, spaces.Space[Any]]) -> None:
        first, *others = own.values()
        self.is_needed = any(space is not first and space != first for space in others)
        self.space = _join(root, dict(own)) if self.is_needed else first
        self._row = Layout(root, self.space)
        self._own = [Layout(root, space) for space in own.values()] if self.is_needed else []

    def pad(self, agent: int, nest: Tree) -> Tree:
        leaves = {leaf.path: leaf for leaf in self._own[agent].leaves}
        padded = [np.zeros(leaf.shape, leaf.dtype) for leaf in self._row.leaves]
        for wide, target in zip(self._row.leaves, padded, strict=True):
            leaf = leaves[wide.path]
            try:
                target[_corner(leaf.shape)] = stack(leaf, [leaf.pick(nest)], [0])[0]
            except LookupError as error:
                raise SimulatorError(str(error)) from None
        return self._row.build(padded)

    def cut(self, agent: int, nest: Tree) -> Tree:
        own = self._own[agent]
        return own.build([leaf.pick(nest)[_corner(leaf.shape)].astype(leaf.dtype) for leaf in own.leaves])


def _corner(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _join(key: str, own: dict[str, Any]) -> Any:
    (agent, first), *others = own.items()
    if all(space == first for _, space in others):
        return first
    for other, space in others:
        if why := _obstacle(key, first, space):
            raise UsageError(
                f"{key} cannot be padded to one space: {agent} has {first} and {other} has {space}, {why}"
            )
    if isinstance(first, spaces.Dict):
        return spaces.Dict([(name, _join_part(key, own, name)) for name in first.spaces])
    if isinstance(first, spaces.Tuple):
        return spaces.Tuple(_join_part(key, own, index) for index in range(len(first)))
    if isinstance(first, spaces.Discrete):
        start = min(int(space.start) for space in own.values())
        return spaces.Discrete(max(int(space.start + space.n) for space in own.values()) - start, start=start)
    shape = tuple(np.max([space.shape for space in own.values()], axis=0).astype(int).tolist())
    if isinstance(first, spaces.MultiBinary):
        return spaces.MultiBinary(shape if len(shape) > 1 else shape[0])
    is_box, dtype = isinstance(first, spaces.Box), np.result_type(*(space.dtype for space in own.values()))
    ends = np.zeros((len(own), 2, *shape), dtype)
    for each, space in zip(ends, own.values(), strict=True):
        sides = (space.low, space.high) if is_box else (space.start, space.start + space.nvec - 1)
        each[(slice(None), *_corner(space.shape))] = sides
    low, high = np.asarray(ends[:, 0].min(axis=0)), np.asarray(ends[:, 1].max(axis=0))
    return (
        spaces.Box(low, high, shape, dtype.type)
        if is_box
        else spaces.MultiDiscrete(high - low + 1, start=low)
    )


def _join_part(key: str, own: dict[str, Any], part: Any) -> Any:
    return _join(f"{key}.{part}", {agent: space[part] for agent, space in own.items()})


def _obstacle(key: str, one: Any, other: Any) -> str | None:
    if type(one) is not type(other):
        return "which are of different kinds"
    if isinstance(one, spaces.Dict):
        return None if one.keys() == other.keys() else "whose keys differ"
    if isinstance(one, spaces.Tuple):
        return None if len(one) == len(other) else "whose lengths differ"
    if len(one.shape) != len(other.shape):
        return "whose numbers of axes differ"
    is_choice = isinstance(one, spaces.MultiDiscrete) or (
        isinstance(one, spaces.Discrete) and key != "action"
    )
    if is_choice and key.partition(".")[0] == "action" and one != other:
        return "and only a lone Discrete has a mask to rule the padding out"
    return None
