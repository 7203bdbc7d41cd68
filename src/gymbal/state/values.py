"""The Natives of Python's and NumPy's own values, which a restore makes anew."""

from __future__ import annotations

import argparse
import array
import collections
import datetime
import decimal
import enum
import fractions
import functools
import gc
import inspect
import pathlib
import queue
import re
import struct
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from gymbal.core.errors import SnapshotError
from gymbal.state.native import Encoded, Native, Write
from gymbal.state.sets import get_layout, make_frozenset


@dataclass(frozen=True)
class Value(Native):
    """An immutable class, with the function that takes an instance apart and the one that makes it again."""

    is_immutable = True

    split: Callable[[Any], Sequence[Any]]
    join: Callable[..., Any] = lambda cls, *parts: cls(*parts)

    def parts(self, obj: Any) -> Sequence[Any]:
        return self.split(obj)

    def attributes(self, obj: Any) -> Iterable[str]:
        return getattr(obj, "__dict__", ())

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return self.join(cls, *parts)


@dataclass(frozen=True)
class Scalar(Native):
    """A number, a text or bytes that JSON cannot hold as it is, or an instance of a subclass of those."""

    is_immutable = True

    base: Any
    dump: Callable[[Any], Encoded]
    load: Callable[[Encoded], Any]

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return self.dump(obj)

    def attributes(self, obj: Any) -> Iterable[str]:
        return getattr(obj, "__dict__", ())

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return self.base.__new__(cls, self.load(state))


class NumpyScalars(Native):
    """NumPy's scalars, as JSON numbers where those are exact."""

    is_immutable = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if obj.dtype.hasobject:
            raise SnapshotError("is a NumPy record with objects in it")
        is_plain = obj.dtype.kind in "biu" or (obj.dtype.char in "efd" and abs(obj) < np.inf)
        return obj.item() if is_plain else np.array(obj).copy()

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        if isinstance(state, np.ndarray):
            return state.copy()[()]
        if issubclass(cls, np.flexible):  # which would take a number for its size
            raise SnapshotError(f"is a {cls.__name__} without its data")
        return cls(state)


class Dtypes(Native):
    """NumPy's dtypes, by their text, or as an empty array if they have fields."""

    is_immutable = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return obj.str if obj.kind != "V" else np.empty(0, obj)

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return np.dtype(state) if isinstance(state, str) else state.dtype


class Buffers(Native):
    """`bytearray` and `array.array`."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return [getattr(obj, "typecode", None), np.frombuffer(bytes(obj), np.uint8)]

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        if live is not None and getattr(live, "typecode", None) == state[0]:
            return live
        return array.array.__new__(cls, state[0]) if state[0] else bytearray.__new__(cls)

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        content = array.array(state[0], state[1].tobytes()) if state[0] else state[1].tobytes()
        return lambda: obj.__setitem__(slice(None), content)


class Members(Native):
    """The members of an enum, by name, and the combinations of flags, by value."""

    is_immutable = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return obj.value if isinstance(obj, enum.Flag) else obj.name

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return cls(state) if issubclass(cls, enum.Flag) else cls[state]


class Frozensets(Native):
    """Frozen sets, in their order."""

    is_immutable = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return get_layout(obj)

    def parts(self, obj: Any) -> Sequence[Any]:
        return [*obj]

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return frozenset.__new__(cls, make_frozenset(parts, state))


class Methods(Native):
    """Bound methods, as their object and their name."""

    is_immutable = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        name = getattr(obj, "__name__", "")
        found = inspect.getattr_static(_class_of(obj.__self__), name, None)
        function = getattr(obj, "__func__", found)
        return name if getattr(found, "__func__", found) is function else None

    def parts(self, obj: Any) -> Sequence[Any]:
        return [obj.__self__] if self.get_state(obj, True) else [obj.__self__, obj.__func__]

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        owner = parts[0]
        if state is None:
            return types.MethodType(parts[1], owner)
        found = inspect.getattr_static(_class_of(owner), state, None)
        if not (callable(found) or isinstance(found, classmethod)):
            raise SnapshotError(f"was the method {state} of {_class_of(owner).__name__}, which has none now")
        return found.__get__(owner, _class_of(owner))


def _class_of(owner: Any) -> type:
    return owner if isinstance(owner, type) else type(owner)


def _join_reference(cls: type, target: Any) -> Any:
    return cls(set() if target is None else target)  # a reference to a temporary is dead at once


def _split_proxy(proxy: Any) -> list[Any]:
    try:
        return [proxy.__init__.__self__]
    except ReferenceError:
        return [None]


def _join_partial(cls: Any, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    partial = functools.partial.__new__(cls, function)
    partial.__setstate__((function, args, keywords, None))  # keeps this very dict, which is filled later
    return partial


def _as_array(content: bytes) -> Encoded:
    return np.frombuffer(content[:], np.uint8)


MEMBERS, METHODS = Members(), Methods()
_PROXIES = Value(_split_proxy, lambda cls, target: weakref.proxy(set() if target is None else target))
_DAY, _TIME = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")

NATIVES: dict[type, Native] = {
    int: Scalar(int, hex, lambda text: int(text, 16)),
    float: Scalar(
        float, lambda x: struct.pack("<d", x).hex(), lambda x: struct.unpack("<d", bytes.fromhex(x))[0]
    ),
    complex: Scalar(complex, lambda x: np.array(complex(x)), complex),
    str: Scalar(str, str.__str__, str),
    bytes: Scalar(bytes, _as_array, np.ndarray.tobytes),
    decimal.Decimal: Scalar(decimal.Decimal, str, str),
    **dict.fromkeys([bytearray, array.array], Buffers()),
    **dict.fromkeys([np.generic, *np.sctypeDict.values()], NumpyScalars()),
    np.dtype: Dtypes(),
    tuple: Value(lambda x: [*tuple.__iter__(x)], lambda cls, *parts: tuple.__new__(cls, parts)),
    frozenset: Frozensets(),
    **dict.fromkeys([range, slice], Value(attrgetter("start", "stop", "step"))),
    type(...): Value(lambda _: ()),
    types.MappingProxyType: Value(gc.get_referents),
    pathlib.PurePath: Value(lambda path: [str(path)]),
    re.Pattern: Value(attrgetter("pattern", "flags"), lambda cls, *parts: re.compile(*parts)),
    datetime.date: Value(attrgetter(*_DAY)),
    datetime.time: Value(attrgetter(*_TIME)),
    datetime.datetime: Value(attrgetter(*_DAY, *_TIME)),
    datetime.timedelta: Value(attrgetter("days", "seconds", "microseconds")),
    datetime.timezone: Value(lambda zone: [zone.utcoffset(None)]),
    **dict.fromkeys([attrgetter, itemgetter], Value(lambda getter: getter.__reduce__()[1])),
    type({}.keys()): Value(gc.get_referents, lambda cls, entries: dict.keys(entries)),
    type({}.values()): Value(gc.get_referents, lambda cls, entries: dict.values(entries)),
    functools.partial: Value(attrgetter("func", "args", "keywords"), _join_partial),
    types.MethodType: METHODS,
    weakref.ref: Value(lambda reference: [reference()], _join_reference),
    **dict.fromkeys(weakref.ProxyTypes, _PROXIES),
}

PLAIN_CLASSES = (
    *(bool, argparse.Namespace, collections.Counter, fractions.Fraction),
    *(queue.Queue, queue.LifoQueue, queue.PriorityQueue, threading.Condition, threading.Event),
    *(pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
    *(type(np.dtype(code)) for code in np.typecodes["All"]),
)
"""The other classes of Python and NumPy that any snapshot may name."""
