"""The Natives of Python's iterators and locks."""

from __future__ import annotations

import itertools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from gymbal.core.errors import SnapshotError
from gymbal.state.native import Encoded, Native, Write
from gymbal.state.values import Value


class Positions(Native):
    """The iterators of sequences, as the sequence and a position in it."""

    is_data = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return (*obj.__reduce__(), None)[2]  # one that has ended has no position

    def parts(self, obj: Any) -> Sequence[Any]:
        return [*obj.__reduce__()[1]]

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return iter(parts[0])

    def prepare_state(self, obj: Any, state: Encoded) -> Write | None:
        return None if state is None else lambda: obj.__setstate__(state)  # a list is filled only by then


class Iterators(Value):
    """The other iterators, which are made from their parts as values are."""

    is_immutable, is_data = False, True


class Locks(Native):
    """Locks that nobody holds, such as those of a Queue."""

    is_resource = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if not repr(obj).startswith("<unlocked"):  # an RLock has no call for it
            raise SnapshotError("is a lock that is held")

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return _LOCKS[cls]() if live is None else live


def _split_count(counter: Any) -> list[Any]:
    numbers = repr(counter).removeprefix("count(").removesuffix(")").split(", ")
    try:
        return [int(x) if x.removeprefix("-").isdigit() else float(x) for x in numbers]
    except ValueError:
        raise SnapshotError("is a count that is not of plain numbers") from None


def _split_cycle(cycle: Any) -> list[Any]:
    """The iterator, the items that it has given, and whether it has given all."""
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            _, arguments, state = cycle.__reduce__()
    except TypeError:
        raise SnapshotError("is a cycle, whose state this version of Python cannot read") from None
    return [*arguments, *state]


def _join_cycle(cls: Any, iterator: Any, items: list[Any], is_whole: bool) -> Any:
    cycle = cls(iterator)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        cycle.__setstate__((items, is_whole))
    return cycle


_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_SEQUENCES: tuple[Any, ...] = ([], (), range(0), "", "é", b"", np.zeros(0))

NATIVES: dict[type, Native] = {
    **dict.fromkeys([type(iter(each)) for each in _SEQUENCES], Positions()),
    **dict.fromkeys(_LOCKS, Locks()),
    **dict.fromkeys([enumerate, zip], Iterators(lambda iterator: iterator.__reduce__()[1])),
    itertools.count: Iterators(_split_count),
    itertools.cycle: Iterators(_split_cycle, _join_cycle),
}
