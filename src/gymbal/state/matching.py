"""`Matching`: which live object each node of a snapshot is restored into."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

from gymbal.core.errors import SnapshotError
from gymbal.state.graph import (
    BY_METHODS,
    CODE,
    LEFT,
    SKIPPED,
    TABLE,
    VIEW,
    Node,
    Part,
    pair_equal,
    reaches_left_out,
)
from gymbal.state.kinds import CONTAINERS, WITHOUT_PARTS, Form, Kind, kind_for, kind_of
from gymbal.state.names import Finder, code_name
from gymbal.state.native import Encoded
from gymbal.state.ownership import find_own
from gymbal.state.saving import describe
from gymbal.state.source_code import GLOBAL_GENERATORS, uses_of
from gymbal.state.walk import inner_layers, parts_of

_SPECIAL = frozenset([CODE, LEFT, SKIPPED, TABLE, VIEW])
_DONE = object()

_Visit: TypeAlias = tuple[int, Any]
"""A node and the live object in its place, or `_DONE` once all that the node holds has been visited."""

Restored: TypeAlias = dict[str | int, Any]
"""What the earlier worlds of one restore hold: the shared objects by their marks, and the kept ones by id."""


class Matching:
    """The pairs of saved nodes and live objects, found by walking both graphs side by side.

    A live object is written into if it is the graph's own, or a resource. One that anything outside holds is
    kept if it equals the saved one, and else replaced by a copy. Only a constant, which the code mentions or
    the root was built with, is found by its name and then written into, unless the restore is a branch.
    """

    def __init__(
        self,
        root: Any,
        skip: Collection[str],
        given: Mapping[str, Any],
        is_branch: bool,
        restored: Restored | None,
    ) -> None:
        self._own = set() if root is None else find_own(root, skip, given)
        self._root, self.skip, self._is_branch, self._restored = root, skip, is_branch, restored
        self.finder = Finder(root, inner_layers(root, skip))
        self.nodes: list[Node] = []
        self.at = 0
        """The node that is being worked on, for errors."""
        self.order: list[int] = []
        """The nodes, each after those that it holds."""
        self.kinds: dict[int, Kind] = {}
        self.live: dict[int, Any] = {}
        """What is in each node's place now, with its `attributes`. Only some of that is `writable`."""
        self.attributes: dict[int, dict[str, Any]] = {}
        self.writable: dict[int, Any] = {}
        self.equal: dict[int, Any] = {}
        """The objects that need no restoring."""
        self.kept: set[int] = set()
        """The nodes that were not saved, so that what is in their place stays."""
        self._seen: set[int] = set()
        self._taken: set[int] = set()
        self._classes: set[type] = set()
        self._constants: dict[str, Any] = {**given, **GLOBAL_GENERATORS}
        self._constant_ids = {*map(id, GLOBAL_GENERATORS.values())}
        self._described: dict[int, tuple[list[Node], list[Any], int, set[tuple[int, int]]]] = {}

    def run(self, encoded: Encoded) -> None:
        """Pair the nodes of `encoded` with the live objects, and set the public attributes."""
        self.nodes += encoded["nodes"]
        self._constant_names = dict(encoded.get("constants", ()))
        self._incomplete = set(encoded.get("incomplete", ()))
        self.marks = {int(index): mark for index, mark in encoded.get("common", {}).items()}
        named = (self._constants.get(name) for name in self._constant_names.values())
        self._constant_ids.update(id(constant) for constant in named if constant is not None)
        if self._root is not None:
            self._require_same_layers()
        # A node with nothing to write into waits, since another path to it may have something.
        paired, waiting = self._walk([(0, self._root)] if self.nodes else [], may_wait=True)
        unpaired, _ = self._walk(waiting[::-1], may_wait=False)
        self.order = unpaired + paired

    def has_seen(self, index: int) -> bool:
        return index in self._seen

    def _require_same_layers(self) -> None:
        """Refuse another class at the root, or in the chain of wrappers that `env` links."""
        live, chain = self._root, {0}
        while True:
            name, _, _, attributes = self.nodes[self.at]
            kind = kind_of(type(live))
            if name not in (kind.name, LEFT, SKIPPED):
                raise SnapshotError(f"is a {kind.name}, but the snapshot is of a {name}")
            live, part = kind.attributes(live).get("env"), attributes.get("env")
            if not kind_for(live).is_simulator or type(part) is not list or part[0] in chain:
                return
            self.at = part[0]
            chain.add(self.at)

    def _walk(self, stack: list[_Visit], may_wait: bool) -> tuple[list[int], list[_Visit]]:
        """Visit all that `stack` leads to. Returns the nodes that are done, and the visits that wait."""
        done, waiting = [], []
        while stack:
            index, live = visit = stack.pop()
            if live is _DONE:
                done.append(index)
            elif index not in self._seen and not self._visit(index, live, may_wait, stack):
                waiting.append(visit)
        return done, waiting

    def _visit(self, index: int, live: Any, may_wait: bool, stack: list[_Visit]) -> bool:
        """Pair a node with `live`, and push what it holds. Returns False if the node waits instead."""
        name, state, parts, _ = self.nodes[index]
        self.at = index
        if self._restored and self.marks.get(index, "") in self._restored:
            self._seen.add(index)
            self.equal[index] = self._restored[self.marks[index]]
            return True
        if is_constant := self._constant_names.get(index) in self._constants:
            live = self._constants[self._constant_names[index]]
        kind = kind_for(live)
        fits = live is not None and (kind.name == name or name in _SPECIAL)
        was_custom = type(state) is str and state == BY_METHODS
        if fits and name == kind.name and (kind.form is Form.CUSTOM) != was_custom:
            raise SnapshotError(
                "has the method `gymbal_get_state` either now or in the snapshot, but not both"
            )
        if fits and name == "function":
            fits = code_name(live) == state
        if fits and index in self._incomplete and kind.form in CONTAINERS and name != LEFT:
            fits = len(kind.parts(live)) == len(parts)
        is_free = fits and id(live) not in self._taken and (is_constant or id(live) not in self._constant_ids)
        is_writable = is_free and (
            (is_constant and not self._is_branch) or not kind.is_mutable or self._may_write(index, live, kind)
        )
        may_keep = is_free and not is_writable and name not in (LEFT, SKIPPED, VIEW)
        if may_keep and self._keep(index, live, stack):
            return True
        if may_wait and not is_writable:
            return False

        self._seen.add(index)
        if name == LEFT or (index in self._incomplete and not fits):
            self.kept.add(index)
            self.live[index] = live
            return True
        if fits:
            self.live[index] = live
        if is_writable:
            self.writable[index] = live
            self._taken.add(id(live))
        stack.append((index, _DONE))
        if name in _SPECIAL:
            stack += [(part[0], None) for part in parts]
            return True
        kind = self.kinds[index] = kind if fits else self._find_kind(name)
        if kind.has_dict or kind.slots:
            stack += self._visits_of_attributes(index, kind, live if fits else None)
        if type(parts) is list and parts:
            stack += _visits_of_parts(self.nodes[index], kind, self._parts_now(parts, live) if fits else ())
        return True

    def _parts_now(self, saved: list[Part], live: Any) -> Sequence[Any]:
        """The parts of `live`. What its own method gave but was not saved, the method must give again."""
        kind = kind_for(live)
        if kind.form is Form.CUSTOM and type(saved[0]) is list and reaches_left_out(self.nodes, saved[0][0]):
            return [live.gymbal_get_state()]
        return parts_of(live, kind)

    def _may_write(self, index: int, live: Any, kind: Kind) -> bool:
        if not index or index in self._incomplete:  # a copy would lack what was left out
            return True
        return id(live) in self._own and not (kind.is_frozen or kind.native.is_data)

    def _keep(self, index: int, live: Any, stack: list[_Visit]) -> bool:
        """Keep `live` and all that it holds, if they equal the saved ones. Resources are visited instead."""
        if self._restored and id(live) in self._restored:
            return False  # an earlier world keeps it, but did not share it with this one
        if id(live) not in self._described:
            (nodes, objects), unequal = describe(live), set[tuple[int, int]]()
            self._described |= {id(obj): (nodes, objects, at, unequal) for at, obj in enumerate(objects)}
        nodes, objects, at, unequal = self._described[id(live)]
        if (pairs := pair_equal(self.nodes, nodes, (index, at), unequal)) is None:
            unequal.add((index, at))
            return False
        found = [(each, objects[at]) for each, at in pairs if at < len(objects)]
        changeable = [(each, obj) for each, obj in found if kind_for(obj).is_mutable]
        for each, obj in changeable:
            is_paired = each in self._seen or id(obj) in self._taken
            if is_paired and self.equal.get(each, self.writable.get(each)) is not obj:
                return False
        for each, obj in changeable:
            if each not in self._seen:
                self._seen.add(each)
                self._taken.add(id(obj))
                self.equal[each] = obj
        stack += [(each, obj) for each, obj in found if kind_for(obj).is_resource]
        return True

    def _visits_of_attributes(self, index: int, kind: Kind, live: Any) -> list[_Visit]:
        if kind.cls not in self._classes:
            self._classes.add(kind.cls)
            self.finder.note(kind.cls)
            self._constants |= uses_of(kind.cls).constants
            self._constant_ids |= uses_of(kind.cls).constant_names.keys()
        now = self.attributes[index] = (
            {} if live is None else kind.attributes(live, () if index else self.skip)
        )
        saved = reversed(self.nodes[index][3].items())
        return [(part[0], now.get(name)) for name, part in saved if type(part) is list]

    def _find_kind(self, name: str) -> Kind:
        cls = self.finder.find(name)
        if not isinstance(cls, type) or kind_of(cls).form in WITHOUT_PARTS:
            raise SnapshotError(f"was a {name}, which gymbal cannot make")
        return kind_of(cls)


def _visits_of_parts(node: Node, kind: Kind, now: Sequence[Any]) -> list[_Visit]:
    _, state, parts, _ = node
    if kind.form is Form.DICT:
        now = _values_by_key(parts[: state["keys"]], now)
    return [
        (parts[at][0], now[at] if at < len(now) else None)
        for at in reversed(range(len(parts)))
        if type(parts[at]) is list
    ]


def _values_by_key(keys: list[Part], now: Sequence[Any]) -> list[Any]:
    """The live counterparts of a dict's parts: none for keys, and values by key, or else by position."""
    live_keys, values = now[: len(now) // 2], now[len(now) // 2 :]
    by_key = dict(zip(live_keys, values, strict=True))
    by_position = dict(enumerate(values))
    return [None] * len(keys) + [
        by_position.get(at) if type(key) is list else by_key.get(key) for at, key in enumerate(keys)
    ]
