"""The check of what a simulator returns."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from operator import length_hint
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout, Leaf, lies_within, parts_at
from gymbal.core.errors import SimulatorError

REWARD = Leaf("reward", (), None, (), np.dtype(np.float32))


def flag(key: str, *shape: int) -> Leaf:
    return Leaf(key, (), None, shape, np.dtype(bool))


def stack(leaf: Leaf, values: Sequence[Any] | Array, worlds: Sequence[int] | Array) -> Array:
    """One new array of the leaf's dtype from one value for each of `worlds`, or a SimulatorError.

    Floats may be rounded. Nothing else may change on the way: no broadcasting, wrapping or overflow.
    """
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
    if is_float and array.size and math.isnan(array.item(array.argmax())):  # a NaN counts as greatest
        raise _bad_value(leaf, array, np.isnan(array), worlds, "")
    if not is_cast:
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(leaf.dtype)
    lost = np.isinf(cast) != np.isinf(array) if leaf.dtype.kind == "f" else cast != array
    if np.count_nonzero(lost):
        raise _bad_value(leaf, array, lost, worlds, f", which {leaf.dtype} cannot hold")
    return cast


def require_no_extra_parts(layout: Layout, nests: Sequence[Tree], worlds: Sequence[int]) -> None:
    """The nests have all their leaves. A tuple with more than that may have them in other places."""
    for key, path, length in layout.tuples:
        lengths = list(map(length_hint, parts_at(path, nests)))
        if (most := max(lengths)) > length:
            problem = f"{key} has {most} parts, but its space says {length}"
            raise SimulatorError(problem, worlds[lengths.index(most)])


def require_a_legal_action(legal: Array, worlds: Sequence[int] | Array, key: str) -> None:
    """`legal` has the masks of some acting rows, which lie in `worlds`."""
    for index in np.flatnonzero(~legal.any(axis=1))[:1]:
        raise SimulatorError(f"{key} allows no action, though the episode goes on", int(worlds[index]))


def picture(frame: Any, world: int) -> Array:
    """A copy of what a simulator rendered, as H x W x 3 uint8."""
    array = np.asarray(frame)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (3, 4):
        raise SimulatorError(f"render gave {array.dtype} of shape {array.shape}, not H x W x 3 uint8", world)
    return np.array(array[:, :, :3], order="C")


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
    if array.shape != leaf.shape:
        expected = "it should be" if leaf.space is None else "its space says"
        raise SimulatorError(f"{leaf.key} has shape {array.shape}, but {expected} {leaf.shape}", world)
    return array


def _bad_value(
    leaf: Leaf, array: Array, wrong: Array, worlds: Sequence[int] | Array, why: str
) -> SimulatorError:
    row, *index = np.argwhere(wrong)[0].tolist()
    value = array[(row, *index)]
    shown = "NaN" if value != value else value
    return SimulatorError(f"{leaf.key}{index or ''} is {shown}{why}", int(worlds[row]))
