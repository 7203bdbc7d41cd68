"""The checks of what a simulator returns."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from operator import getitem, length_hint
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.masks import has_all
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import split_mask
from gymbal.batch.layout import Layout, Leaf, lies_within
from gymbal.core.errors import SimulatorError

SCALARS = frozenset({bool, int, float, str, type(None), *(np.dtype(code).type for code in "?bhilqBHILQefd")})
"""The usual types whose values cannot change, and so need no copy."""


def flag(key: str, *shape: int) -> Leaf:
    """The Leaf of a bool, or of an array of them, that no space describes."""
    return Leaf(key, (), None, shape, np.dtype(bool))


REWARD = Leaf("reward", (), None, (), np.dtype(np.float32))
SCALAR_REWARD = (
    "gymbal takes one reward for each agent and step. Wrap the simulator to make it a scalar, such as a "
    "weighted sum with gymnasium.wrappers.TransformReward(env, lambda reward: float(weights @ reward)), and "
    "give the parts in info"
)
TERMINATED, TRUNCATED = flag("terminated"), flag("truncated")


def stack(leaf: Leaf, values: Sequence[Any] | Array, worlds: Sequence[int] | Array) -> Array:
    """One new array of the leaf's dtype from one value for each of `worlds`, or a SimulatorError.

    Floats may be rounded. Nothing else may change on the way: no broadcasting, wrapping or overflow.
    """
    if leaf.is_text:
        return np.array([_text(leaf, x, int(w)) for x, w in zip(values, worlds, strict=True)], leaf.dtype)
    try:
        array = np.array(values, order="C")
    except (ValueError, TypeError, RuntimeError):
        array = None
    if array is None or array.shape[1:] != leaf.shape or array.dtype.kind not in "biuf":
        array = np.array([_one(leaf, value, int(w)) for value, w in zip(values, worlds, strict=True)])
    is_float = array.dtype.kind == "f"
    is_cast = array.dtype != leaf.dtype
    if is_cast and (leaf.dtype.kind == "f" or not is_float) and lies_within(array, *leaf.limits):
        return array.astype(leaf.dtype)
    require_no_nan(leaf, array, worlds)
    if not is_cast:
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(leaf.dtype)
    lost = np.isinf(cast) != np.isinf(array) if leaf.dtype.kind == "f" else cast != array
    if np.count_nonzero(lost):
        raise _bad_value(leaf, array, lost, worlds, f", which {leaf.dtype} cannot hold")
    return cast


def stack_masks(space: Any, masks: Sequence[Any], worlds: Sequence[int], key: str) -> Array:
    """The checked action masks of acting rows, as `[rows, choices]`.

    A MultiDiscrete's may be flat, as in sb3-contrib, or have an array for each part, as in Gymnasium.
    """
    if isinstance(space, spaces.MultiDiscrete):
        masks = [_flat_mask(space.nvec, mask, key, world) for mask, world in zip(masks, worlds, strict=True)]
    legal = stack(_mask_leaf(key, spaces.flatdim(space)), masks, worlds)
    require_a_legal_action(space, legal, worlds, key)
    return legal


def require_a_legal_action(space: Any, legal: Array, worlds: Sequence[int] | Array, key: str) -> None:
    """Raise SimulatorError unless each of the masks `legal` leaves a choice in each part of an action."""
    for part in split_mask(space, legal):
        has_choice: Any = part.any(axis=1)
        if not has_all(has_choice):
            world = int(worlds[has_choice.argmin()])
            raise SimulatorError(f"{key} allows no action, though the episode goes on", world)


def require_no_nan(leaf: Leaf, array: Array, worlds: Sequence[int] | Array) -> None:
    if array.dtype.kind == "f" and array.size and math.isnan(array.item(array.argmax())):  # NaN is greatest
        raise _bad_value(leaf, array, np.isnan(array), worlds, "")


def require_no_extra_parts(layout: Layout, observation: Tree) -> None:
    """Refuse a tuple that is longer than its space, since its leaves may be in other places."""
    for key, path, length in layout.tuples:
        if (given := length_hint(reduce(getitem, path, observation))) > length:
            raise SimulatorError(f"{key} has {given} parts, but its space says {length}")


def flatten_observation(layout: Layout, observation: Tree) -> list[Any]:
    """The leaves of an observation, or a SimulatorError if it does not nest as its space does."""
    try:
        arrays = layout.flatten(observation)
    except LookupError as error:
        raise SimulatorError(str(error)) from None
    require_no_extra_parts(layout, observation)
    return arrays


def validate_info(key: str, info: Any, rows: int) -> Info:
    """A copy of a batched info, whose every entry must have `rows` rows. `key` names it in an error."""
    if not isinstance(info, Mapping):
        raise SimulatorError(f"{key} is {reprlib.repr(info)}, not a dict")
    copied: Info = {}
    masks = {f"_{name}" for name in info}
    for name, column in info.items():
        place = f"{key}[{name!r}]"
        if isinstance(column, Mapping) and name not in masks:
            copied[name] = validate_info(place, column, rows)
            continue
        array = require_array(place, column)
        if array.shape[:1] != (rows,):
            raise SimulatorError(f"{place} has shape {array.shape}, not an entry for each of {rows} rows")
        if name in masks and (array.dtype != bool or array.ndim != 1):
            raise SimulatorError(f"{place} is a presence mask, so it must be one bool for each row")
        copied[name] = copy_containers(array)
    return copied


def require_array(key: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SimulatorError(f"{key} is not an array: {error}") from error


def require_parts(result: Any, *names: str) -> Any:
    """Returns what a simulator's `step` or `reset` returned, if that has a part for each of `names`."""
    if not isinstance(result, (tuple, list)) or len(result) != len(names):
        raise SimulatorError(f"it returned {reprlib.repr(result)}, not ({', '.join(names)})")
    return result


def picture(frame: Any, world: int) -> Array:
    """A copy of what a simulator rendered, as H x W x 3 uint8."""
    array = np.asarray(frame)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (3, 4):
        raise SimulatorError(f"render gave {array.dtype} of shape {array.shape}, not H x W x 3 uint8", world)
    return np.array(array[:, :, :3], order="C")


_mask_leaf = lru_cache(64)(flag)


def _flat_mask(nvec: Array, mask: Any, key: str, world: int) -> Any:
    if not nvec.ndim:
        return _one(_mask_leaf(key, int(nvec)), mask, world)
    if not (length_hint(mask) and hasattr(mask[0], "__len__")):
        return mask
    if len(mask) != len(nvec):
        raise SimulatorError(f"{key} has {len(mask)} parts, but the action has {len(nvec)}", world)
    return np.concatenate([_flat_mask(*pair, key, world) for pair in zip(nvec, mask, strict=True)])


def _one(leaf: Leaf, value: Any, world: int) -> Array:
    try:
        array = np.asarray(value)
        if array.dtype == object and value is not None:
            array = array.astype(np.float64)  # a Fraction, or an int beyond 64 bits
    except (ValueError, TypeError, RuntimeError, OverflowError):
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise SimulatorError(f"{leaf.key} is {reprlib.repr(value)}, not numbers of shape {leaf.shape}", world)
    # A reward or a flag has no declared shape, and simulators often compute one as an array of one.
    if leaf.space is None and leaf.shape == () and array.size == 1:
        return array.reshape(())
    if leaf is REWARD and array.size > 1:
        raise SimulatorError(f"reward has shape {array.shape}, but it should be (): {SCALAR_REWARD}", world)
    if array.shape != leaf.shape:
        expected = "it should be" if leaf.space is None else "its space says"
        raise SimulatorError(f"{leaf.key} has shape {array.shape}, but {expected} {leaf.shape}", world)
    return array


def _text(leaf: Leaf, value: Any, world: int) -> str:
    text = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    if not isinstance(text, str):
        raise SimulatorError(f"{leaf.key} is {reprlib.repr(value)}, not a string", world)
    return str.__str__(text)  # a plain one, also for an Enum's or NumPy's


def _bad_value(
    leaf: Leaf, array: Array, wrong: Array, worlds: Sequence[int] | Array, why: str
) -> SimulatorError:
    row, *index = np.argwhere(wrong)[0].tolist()
    value = array[(row, *index)]
    text = "NaN" if value != value else value
    return SimulatorError(f"{leaf.key}{index or ''} is {text}{why}", int(worlds[row]))
