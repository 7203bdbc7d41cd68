"""The data of single rows, out of a batch and into one."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout, Leaf
from gymbal.core.errors import UsageError
from gymbal.trainers._common.choices import start_of


def take_row(own: Layout, tree: Tree, row: int) -> Tree:
    """A copy of one row, cut back to the space of `own` if it is padded."""
    parts = []
    for leaf in own.leaves:
        if leaf.is_text:
            parts.append(leaf.pick(tree)[row])
            continue
        part = np.array(leaf.pick(tree)[(row, *map(slice, leaf.shape))], leaf.dtype)
        parts.append(part[()] if isinstance(leaf.space, spaces.Discrete) else part)
    return own.build(parts)


def split_tree(tree: Tree) -> list[Any]:
    """One tree for each row. Its arrays are views."""
    if isinstance(tree, dict):
        return [
            dict(zip(tree, row, strict=True)) for row in zip(*map(split_tree, tree.values()), strict=True)
        ]
    return list(zip(*map(split_tree, tree), strict=True) if isinstance(tree, tuple) else tree)


def as_one_row(layout: Layout, action: Tree) -> Tree:
    """One action as a batch of one."""
    try:
        arrays = [np.asarray(part) for part in layout.flatten(action)]
    except (LookupError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"the action does not fit {layout.space}: {error}") from error
    for leaf, array in zip(layout.leaves, arrays, strict=True):
        if array.shape != leaf.shape:
            raise UsageError(f"{leaf.key} has shape {array.shape}, but {leaf.space} needs {leaf.shape}")
    return layout.build([array[None] for array in arrays])


def spread_actions(layout: Layout, actions: Any, at: Array, rows: int) -> Tree:
    """The actions of a batch of `rows`, from a learner's action, counted from 0, for each row in `at`."""
    try:
        columns = [
            np.asarray(actions if layout.is_flat else [leaf.pick(action) for action in actions])
            for leaf in layout.leaves
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"the actions do not fit {layout.space}: {error}") from error
    spread = layout.build([_spread(*pair, at, rows) for pair in zip(layout.leaves, columns, strict=True)])
    start = start_of(layout.space)
    return spread if start is None else spread + start


def _spread(leaf: Leaf, column: Array, at: Array, rows: int) -> Array:
    if column.shape[:1] != at.shape:
        raise UsageError(f"{len(at)} envs need one {leaf.key} each, but the shape is {column.shape}")
    # Learners disagree on whether one number has the shape () or (1,).
    if [n for n in column.shape[1:] if n != 1] != [n for n in leaf.shape if n != 1]:
        raise UsageError(f"{leaf.key} has shape {column.shape[1:]}, but its space says {leaf.shape}")
    spread = np.zeros((rows, *leaf.shape), column.dtype)
    spread[at] = column.reshape(len(at), *leaf.shape)
    return spread
