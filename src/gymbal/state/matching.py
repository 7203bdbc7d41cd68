"""`Matching`: which live object each node of a snapshot is restored into."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypeAlias

from gymbal.core.errors import SnapshotError
from gymbal.state.graph import CODE, LEFT, SKIPPED, TABLE, VIEW, Node, Part
from gymbal.state.kinds import CONTAINERS, Form, Kind, kind_for, kind_of
from gymbal.state.names import Finder, is_same_function
from gymbal.state.native import Encoded
from gymbal.state.source_code import GLOBAL_GENERATORS, uses_of

_SPECIAL = frozenset([CODE, LEFT, SKIPPED, TABLE, VIEW])
_DONE = object()

_Visit: TypeAlias = tuple[int, Any, bool]
"""A node, the live object in its place, and whether that place has held one object from the start."""


class Matching:
    """The pairs of saved nodes and live objects, found by walking both graphs side by side.

    A live object of the right class is written into, since others may refer to it. A new one is made in three
    cases: another node has taken it; it is a constant, which all worlds share; or it is data that may be
    someone else's, because it sits in a container or in an attribute that gets rebound.
    """

    def __init__(self, root: Any, skip: Collection[str]) -> None:
        self._root, self._skip = root, skip
        self.finder = Finder(root, skip)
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
        self.kept: set[int] = set()
        """The nodes that are not restored, so that what is in their place stays."""
        self._seen: set[int] = set()
        self._taken: set[int] = set()
        self._classes: set[type] = set()
        self._rebound: set[str] = set()
        self._constants: dict[str, Any] = dict(GLOBAL_GENERATORS)
        self._constant_ids = {*map(id, GLOBAL_GENERATORS.values())}
        self._stack: list[_Visit] = []

    def run(self, encoded: Encoded) -> None:
        self.nodes += encoded["nodes"]
        self._constant_names = dict(encoded.get("constants", ()))
        self._incomplete = set(encoded.get("incomplete", ()))
        if self._root is not None:
            self._require_same_layers()
        # A node with nothing in its place waits, since another path to it may have something.
        paired, waiting = self._walk([(0, self._root, True)] if self.nodes else [], may_wait=True)
        unpaired, _ = self._walk(waiting[::-1], may_wait=False)
        self.order = unpaired + paired

    def _walk(self, stack: list[_Visit], may_wait: bool) -> tuple[list[int], list[_Visit]]:
        """Visit all that `stack` leads to. Returns the nodes that are done, and the visits that wait."""
        self._stack, done, waiting = stack, [], []
        while stack:
            index, live, is_own = stack.pop()
            if live is _DONE:
                done.append(index)
            elif index not in self._seen and not self._visit(index, live, is_own, may_wait):
                waiting.append((index, live, is_own))
        return done, waiting

    def is_kept(self, part: Part) -> bool:
        return type(part) is list and part[0] in self.kept

    def _require_same_layers(self) -> None:
        """Refuse another class at the root, or in the chain of wrappers that `env` links."""
        live, chain = self._root, {0}
        while True:
            name, _, _, attributes = self.nodes[self.at]
            kind = kind_of(type(live))
            if name != kind.name and name != LEFT:
                raise SnapshotError(f"is a {kind.name}, but the snapshot is of a {name}")
            live, part = kind.attributes(live).get("env"), attributes.get("env")
            if not kind_for(live).is_simulator or type(part) is not list or part[0] in chain:
                return
            self.at = part[0]
            chain.add(self.at)

    def _visit(self, index: int, live: Any, is_own: bool, may_wait: bool) -> bool:
        """Pair a node with `live`, or return False if that does not fit and the node may wait."""
        name, state, parts, attributes = self.nodes[index]
        self.at = index
        is_constant = index in self._constant_names and self._constant_names[index] in self._constants
        if is_constant:
            live = self._constants[self._constant_names[index]]
        kind = kind_for(live)
        fits = live is not None and (kind.name == name or name in _SPECIAL)
        if fits and name == "function":
            fits = is_same_function(live, state)
        if fits and index in self._incomplete and kind.form in CONTAINERS and name != LEFT:
            fits = len(kind.parts(live)) == len(parts)
        is_free = fits and id(live) not in self._taken and (is_constant or id(live) not in self._constant_ids)
        if may_wait and not is_free:
            return False

        self._seen.add(index)
        if name == LEFT or (index in self._incomplete and not fits):
            self.kept.add(index)
            self.live[index] = live
            return True
        if fits:
            self.live[index] = live
            if is_free and (
                is_constant or not index or (not kind.is_frozen and (is_own or not kind.is_data))
            ):
                self.writable[index] = live
                self._taken.add(id(live))
        self._stack.append((index, _DONE, False))
        if name in _SPECIAL:
            self._stack += [(part[0], None, False) for part in parts]
            return True
        kind = self.kinds[index] = kind if fits else self._find_kind(name)
        if attributes or kind.has_dict or kind.slots:
            self._push_attributes(index, kind, live if fits else None)
        if type(parts) is list and parts:
            now = kind.parts(live) if fits else ()
            if kind.form is Form.DICT:
                now = _values_by_key(parts[: state["keys"]], now)
            is_own = is_own and kind.form in (Form.NATIVE, Form.FUNCTION)
            self._stack += [
                (parts[at][0], now[at] if at < len(now) else None, is_own)
                for at in range(len(parts) - 1, -1, -1)
                if type(parts[at]) is list
            ]
        return True

    def _push_attributes(self, index: int, kind: Kind, live: Any) -> None:
        if kind.cls not in self._classes:
            self._classes.add(kind.cls)
            self.finder.note(kind.cls)
            uses = uses_of(kind.cls)
            self._rebound |= uses.rebound
            self._constants |= uses.constants
            self._constant_ids |= uses.constant_names.keys()
        now = self.attributes[index] = (
            {} if live is None else kind.attributes(live, () if index else self._skip)
        )
        is_own, rebound = index in self.writable, self._rebound
        self._stack += [
            (part[0], now.get(name), is_own and name not in rebound)
            for name, part in reversed(self.nodes[index][3].items())
            if type(part) is list
        ]

    def _find_kind(self, name: str) -> Kind:
        cls = self.finder.find(name)
        if not isinstance(cls, type) or kind_of(cls).form in (Form.CODE, Form.LEFT_OUT, Form.OPAQUE):
            raise SnapshotError(f"was a {name}, which gymbal cannot make")
        return kind_of(cls)


def _values_by_key(keys: list[Part], now: Any) -> list[Any]:
    """The live counterparts of a dict's parts: none for keys, and values by key, or else by position."""
    live_keys, values = now[: len(now) // 2], now[len(now) // 2 :]
    by_key = dict(zip(live_keys, values, strict=True))
    by_position = dict(enumerate(values))
    return [None] * len(keys) + [
        by_position.get(at) if type(key) is list else by_key.get(key) for at, key in enumerate(keys)
    ]
