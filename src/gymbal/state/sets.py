"""The layout of a set's hash table, which decides the order of its items, now and after later changes.

A simulator that draws from `list(self.free_cells)` depends on that order, and the order depends on all that
was ever added or removed. CPython has no call for the layout, so it is read from the set's C struct. The
table is filled by ordinary calls, so a wrong layout gives another order, but always the same items.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from gymbal.core.errors import SnapshotError
from gymbal.state.native import Encoded

_SMALLEST, _WORD = 8, ctypes.sizeof(ctypes.c_void_p)
_REMOVED = -1
"""The hash that marks the slot of a removed item."""


class _Header(ctypes.Structure):
    """CPython's PySetObject, after the part that all objects have. `pop` goes on from `finger`."""

    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")]


class _Placeholder:
    """An item that takes one given slot, and equals no other."""

    def __init__(self, slot: int) -> None:
        self.slot = slot

    def __hash__(self) -> int:
        return self.slot


class _Interrupter(_Placeholder):
    """An item that stops an `update` as soon as it meets a placeholder."""

    __hash__ = _Placeholder.__hash__

    def __eq__(self, other: object) -> bool:
        raise InterruptedError


def get_layout(items: set[Any]) -> Encoded:
    """The slots that are taken in the table of a set, and the place from which `pop` goes on."""
    header = _header(items)
    size = header.mask + 1
    table = np.frombuffer(ctypes.string_at(header.table, 2 * size * _WORD), np.intp)
    is_taken, is_removed = table[::2] != 0, table[1::2] == _REMOVED
    slots = np.where(is_removed, 2, is_taken).astype(np.uint8)  # 0 is empty, 1 an item and 2 a removed one
    return {"slots": slots, "finger": header.finger}


def require_layout(items: Sequence[Any], layout: Encoded) -> None:
    """Raise unless `fill_set` can put these items into that layout."""
    slots = layout["slots"]
    if slots.ndim != 1 or type(layout["finger"]) is not int:
        raise SnapshotError("is a set whose layout is damaged")
    if not len(items) == len(set(items)) == np.count_nonzero(slots == 1):
        raise SnapshotError("is a set whose items are no longer all different")


def fill_set(target: set[Any], items: Sequence[Any], layout: Encoded) -> None:
    """Make `target` hold `items`, in the slots that `get_layout` has found them in."""
    slots = layout["slots"]
    placeholders = {slot: _Placeholder(slot) for slot in np.flatnonzero(slots).tolist()}
    set.clear(target)
    if placeholders and len(slots) > _SMALLEST:
        # `update` first grows the table for the size of a dict. Interrupted, it adds nothing.
        first = next(iter(placeholders.values()))
        set.add(target, first)
        with contextlib.suppress(InterruptedError):
            set.update(target, dict.fromkeys([_Interrupter(first.slot), *range(-len(slots) // 4 - 1, -1)]))
    set.update(target, iter(placeholders.values()))
    for slot, item in zip(np.flatnonzero(slots == 1).tolist(), items, strict=True):
        set.remove(target, placeholders.pop(slot))
        set.add(target, item)  # into the only free slot on its way
    for placeholder in placeholders.values():
        set.remove(target, placeholder)
    _header(target).finger = layout["finger"]


def make_frozenset(items: Sequence[Any], layout: Encoded) -> Any:
    """A frozenset with that layout. No call builds one, so a new set is retyped: their struct is one."""
    made: set[Any] = set()
    fill_set(made, items, layout)
    ctypes.c_void_p.from_address(id(made) + object.__basicsize__ - _WORD).value = id(frozenset)
    return made


def _header(items: set[Any]) -> _Header:
    return _Header.from_address(id(items) + object.__basicsize__)
