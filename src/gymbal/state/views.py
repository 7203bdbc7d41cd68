"""Arrays that share memory, which are saved as views of one owner."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import SnapshotError
from gymbal.state.encoder import Encoder
from gymbal.state.graph import VIEW
from gymbal.state.kinds import Form
from gymbal.state.native import Encoded


class Span(NamedTuple):
    """The addresses that an array covers. It is that `node`, or else its Native's array `field`."""

    low: int
    high: int
    array: Array
    node: int
    field: str | None = None


def link_views(graph: Encoder) -> None:
    """Replace the nodes of the arrays that share memory by views of one owner."""
    for group in _overlapping(_spans(graph)):
        if owner := _owner_of(group):
            index, field = owner.node, owner.field
        else:
            index, field = len(graph.nodes), None
            graph.nodes.append(["ndarray", {"data": _joint_memory(group)}, [], {}])
        for span in group:
            if span is not owner and span.field is None:
                try:
                    graph.nodes[span.node] = [VIEW, _get_view(span.array, group[0].low, field), [[index]], {}]
                except SnapshotError as error:
                    raise graph.refusal(span.node, error) from None


def make_view(owner: Array, live: Any, state: Encoded) -> Array:
    """The saved view of `owner`, which is `live` if that is the same."""
    if owner.dtype.hasobject or state["like"].dtype.hasobject or state["offset"] < 0:
        raise SnapshotError("is a view of something that has no such memory")
    view: Array = np.ndarray(state["shape"], state["like"].dtype, owner, state["offset"], state["strides"])
    if "read_only" in state:
        view.flags.writeable = False
    return live if type(live) is np.ndarray and live.__array_interface__ == view.__array_interface__ else view


def _spans(graph: Encoder) -> list[Span]:
    """The spans of the saved arrays and of the Natives' memory, or none if no two can overlap."""
    saved = [
        (i, graph.objects[i], kind) for i, kind in enumerate(graph.kinds) if graph.nodes[i][0] == kind.name
    ]
    found = {index: obj for index, obj, kind in saved if kind.form is Form.ARRAY}
    has_tensors = any(kind.native.is_data for _, _, kind in saved)
    if not found or (not has_tensors and all(array.flags.owndata for array in found.values())):
        return []
    spans = [_span_of(array, index) for index, array in found.items()]
    if has_tensors or any(map(_is_foreign, found.values())):
        for index, obj, kind in saved:
            spans += [_span_of(array, index, name) for name, array in kind.native.arrays(obj).items()]
    return spans


def _is_foreign(array: Array) -> bool:
    """Whether an array's memory belongs to something that is no array."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return not array.flags.owndata


def _span_of(array: Array, index: int, field: str | None = None) -> Span:
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = _address(array)
    low, high = start + sum(min(x, 0) for x in reaches), start + sum(max(x, 0) for x in reaches)
    return Span(low, high + array.itemsize, array, index, field)


def _overlapping(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """The groups of arrays whose memory overlaps, with at least one node among them."""
    groups: list[list[Span]] = []
    high = 0
    for span in sorted((span for span in spans if span.array.size), key=lambda span: span.low):
        if span.low >= high:
            groups.append([])
        groups[-1].append(span)
        high = max(high, span.high)
    return (group for group in groups if len(group) > 1 and any(span.field is None for span in group))


def _owner_of(group: Sequence[Span]) -> Span | None:
    """The array of a group that the others can be views of."""
    bounds = group[0].low, max(span.high for span in group)
    whole = [span for span in group if span[:2] == bounds and span.array.flags.forc]
    return min(whole, key=lambda x: (x.field is None, not x.array.flags.owndata, x.node), default=None)


def _joint_memory(group: Sequence[Span]) -> Array:
    """A copy of the bytes under a group that has no owner."""
    memory = np.zeros(max(span.high for span in group) - group[0].low, np.uint8)
    for span in group:
        array, offset = span.array, _address(span.array) - group[0].low
        np.ndarray(array.shape, array.dtype, memory, offset, array.strides)[...] = array
    return memory


def _get_view(array: Array, start: int, field: str | None) -> Encoded:
    """The state of an array as a view of the memory that begins at the address `start`."""
    if array.dtype.hasobject or type(array) not in (np.ndarray, np.memmap):
        raise SnapshotError("shares memory with another array, but is no plain array of numbers")
    layout = {"shape": list(array.shape), "strides": list(array.strides), "offset": _address(array) - start}
    state = {"like": np.empty(0, array.dtype), "field": field, **layout}
    return state if array.flags.writeable else state | {"read_only": True}


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
