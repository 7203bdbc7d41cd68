"""NumPy arrays in a graph: their data, and the memory that several of them share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from gymbal.core.errors import SnapshotError
from gymbal.state.native import Encoded

Array: TypeAlias = NDArray[Any]

_LEAST_SHARED_BYTES = 2**16
_copies: WeakValueDictionary[tuple[Any, ...], Array] = WeakValueDictionary()


class Span(NamedTuple):
    """The addresses that an array covers. It is that `node`, or else its Native's array `field`."""

    low: int
    high: int
    array: Array
    node: int
    field: str | None = None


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


def make_array(cls: Any, live: Array | None, state: Encoded) -> Array:
    """`live` if the saved data can be written into it or is there already, and else a new array with it."""
    data = state["data"] if "data" in state else np.empty(state["shape"], object)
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


def is_foreign(array: Array) -> bool:
    """Whether an array's memory belongs to something that is no array."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return not array.flags.owndata


def span_of(array: Array, index: int, field: str | None = None) -> Span:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = _address(array)
    low, high = start + sum(min(x, 0) for x in reaches), start + sum(max(x, 0) for x in reaches)
    return Span(low, high + array.itemsize, array, index, field)


def overlapping(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """The groups of arrays whose memory overlaps, with at least one node among them."""
    groups: list[list[Span]] = []
    high = 0
    for span in sorted((span for span in spans if span.array.size), key=lambda span: span.low):
        if span.low >= high:
            groups.append([])
        groups[-1].append(span)
        high = max(high, span.high)
    return (group for group in groups if len(group) > 1 and any(span.field is None for span in group))


def owner_of(group: Sequence[Span]) -> Span | None:
    """The array of a group that the others can be views of."""
    bounds = group[0].low, max(span.high for span in group)
    whole = [span for span in group if span[:2] == bounds and span.array.flags.forc]
    return min(whole, key=lambda x: (x.field is None, not x.array.flags.owndata, x.node), default=None)


def joint_memory(group: Sequence[Span]) -> Array:
    """A copy of the bytes under a group that has no owner."""
    memory = np.zeros(max(span.high for span in group) - group[0].low, np.uint8)
    for span in group:
        array = span.array
        np.ndarray(array.shape, array.dtype, memory, _address(array) - group[0].low, array.strides)[...] = (
            array
        )
    return memory


def get_view(array: Array, start: int, field: str | None) -> Encoded:
    """The state of an array as a view of the memory that begins at the address `start`."""
    if array.dtype.hasobject or type(array) not in (np.ndarray, np.memmap):
        raise SnapshotError("shares memory with another array, but is no plain array of numbers")
    layout = {"shape": list(array.shape), "strides": list(array.strides), "offset": _address(array) - start}
    state = {"like": np.empty(0, array.dtype), "field": field, **layout}
    return state if array.flags.writeable else state | {"read_only": True}


def make_view(owner: Array, live: Any, state: Encoded) -> Array:
    if owner.dtype.hasobject or state["offset"] < 0:
        raise SnapshotError("is a view of something that has no such memory")
    view: Array = np.ndarray(state["shape"], state["like"].dtype, owner, state["offset"], state["strides"])
    if "read_only" in state:
        view.flags.writeable = False
    return live if type(live) is np.ndarray and live.__array_interface__ == view.__array_interface__ else view


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _axes(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
