"""NumPy arrays in a graph: their data, their order in memory and their flags."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import SnapshotError
from gymbal.state.native import Encoded

_LEAST_SHARED_BYTES = 2**16
_copies: WeakValueDictionary[tuple[Any, ...], Array] = WeakValueDictionary()


def copy_of(array: Array) -> Array:
    """A copy for a snapshot. A large one is shared with the other worlds and snapshots that have its data."""
    if array.nbytes < _LEAST_SHARED_BYTES:
        return np.array(array, order="C")
    array = np.asarray(array)
    key = (array.shape, array.dtype, array.flat[:: array.size // 256 + 1].tobytes())
    if (copy := _copies.get(key)) is None or not has_same_bytes(copy, array):
        copy = _copies[key] = np.array(array, order="C")
    return copy


def has_same_bytes(one: Array, other: Array) -> bool:
    if one is other or (one.shape, one.dtype) != (other.shape, other.dtype):
        return one is other
    if one.nbytes < _LEAST_SHARED_BYTES or one.itemsize not in (1, 2, 4, 8):
        return one.tobytes() == other.tobytes()
    return np.array_equal(one.view(f"u{one.itemsize}"), other.view(f"u{one.itemsize}"))


def get_array(array: Array) -> Encoded:
    """The state of an array. The entries of an array of objects are its node's parts."""
    state: dict[str, Encoded] = {}
    if array.dtype == object:
        state["shape"] = list(array.shape)
    elif array.dtype.hasobject:
        raise SnapshotError(f"is an array of {array.dtype}, whose entries are kept outside it")
    else:
        state["data"] = copy_of(array)
    flags = array.flags
    if not flags.c_contiguous and array.ndim > 1:  # the order in memory decides the rounding of a sum
        state["axes"] = _axes(array)
    if not flags.writeable:
        state["read_only"] = True
    if not flags.owndata:
        state["is_view"] = True
    return state


def make_array(cls: Any, live: Array | None, state: Encoded, num_parts: int) -> Array:
    """`live` if the saved data can be written into it or is there already, and else a new array with it."""
    data = state["data"] if "data" in state else np.empty(num_parts, object).reshape(state["shape"])
    axes = state.get("axes")
    if live is not None and _can_hold(live, data, state):
        return live
    made = data.transpose(axes).copy().transpose(np.argsort(axes)) if axes else data.copy()
    return made if cls is np.ndarray or cls is np.memmap else made.view(cls)


def _can_hold(live: Array, data: Array, state: Encoded) -> bool:
    flags = live.flags
    has_order = _axes(live) == state["axes"] if "axes" in state else flags.c_contiguous or live.ndim < 2
    if (live.shape, live.dtype) != (data.shape, data.dtype) or not has_order:
        return False
    if "read_only" in state:
        return not flags.writeable and "data" in state and live.tobytes() == data.tobytes()
    return flags.writeable and (flags.owndata or "is_view" in state)


def _axes(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
