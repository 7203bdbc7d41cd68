"""`Encoder`: the walk that gives each live object its node."""

from __future__ import annotations

import dataclasses
import types
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gymbal.core.errors import SnapshotError
from gymbal.state.arrays import get_array
from gymbal.state.file import pack
from gymbal.state.graph import BY_METHODS, CODE, LEFT, SETTINGS, SKIPPED, TABLE, Node, Part, path_to
from gymbal.state.kinds import ATOMS, CONTAINERS, Form, Kind, kind_for, kind_of, vars_of
from gymbal.state.names import SAVED_SOURCES, code_name, is_global
from gymbal.state.native import Encoded
from gymbal.state.sets import get_layout
from gymbal.state.tables import fingerprint

_FEWEST_PACKED, _MOST_TABLES, _LARGEST_INT = 16, 32, 2**256
_LEFT_SETTING = object()

_packed_tables: dict[str, Encoded] = {}
"""The latest tables by their digests, so that all worlds and snapshots share one copy."""


class Encoder:
    """The graph of `root`. `objects`, `kinds` and `nodes` have an entry for each object in it.

    The arguments are those of `get_state`, but `leave` has ids.
    """

    def __init__(
        self,
        root: Any,
        name: str,
        skip: Collection[str] = (),
        episodes: bool = True,
        leave: Collection[int] = (),
        common: Mapping[int, tuple[Any, Encoded, int]] | None = None,
        *,
        finds_tables: bool = True,
        skips_resources: bool = False,
    ) -> None:
        self.name, self._skip, self._episodes, self._finds_tables = name, skip, episodes, finds_tables
        self._leave, self._common, self._skips_resources = leave, common or {}, skips_resources
        self.objects: list[Any] = []
        self.kinds: list[Kind] = []
        self.nodes: list[Node] = []
        self.indices: dict[int, int] = {}
        """The place of each object in those lists, by its id."""
        self.classes: set[type] = set()
        """The classes whose instances have attributes, or save themselves."""
        self.unsaved: set[int] = set()
        """The nodes that are left out although they may have state."""
        self._tables: list[set[int]] = []
        own = kind_of(type(root)).attributes(root) if skip else {}
        self._skipped = {id(own[key]): key for key in skip if _is_object(own.get(key))}

        self.root = self._part(root)
        for index, obj in enumerate(self.objects):  # which grows meanwhile
            self.kinds.append(kind_for(obj))
            self.nodes.append([LEFT, None, [], {}])
            self.save(index, self._node)

    def save(self, index: int, make_node: Callable[[Any, Kind, int], Node]) -> None:
        """Make the node of one object. If that is refused, a snapshot without episodes leaves it out."""
        try:
            self.nodes[index] = make_node(self.objects[index], self.kinds[index], index)
        except SnapshotError as error:
            if self._episodes:
                raise self.refusal(index, error) from None
            self.unsaved.add(index)

    def refusal(self, index: int, error: SnapshotError) -> SnapshotError:
        """`error`, with the path of the object and the ways out."""
        return SnapshotError(
            f"cannot save {path_to(self.nodes, index, self.name)}: it {error}. Give the class that holds it "
            "the methods `gymbal_get_state()` and `gymbal_set_state(state)`, or call "
            "`snapshot(episodes=False)`, whose restore starts new episodes"
        )

    def has_way_into_table(self) -> bool:
        """Whether a list or dict inside a table is also held outside it, which a table's node would lose."""
        if not self._tables:
            return False
        mutable = (list, dict)
        nodes = zip(self.objects, self.nodes, strict=True)
        held = {id(obj) for obj, node in nodes if type(obj) in mutable and node[0] != TABLE}
        for inner in self._tables:
            if not held.isdisjoint(inner):
                return True
            held |= inner
        return False

    def _part(self, value: Any) -> Part:
        cls = type(value)
        if cls in ATOMS and (
            value - value == 0 if cls is float else cls is not int or abs(value) < _LARGEST_INT
        ):
            return value
        index = self.indices.setdefault(id(value), len(self.objects))
        if index == len(self.objects):
            self.objects.append(value)
        return [index]

    def _parts(self, values: Sequence[Any]) -> Encoded:
        if len(values) >= _FEWEST_PACKED and len(classes := set(map(type, values))) == 1:
            if classes == {float} or classes == {bool}:
                return np.array(values)
            if classes == {int} and min(values) >= -(2**63) and max(values) < 2**63:
                return np.array(values, np.int64)
        return [*map(self._part, values)]

    def _node(self, obj: Any, kind: Kind, index: int) -> Node:
        form, state = kind.form, None
        if index and id(obj) in self._skipped:
            return [SKIPPED, self._skipped[id(obj)], [], {}]
        if id(obj) in self._leave:
            self.unsaved.add(index)
        if form is Form.LEFT_OUT or kind.native.is_drawing or obj is _LEFT_SETTING or id(obj) in self._leave:
            return [LEFT, None, [], {}]
        if self._skips_resources and kind.is_resource:
            return [SKIPPED, None, [], {}]
        if form is Form.NATIVE and id(obj) in self._common:  # a large table is read once
            _, first, place = self._common[id(obj)]
            state = first["nodes"][place][1]
        elif form is Form.NATIVE:
            state = kind.native.get_state(obj, self._episodes)
        elif form is Form.ARRAY:
            state = get_array(obj)
        elif form in CONTAINERS:
            if self._finds_tables and index and (table := self._table(obj)):
                return table
            state = _container_state(obj, kind)
        elif form is Form.CUSTOM:
            return self._custom(obj, kind, index)
        elif form is not Form.OBJECT:
            if form is Form.OPAQUE or (state := code_name(obj)) is None:
                raise SnapshotError(
                    f"is a {kind.name.removeprefix('builtins:')}, whose state Python cannot read"
                )
            if form is Form.CODE or is_global(obj):
                return [CODE, state, [], {}]
            SAVED_SOURCES[state] = obj.__code__, obj.__globals__
        attributes = kind.attributes(obj, () if index else self._skip) if kind.has_dict or kind.slots else {}
        if attributes:
            self.classes.add(kind.cls)
            attributes = self._attributes(attributes)
        return [kind.name, state, self._parts(kind.parts(obj)), attributes]

    def _attributes(self, attributes: dict[str, Any]) -> dict[str, Part]:
        if set(map(type, attributes)) != {str}:
            raise SnapshotError("has an attribute whose name is no string")
        for name in SETTINGS.intersection(attributes):
            if type(attributes[name]) not in ATOMS:
                attributes[name] = _LEFT_SETTING
        return {name: self._part(value) for name, value in attributes.items()}

    def _custom(self, obj: Any, kind: Kind, index: int) -> Node:
        for method in ("gymbal_get_state", "gymbal_set_state"):
            if not hasattr(kind.cls, method):
                raise SnapshotError(f"is a {kind.cls.__name__}, which lacks the method `{method}`")
        # A wrapper's methods answer only for the wrapper.
        inner = kind.attributes(obj, () if index else self._skip).get("env")
        attributes = {"env": self._part(inner)} if kind.is_simulator and kind_for(inner).is_simulator else {}
        self.classes.add(kind.cls)
        return [kind.name, BY_METHODS, [self._part(obj.gymbal_get_state())], attributes]

    def _table(self, obj: Any) -> Node | None:
        if (found := fingerprint(obj)) is None:
            return None
        if (packed := _packed_tables.pop(found.digest, None)) is None:
            table = Encoder(obj, self.name, finds_tables=False)
            packed = pack({"root": table.root, "nodes": table.nodes})
        _packed_tables[found.digest] = packed
        if len(_packed_tables) > _MOST_TABLES:
            del _packed_tables[next(iter(_packed_tables))]
        self._tables.append(found.inner_ids())
        return [TABLE, [found.digest, *packed], [], {}]


def _is_object(value: Any) -> bool:
    kind = kind_for(value)
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    is_object = value is not None and kind.form in (Form.OBJECT, Form.CUSTOM, Form.OPAQUE)
    return is_object and (kind.is_resource or not is_record)


def _container_state(obj: Any, kind: Kind) -> Encoded:
    if kind.form is Form.DICT:
        state = {"keys": dict.__len__(obj)}
        return state | {"is_own_vars": True} if kind.has_dict and vars_of(obj) is obj else state
    return get_layout(obj) if kind.form is Form.SET else obj.maxlen if kind.base is deque else None
