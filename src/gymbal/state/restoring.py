"""From an encoded graph back to live objects."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import SnapshotError
from gymbal.state.arrays import make_array
from gymbal.state.damage import DAMAGE, damaged
from gymbal.state.file import unpack
from gymbal.state.graph import CODE, LEFT, SETTINGS, SKIPPED, TABLE, VIEW, Part, path_to
from gymbal.state.kinds import BUILTIN, CONTAINERS, Form, Kind, kind_for, kind_of, vars_of
from gymbal.state.matching import Matching, Restored
from gymbal.state.names import SAVED_SOURCES, code_name
from gymbal.state.native import Encoded, Write
from gymbal.state.saving import get_state
from gymbal.state.sets import fill_set, require_layout
from gymbal.state.tables import fingerprint
from gymbal.state.views import make_view

_PENDING = object()
_MADE_OF_PARTS = (Form.NATIVE, Form.FUNCTION)


def encode(value: Any, name: str) -> Encoded:
    """Plain data as an Encoded. It refuses what `decode` could not make, such as a function."""
    encoded = get_state(value, name)
    for index, node in enumerate(encoded["nodes"]):
        if node[0] == "function":
            raise SnapshotError(f"cannot save {path_to(encoded['nodes'], index, name)}: it is {node[1]}")
    if any(node[0] not in BUILTIN for node in encoded["nodes"]):
        decode(encoded, name)
    return encoded


def decode(encoded: Encoded, name: str = "the value") -> Any:
    """A new copy of the plain data that `encode` was given."""
    restorer = _Restorer(encoded, name, Matching(None, (), {}, False, None))
    try:
        restorer.write()
    except DAMAGE as error:
        raise damaged(name, error) from error
    return restorer.root


def prepare_state(
    obj: Any,
    encoded: Encoded,
    name: str,
    *,
    skip: Collection[str] = (),
    given: Mapping[str, Any] | None = None,
    is_branch: bool = False,
    restored: Restored | None = None,
) -> Write:
    """Check that `encoded` fits `obj`, changing nothing, and return the function that writes it.

    `Matching` says which live objects are written into, and `given` is as in `get_state`. The worlds of one
    whole restore pass one `restored`, so that they share again just what they shared when they were saved.
    """
    match = Matching(obj, skip, given or {}, is_branch, restored)
    restorer = _Restorer(encoded, name, match)
    if restored is not None:
        restored |= {id(kept): kept for kept in match.equal.values()}
        restored |= {mark: restorer.value([at]) for at, mark in match.marks.items() if match.has_seen(at)}
    return restorer.write


class _Restorer:
    """One restore. It makes and fills new objects at once, and keeps the changes of live ones for `write`."""

    def __init__(self, encoded: Encoded, name: str, match: Matching) -> None:
        self._values: dict[int, Any] = {}
        self._writes: list[Write] = []
        self._match = match
        self._nodes = match.nodes
        try:
            self._prepare(encoded, name)
        except DAMAGE as error:
            raise damaged(name, error) from error

    def _prepare(self, encoded: Encoded, name: str) -> None:
        match = self._match
        try:
            match.run(encoded)
            self._values |= match.equal
            self._fill_all()
            self.root = self.value(encoded["root"])
        except SnapshotError as error:
            path = path_to(match.nodes, match.at, name)
            raise SnapshotError(f"cannot restore {path}: it {error}") from None

    def write(self) -> None:
        for write in self._writes:
            write()

    def value(self, part: Part) -> Any:
        """The object for a part. Containers and plain objects may still be empty."""
        if type(part) is not list:
            return part
        values, stack = self._values, [part[0]]
        while stack:
            index = stack[-1]
            if index not in values:
                values[index] = _PENDING
                if needed := [each for each in self._needed_by(index) if each not in values]:
                    stack += needed
                    continue
            if values[stack.pop()] is _PENDING:
                values[index] = self._make(index)
        return values[part[0]]

    def _needed_by(self, index: int) -> list[int]:
        """The nodes that must exist before this one can be made."""
        name, _, parts, _ = self._nodes[index]
        kind = self._match.kinds.get(index)
        if type(parts) is not list or not (kind.form in _MADE_OF_PARTS if kind else name == VIEW):
            return []
        return [part[0] for part in parts if type(part) is list]

    def _parts(self, index: int) -> list[Any]:
        parts = self._nodes[index][2]
        values = [*map(self.value, parts)] if type(parts) is list else parts.tolist()
        self._match.at = index
        return values

    def _make(self, index: int) -> Any:
        match = self._match
        name, state, parts, _ = self._nodes[index]
        kind, live, match.at = match.kinds.get(index), match.writable.get(index), index
        if kind is None:
            return self._make_special(index, LEFT if index in match.kept else name, state)
        if kind.form is Form.NATIVE:
            return kind.native.make(kind.cls, live, state, self._parts(index))
        if kind.form is Form.ARRAY:
            return make_array(kind.cls, live, state, len(parts))
        if kind.form is Form.FUNCTION:
            return self._make_function(index, state)
        if live is not None and (kind.base is not deque or live.maxlen == state):
            return live
        if kind.form is Form.CUSTOM and kind.base is not object:
            raise SnapshotError(f"was a {kind.cls.__name__}, but is none now, and gymbal cannot make one")
        made = kind.base.__new__(kind.cls)
        if kind.base is deque:
            deque.__init__(made, (), state)
        elif kind.form is Form.DICT and "is_own_vars" in state:
            object.__setattr__(made, "__dict__", made)
        return made

    def _make_special(self, index: int, name: str, state: Encoded) -> Any:
        match = self._match
        live: Any = match.live.get(index)
        if name == CODE:
            return live if live is not None and code_name(live) == state else match.finder.find(state)
        if name == SKIPPED:
            return kind_for(match.live[0]).attributes(match.live[0]).get(state)
        if name == VIEW:
            (owner,) = self._parts(index)
            if state["field"] is not None:
                owner = kind_for(owner).native.arrays(owner)[state["field"]]
            return make_view(owner, live, state)
        if name == TABLE:
            live = match.writable.get(index)
            if (found := fingerprint(live)) and found.digest == state[0]:
                return live
            table = decode(unpack(*state[1:]))
            if type(live) is not type(table):
                return table
            self._writes += [live.clear, partial(live.update if type(live) is dict else live.extend, table)]
        return live

    def _make_function(self, index: int, name: str) -> Any:
        cells = tuple(self._parts(index))
        live: Any = self._match.live.get(index)
        if live is not None:
            has_same_cells = [*map(id, cells)] == [*map(id, live.__closure__ or ())]
            if has_same_cells and index in self._match.writable:
                return live
            return types.FunctionType(live.__code__, live.__globals__, closure=cells)
        if (found := self._match.finder.find_inner(name) or SAVED_SOURCES.get(name)) is None:
            raise SnapshotError(
                f"was the function {name.partition('#')[0]}, which this simulator lacks or has with other "
                "code. Build it with the same function, under the same version of Python"
            )
        return types.FunctionType(*found, closure=cells)

    def _fill_all(self) -> None:
        match = self._match
        # Attributes come before entries, since the hash of a key may depend on them.
        nodes = [(index, kind) for index in match.order if (kind := match.kinds.get(index))]
        for index, kind in sorted(nodes, key=lambda node: not node[1].is_frozen):
            if kind.has_dict or kind.slots:
                self._fill_attributes(index, kind)
        last: list[Write] = []
        for index, kind in nodes:
            obj, match.at = self.value([index]), index
            if kind.form is Form.ARRAY:
                self._fill_array(index, obj)
            elif kind.form in CONTAINERS:
                self._now_or_later(index, partial(_fill_container, obj, kind, *self._entries(index, kind)))
            elif kind.form is Form.CUSTOM:
                last.append(partial(obj.gymbal_set_state, *self._parts(index)))
            elif kind.form is Form.NATIVE and (
                write := kind.native.prepare_state(obj, self._nodes[index][1])
            ):
                last.append(write)
        self._writes += last

    def _fill_attributes(self, index: int, kind: Kind) -> None:
        match = self._match
        obj, saved = self.value([index]), self._nodes[index][3]
        skip = () if index else match.skip
        present = match.attributes.get(index, {})
        is_live = obj is match.writable.get(index)
        attributes = {
            name: self.value(part) if type(part) is list else part
            for name, part in saved.items()
            if name not in skip and (name in present or not is_live or not self._is_kept(part))
        }
        for name, value in present.items():
            # What was drawn on since the snapshot stays open.
            now = kind_of(type(value))
            is_drawing = now.form is Form.LEFT_OUT or now.native.is_drawing
            if (is_drawing and attributes.get(name) is None) or name in SETTINGS:
                attributes[name] = value
        vanished = present.keys() - attributes.keys() if is_live and kind.form is not Form.CUSTOM else ()
        if attributes or vanished:
            self._now_or_later(index, partial(_set_attributes, obj, kind, attributes, vanished))

    def _is_kept(self, part: Part) -> bool:
        return type(part) is list and part[0] in self._match.kept

    def _entries(self, index: int, kind: Kind) -> tuple[Any, Encoded]:
        entries: Any = self._parts(index)
        state = self._nodes[index][1]
        if kind.form is Form.DICT:
            entries = dict(zip(entries[: state["keys"]], entries[state["keys"] :], strict=True))
        elif kind.form is Form.SET:
            require_layout(entries, state)
        return entries, state

    def _fill_array(self, index: int, array: Array) -> None:
        state, is_live = self._nodes[index][1], array is self._match.writable.get(index)
        if "data" not in state:
            entries = np.fromiter(self._parts(index), object).reshape(array.shape)
            self._now_or_later(index, partial(np.copyto, array, entries))
        elif is_live and array.flags.writeable:
            self._writes.append(partial(np.copyto, np.asarray(array), state["data"]))
        if "read_only" in state:
            self._writes.append(partial(array.setflags, write=False))

    def _now_or_later(self, index: int, write: Write) -> None:
        if self._values[index] is self._match.live.get(index):
            self._writes.append(write)
        else:
            write()


def _set_attributes(obj: Any, kind: Kind, attributes: dict[str, Any], vanished: Collection[str]) -> None:
    for name in vanished:
        if name in kind.slots:
            kind.slots[name].__delete__(obj)
        else:
            vars_of(obj).pop(name, None)
    for name in kind.slots.keys() & attributes.keys():
        kind.slots[name].__set__(obj, attributes[name])
    if kind.has_dict:
        vars_of(obj).update(
            {k: v for k, v in attributes.items() if k not in kind.slots} if kind.slots else attributes
        )


def _fill_container(obj: Any, kind: Kind, entries: Any, state: Encoded) -> None:
    if kind.form is Form.SET:
        fill_set(obj, entries, state)
        return
    kind.base.clear(obj)
    if kind.form is Form.LIST:
        kind.base.extend(obj, entries)
    else:
        for key, value in entries.items():
            kind.base.__setitem__(obj, key, value)
