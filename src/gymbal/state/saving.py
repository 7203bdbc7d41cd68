"""From live objects to an encoded graph."""

from __future__ import annotations

import dataclasses
import os
import types
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gymbal.core.errors import SnapshotError
from gymbal.state import arrays
from gymbal.state.calls import Calls, find_calls, generator_behind
from gymbal.state.file import pack
from gymbal.state.graph import (
    BY_METHODS,
    CODE,
    LEFT,
    SETTINGS,
    SKIPPED,
    TABLE,
    VIEW,
    Node,
    Part,
    edges,
    path_to,
)
from gymbal.state.kinds import ATOMS, CONTAINERS, Form, Kind, kind_for, kind_of, vars_of
from gymbal.state.names import SAVED_SOURCES, code_name, is_global
from gymbal.state.native import Encoded
from gymbal.state.sets import get_layout
from gymbal.state.source_code import GLOBAL_GENERATORS, uses_of
from gymbal.state.tables import fingerprint

_WAYS_OUT = (
    "Give the class that holds it the methods `gymbal_get_state()` and `gymbal_set_state(state)`, or call "
    "`snapshot(episodes=False)`, whose restore starts new episodes"
)
_FEWEST_PACKED, _MOST_TABLES, _LARGEST_INT = 16, 32, 2**256
_VIEWERS = ("viewer", "renderer", "window")

_packed_tables: dict[str, Encoded] = {}
"""The latest tables by their digests, so that all worlds and snapshots share one copy."""


Common: TypeAlias = dict[int, tuple[Any, Encoded, int]]
"""The objects of the worlds that one snapshot has saved so far, by id, each with its graph and its node."""


def get_state(
    obj: Any,
    name: str,
    *,
    skip: Collection[str] = (),
    episodes: bool = True,
    leave: Collection[Any] = (),
    given: Mapping[str, Any] | None = None,
    common: Common | None = None,
    refuses_draws: bool = False,
) -> Encoded:
    """All that `obj` holds, but for its attributes in `skip` and the objects in `leave`.

    What cannot be saved raises a SnapshotError, whose path begins with `name`. With `episodes=False`, it is
    left out instead. `given` is what `name_parts` gave once `obj` was built. The worlds of one snapshot pass
    one `common`, so that what they share is marked. `refuses_draws` is about the global generators.
    """
    for finds_tables in (True, False):
        saver = _Saver(obj, name, skip, episodes, finds_tables, {*map(id, leave)}, common)
        if not saver.has_way_into_table():
            break
    encoded = saver.finish(given or {}, refuses_draws and episodes)
    if common is not None:
        saver.mark_common(encoded, common, given or {})
    return encoded


def describe(obj: Any) -> tuple[list[Node], list[Any]]:
    """The nodes and the objects of a live graph up to its resources, to compare with a saved one."""
    saver = _Saver([obj], "", (), False, finds_tables=True, skips_resources=True)
    saver.link_views()
    saver.save_drawings()
    return saver.nodes, saver.objects


def refuse_draws(generators: str, who: str) -> SnapshotError:
    return SnapshotError(
        f"cannot save the global {generators}, which {who} draws from and shares with all other code. Give "
        "it a generator of its own, such as `self.np_random`, or the methods `gymbal_get_state()` and "
        "`gymbal_set_state(state)`, or call `snapshot(episodes=False)`"
    )


class _Saver:
    """One walk of a graph, which gives each object a node."""

    def __init__(
        self,
        root: Any,
        name: str,
        skip: Collection[str],
        episodes: bool,
        finds_tables: bool,
        leave: Collection[int] = (),
        common: Common | None = None,
        skips_resources: bool = False,
    ) -> None:
        self._name, self._skip, self._episodes, self._finds_tables = name, skip, episodes, finds_tables
        self._leave, self._common, self._skips_resources = leave, common or {}, skips_resources
        self.objects: list[Any] = []
        self._kinds: list[Kind] = []
        self.nodes: list[Node] = []
        self._indices: dict[int, int] = {}
        self._classes: set[type] = set()
        self._tables: list[set[int]] = []
        self._unsaved: set[int] = set()
        own = kind_of(type(root)).attributes(root) if skip else {}
        self._skipped = {id(own[key]): key for key in skip if _is_object(own.get(key))}

        self._root = self._part(root)
        for index, obj in enumerate(self.objects):  # which grows meanwhile
            self._kinds.append(kind_for(obj))
            self.nodes.append([LEFT, None, [], {}])
            self._save(index, self._node)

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

    def finish(self, given: Mapping[str, Any], refuses_draws: bool) -> Encoded:
        if refuses_draws:
            self._refuse_draws()
        self.link_views()
        if any(kind.native.is_drawing for kind in self._kinds) and self._calls().reads_pixels:
            self.save_drawings()
        self._leave_out_drawings()
        encoded = {"root": self._root, "nodes": self.nodes}
        names = {id(obj): name for name, obj in (*given.items(), *GLOBAL_GENERATORS.items())}
        for cls in sorted(self._classes, key=lambda cls: kind_of(cls).name):
            names |= uses_of(cls).constant_names
        shared = sorted([self._indices[key], names[key]] for key in names.keys() & self._indices.keys())
        if shared := [[index, name] for index, name in shared if index]:
            encoded["constants"] = shared
        if self._unsaved:
            encoded["incomplete"] = sorted(self._holders(self._unsaved))
        return encoded

    def mark_common(self, encoded: Encoded, common: Common, given: Collection[str]) -> None:
        """Give each object that an earlier world holds too the same mark in both graphs."""
        constants = {index for index, name in encoded.get("constants", ()) if name not in given}
        for index, (obj, kind) in enumerate(zip(self.objects, self._kinds, strict=True)):
            if kind.is_mutable and self.nodes[index][0] != LEFT and index not in constants:
                _, first, place = common.setdefault(id(obj), (obj, encoded, index))
                if first is not encoded:
                    mark = first.setdefault("common", {}).setdefault(str(place), f"{os.getpid()}:{id(obj)}")
                    encoded.setdefault("common", {})[str(index)] = mark

    def save_drawings(self) -> None:
        for index, kind in enumerate(self._kinds):
            if kind.native.is_drawing:
                self._save(index, lambda obj, kind, _: [kind.name, kind.native.get_state(obj, True), [], {}])

    def _save(self, index: int, make_node: Callable[[Any, Kind, int], Node]) -> None:
        try:
            self.nodes[index] = make_node(self.objects[index], self._kinds[index], index)
        except SnapshotError as error:
            if self._episodes:
                raise self._refusal(index, error) from None
            self._unsaved.add(index)

    def _calls(self) -> Calls:
        classes = {kind.cls for kind in self._kinds if kind.form is not Form.CUSTOM} & self._classes
        functions = (obj for obj in self.objects if type(obj) is types.FunctionType)
        return find_calls(classes, functions)

    def _refuse_draws(self) -> None:
        """Refuse code that draws from a global generator, unless the graph holds that generator."""
        draws = self._calls().draws.copy()
        for index, (obj, kind) in enumerate(zip(self.objects, self._kinds, strict=True)):
            if generator := generator_behind(obj, kind):
                draws.setdefault(generator, path_to(self.nodes, index, self._name))
        for generator, who in sorted(draws.items()):
            if id(GLOBAL_GENERATORS.get(generator)) not in self._indices:
                raise refuse_draws(generator, who)

    def _part(self, value: Any) -> Part:
        cls = type(value)
        if cls in ATOMS and (
            value - value == 0 if cls is float else cls is not int or abs(value) < _LARGEST_INT
        ):
            return value
        index = self._indices.setdefault(id(value), len(self.objects))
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
            self._unsaved.add(index)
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
            state = arrays.get_array(obj)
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
            self._classes.add(kind.cls)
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
        self._classes.add(kind.cls)
        return [kind.name, BY_METHODS, [self._part(obj.gymbal_get_state())], attributes]

    def _table(self, obj: Any) -> Node | None:
        if (found := fingerprint(obj)) is None:
            return None
        if (packed := _packed_tables.pop(found.digest, None)) is None:
            packed = pack(_Saver(obj, self._name, (), True, finds_tables=False).finish({}, False))
        _packed_tables[found.digest] = packed
        if len(_packed_tables) > _MOST_TABLES:
            del _packed_tables[next(iter(_packed_tables))]
        self._tables.append(found.inner_ids())
        return [TABLE, [found.digest, *packed], [], {}]

    def link_views(self) -> None:
        """Make the arrays that share memory views of one owner."""
        saved = [
            (i, self.objects[i], kind) for i, kind in enumerate(self._kinds) if self.nodes[i][0] == kind.name
        ]
        found = {index: obj for index, obj, kind in saved if kind.form is Form.ARRAY}
        has_tensors = any(kind.native.is_data for _, _, kind in saved)
        if not found or not (has_tensors or any(not array.flags.owndata for array in found.values())):
            return
        spans = [arrays.span_of(array, index) for index, array in found.items()]
        if has_tensors or any(map(arrays.is_foreign, found.values())):
            for index, obj, kind in saved:
                spans += [
                    arrays.span_of(array, index, name) for name, array in kind.native.arrays(obj).items()
                ]
        for group in arrays.overlapping(spans):
            if owner := arrays.owner_of(group):
                index, field = owner.node, owner.field
            else:
                index, field = len(self.nodes), None
                self.nodes.append(["ndarray", {"data": arrays.joint_memory(group)}, [], {}])
            for span in group:
                if span is not owner and span.field is None:
                    try:
                        state = arrays.get_view(span.array, group[0].low, field)
                    except SnapshotError as error:
                        raise self._refusal(span.node, error) from None
                    self.nodes[span.node] = [VIEW, state, [[index]], {}]

    def _leave_out_drawings(self) -> None:
        """Leave out each container that holds only drawings, and each viewer that holds one."""
        left = {index for index, node in enumerate(self.nodes) if node[0] == LEFT}
        if not left:
            return
        for index in range(len(self._kinds) - 1, 0, -1):
            _, state, parts, _ = self.nodes[index]
            kind = self._kinds[index]
            if type(parts) is list and parts and (kind.form in CONTAINERS or kind.base is tuple):
                entries = parts[state["keys"] :] if kind.form is Form.DICT else parts
                if all(type(part) is list and part[0] in left for part in entries):
                    left.add(index)
        named = (pair for node in self.nodes for pair in node[3].items() if type(pair[1]) is list)
        for viewer in [part[0] for name, part in named if name.endswith(_VIEWERS) and part[0]]:
            if any(inner in left for _, inner in edges(self.nodes[viewer])):
                left.add(viewer)
        for index in left:
            self.nodes[index] = [LEFT, None, [], {}]

    def _holders(self, indices: set[int]) -> set[int]:
        """These nodes, and all that hold one of them, however indirectly."""
        holders: dict[int, list[int]] = {}
        for index, node in enumerate(self.nodes):
            for _, part in edges(node):
                holders.setdefault(part, []).append(index)
        found, queue = set(indices), list(indices)
        for index in queue:
            queue += (new := set(holders.get(index, ())) - found - {0})
            found |= new
        return found

    def _refusal(self, index: int, error: SnapshotError) -> SnapshotError:
        path = path_to(self.nodes, index, self._name)
        return SnapshotError(f"cannot save {path}: it {error}. {_WAYS_OUT}")


_LEFT_SETTING = object()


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
