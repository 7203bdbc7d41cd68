"""The check of a caller's actions, and the layout of action masks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array, Tensor, to_device_of
from gymbal.arrays.convert import to_device
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout, Leaf, lies_within
from gymbal.core.errors import ActionError, UsageError
from gymbal.core.spec import Spec


def integer_bounds(space: Any) -> tuple[Any, Any] | None:
    """The least and greatest choice of a discrete space. None for a Box, whose bounds are not enforced."""
    if isinstance(space, spaces.Discrete):
        return int(space.start), int(space.start) + int(space.n) - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    return (0, 1) if isinstance(space, spaces.MultiBinary) else None


def mask_sizes(space: Any) -> list[int]:
    """The number of choices of each part of an action. `legal` holds the parts' masks side by side.

    A Discrete has one part, and a MultiDiscrete one for each entry of `nvec`, in C order.
    """
    return [int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.ravel().tolist()


def split_mask(space: Any, legal: Array) -> list[Array]:
    """The mask of each part of an action, as views of the last axis of `legal`."""
    if isinstance(space, spaces.Discrete):
        return [legal]
    return np.split(legal, np.cumsum(mask_sizes(space))[:-1], axis=-1)


def illegal_rows(space: Any, actions: Tensor, legal: Tensor) -> Tensor:
    """`[rows]` bool: the rows whose action `legal` rules out, or lies outside the space.

    `space` is a Discrete or a MultiDiscrete, and `legal` is `[rows, sum(mask_sizes(space))]`.
    """
    sizes = mask_sizes(space)
    parts = np.arange(len(sizes)).repeat(sizes)
    values = np.concatenate([np.arange(size) for size in sizes]) + np.ravel(space.start).astype(int)[parts]
    by_part = actions.reshape((len(legal), len(sizes)))
    is_taken = by_part[:, to_device_of(parts, legal)] == to_device_of(values, legal)
    return (is_taken & legal).sum(1) != len(sizes)


class ActionCheck:
    """The check of a caller's actions. A call returns a new array for each leaf, or raises UsageError."""

    def __init__(self, spec: Spec) -> None:
        self.layout = Layout("action", spec.action_space)
        self._rows = spec.rows
        self._agents = len(spec.agents)
        self._bounds = [integer_bounds(leaf.space) for leaf in self.layout.leaves]
        # Actions of this shape and dtype, within these numbers, need no closer look.
        leaf, bounds = self.layout.leaves[0], self._bounds[0]
        self._plain = ((spec.rows, *leaf.shape), leaf.dtype) if self.layout.is_flat else None
        self._safe = leaf.limits
        if bounds is not None and np.size(bounds[0]):
            self._safe = int(np.max(bounds[0])), int(np.min(bounds[1]))

    def __call__(self, actions: Tree, read: Array | None, legal: Array | None) -> list[Array]:
        """`read` is a `[rows]` mask, or None for all rows. The others may hold any number."""
        is_plain = type(actions) is np.ndarray and (actions.shape, actions.dtype) == self._plain
        if is_plain and lies_within(actions, *self._safe):
            arrays = [actions.copy()]
        else:
            check_nesting("action", self.layout.space, actions)
            parts = zip(self.layout.leaves, self._bounds, self.layout.flatten(actions), strict=True)
            arrays = [self._convert(leaf, bounds, given, read) for leaf, bounds, given in parts]
        if legal is not None:
            self._check_legal(arrays[0], read, legal)
        return arrays

    def _convert(self, leaf: Leaf, bounds: tuple[Any, Any] | None, given: Any, read: Array | None) -> Array:
        try:
            array = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"{leaf.key} is not an array of numbers: {error}") from error
        if array.dtype.kind not in "biuf":
            raise UsageError(
                f"{leaf.key} must be an array of numbers, not {type(given).__name__} of {array.dtype}"
            )
        _require_shape(leaf, self._rows, array)
        is_float = array.dtype.kind == "f"
        if is_float:
            self._refuse(np.isnan(array), read, leaf, array, "is not a number")
        if bounds is not None:
            self._refuse((array < bounds[0]) | (array > bounds[1]), read, leaf, array, "is outside {space}")
            if is_float:
                self._refuse(array != np.floor(array), read, leaf, array, "is not a whole number")
        if array.dtype == leaf.dtype:
            return array.copy()
        with np.errstate(all="ignore"):
            cast = array.astype(leaf.dtype, order="C")
        if leaf.dtype.kind != "f":
            whole = np.trunc(array) if is_float else array
            self._refuse(cast != whole, read, leaf, array, "does not fit the dtype of {space}")
        return cast

    def _refuse(self, wrong: Array, read: Array | None, leaf: Leaf, array: Array, problem: str) -> None:
        if not np.count_nonzero(wrong):
            return
        rows: Any = wrong.reshape(self._rows, -1).any(axis=1)
        if has_any(refused := rows if read is None else rows & read):
            row = int(refused.argmax())
            message = f"{self._name(row)}: {leaf.key} {array[row]} {problem.format(space=leaf.space)}"
            raise ActionError(message, row // self._agents)

    def _check_legal(self, actions: Array, read: Array | None, legal: Array) -> None:
        space = self.layout.leaves[0].space
        rows = np.arange(self._rows) if read is None else read.nonzero()[0]
        if actions.ndim == 1 and not space.start and has_all(legal[rows, actions[rows]]):
            return  # the usual case, in a fifth of the time
        if len(wrong := rows[illegal_rows(space, actions[rows], legal[rows])]):
            row, starts = int(wrong[0]), np.ravel(space.start)
            masks = zip(split_mask(space, legal[row]), starts, strict=True)
            allowed = ", ".join(str(np.flatnonzero(mask) + start) for mask, start in masks)
            message = f"{self._name(row)}: action {actions[row]} is illegal; the legal ones are {allowed}"
            raise ActionError(message, row // self._agents, is_illegal=True)

    def _name(self, row: int) -> str:
        return f"world {row}" if self._agents == 1 else f"world {row // self._agents} (row {row})"


class DeviceActionCheck:
    """`ActionCheck` for a batch on a device. It checks shapes alone, since a look at values would wait."""

    def __init__(self, spec: Spec) -> None:
        self.layout = Layout("action", spec.action_space)
        self._rows, self._device = spec.rows, spec.device

    def __call__(self, actions: Tree, read: Tensor | None, legal: Tensor | None) -> list[Tensor]:
        check_nesting("action", self.layout.space, actions)
        arrays = [to_device(given, self._device) for given in self.layout.flatten(actions)]
        for leaf, array in zip(self.layout.leaves, arrays, strict=True):
            _require_shape(leaf, self._rows, array)
        return arrays


def action_check(spec: Spec) -> ActionCheck | DeviceActionCheck:
    """The check for a wrapper that takes actions apart. It gives arrays of the batch's own library."""
    return ActionCheck(spec) if spec.device is None else DeviceActionCheck(spec)


def _require_shape(leaf: Leaf, rows: int, array: Tensor) -> None:
    if array.shape != (rows, *leaf.shape):
        raise UsageError(
            f"{leaf.key} has shape {tuple(array.shape)}, but {rows} rows of {leaf.space} "
            f"need {(rows, *leaf.shape)}"
        )


def check_nesting(key: str, space: spaces.Space[Any], given: Any) -> None:
    """Raise UsageError unless `given` has the dicts and tuples of `space`."""
    if isinstance(space, spaces.Dict):
        if not isinstance(given, Mapping) or given.keys() != space.spaces.keys():
            came = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise UsageError(f"{key} must be a dict with the keys {list(space.spaces)}, not {came}")
        for name, part in space.spaces.items():
            check_nesting(f"{key}.{name}", part, given[name])
    elif isinstance(space, spaces.Tuple):
        # A list or an array might as well be one action for each row, and read silently transposed.
        if not isinstance(given, tuple) or len(given) != len(space.spaces):
            raise UsageError(f"{key} must be a tuple of {len(space.spaces)} parts, each for all rows")
        for index, part in enumerate(space.spaces):
            check_nesting(f"{key}.{index}", part, given[index])
