"""`Rollback`: the contents of a graph of objects at one moment, to find changes and to undo them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from gymbal.arrays.backend import is_jax
from gymbal.state.kinds import ATOMS, WITHOUT_PARTS, Form, Kind, kind_for, package_of, vars_of
from gymbal.state.walk import parts_of

_OF_THREADS = frozenset(["threading", "queue", "concurrent", "multiprocessing"])
"""Another thread may change the objects of these packages at any time."""
_ABSENT = object()


class Rollback:
    """The contents of all that `roots` reach. Unlike a snapshot, it keeps the very objects and refuses none.

    What a snapshot would save is *watched*: `changes` lists it. That leaves out the attributes that
    `unwatched` names for an object, the values of a `cached_property`, and the objects in `leave`.
    """

    def __init__(
        self, roots: Mapping[str, Any], unwatched: Callable[[Any], Collection[str]], leave: Collection[Any]
    ) -> None:
        self._contents: list[_Contents] = []
        self._watched: list[tuple[str, _Contents]] = []
        self._unwatched = unwatched
        self.iterators: list[str] = []
        """The paths of the watched iterators and files, whose changes can be neither seen nor undone."""
        queues = deque(roots.items()), deque(("", obj) for obj in leave)
        seen, left = set[int](), set(map(id, leave))
        for queue, is_watched in zip(queues, (True, False), strict=True):
            while queue:
                path, obj = queue.popleft()
                if is_watched and hasattr(type(obj), "__next__"):
                    self.iterators.append(path)
                if id(obj) in seen or (is_watched and id(obj) in left) or not _may_change(obj):
                    continue
                seen.add(id(obj))
                self._contents.append(contents := _Contents(obj, kind_for(obj)))
                queues[1].extend(("", part) for part in (*contents.parts, *contents.attributes.values()))
                if is_watched:
                    self._watched.append((path, contents))
                    queue.extend((path, part) for part in contents.parts)
                    queue.extend((f"{path}.{name}", x) for name, x in self._saved(contents).items())

    def changes(self) -> Iterator[str]:
        """The paths of the watched attributes and containers that have changed."""
        for path, then in self._watched:
            now = _Contents(then.obj, then.kind)
            if not then.has_entries_of(now):
                yield path
            before, after = self._saved(then), self._saved(now)
            for name in before | after:
                if not _is_same(before.get(name, _ABSENT), after.get(name, _ABSENT)):
                    yield f"{path}.{name}"

    def undo(self) -> None:
        for contents in self._contents:
            contents.put_back()

    def _saved(self, contents: _Contents) -> dict[str, Any]:
        skipped, cls = self._unwatched(contents.obj), type(contents.obj)
        return {
            name: value
            for name, value in contents.saved.items()
            if name not in skipped and not isinstance(getattr(cls, name, None), cached_property)
        }


class _Contents:
    """The entries and attributes of one object."""

    def __init__(self, obj: Any, kind: Kind) -> None:
        self.obj, self.kind, self.saved = obj, kind, kind.attributes(obj)
        self.attributes = self.saved | (vars_of(obj) if kind.has_dict else {})
        self.parts = list(parts_of(obj, kind))
        self._data: Any = None
        if kind.form is Form.ARRAY and obj.flags.writeable and not obj.dtype.hasobject:
            self._data = obj.tobytes()
        elif kind.form is Form.NATIVE and kind.draws:
            self._data = kind.native.get_state(obj, True)

    def has_entries_of(self, other: _Contents) -> bool:
        is_container = self.kind.form is not Form.NATIVE  # a Native may make its parts anew each time
        if is_container and not _are_same(self.parts, other.parts):
            return False
        return bool(data_equivalence(self._data, other._data, exact=True))

    def put_back(self) -> None:
        obj, kind, now = self.obj, self.kind, _Contents(self.obj, self.kind)
        if not self.has_entries_of(now):
            self._put_entries_back()
        for name in self.attributes | now.attributes:
            value = self.attributes.get(name, _ABSENT)
            if value is now.attributes.get(name, _ABSENT):
                continue
            if name in kind.slots:
                slot = kind.slots[name]
                slot.__delete__(obj) if value is _ABSENT else slot.__set__(obj, value)
            elif value is _ABSENT:
                del vars_of(obj)[name]
            else:
                vars_of(obj)[name] = value

    def _put_entries_back(self) -> None:
        obj, form, base, parts = self.obj, self.kind.form, self.kind.base, self.parts
        if form is Form.NATIVE:
            if write := self.kind.native.prepare_state(obj, self._data):
                write()
        elif form is Form.ARRAY:
            obj.flat = parts if self._data is None else np.frombuffer(self._data, obj.dtype)
        elif form is Form.DICT:
            base.clear(obj)
            base.update(obj, zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True))
        else:
            base.clear(obj)
            (base.update if form is Form.SET else base.extend)(obj, parts)


def _may_change(obj: Any) -> bool:
    if type(obj) in ATOMS or is_jax(obj) or package_of(type(obj).__module__) in _OF_THREADS:
        return False
    return kind_for(obj).form not in WITHOUT_PARTS


def _are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(_is_same, these, those))


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in ATOMS and one == other)
