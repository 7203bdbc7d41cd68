"""`Matching`: which live object each node of a snapshot is restored into."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from gymbal.core.errors import SnapshotError
from gymbal.state.graph import CODE, LEFT, SKIPPED, TABLE, VIEW, Node, Part, is_same_graph
from gymbal.state.kinds import CONTAINERS, Form, Kind, kind_for, kind_of
from gymbal.state.names import Finder, is_same_function
from gymbal.state.native import Encoded
from gymbal.state.saving import get_state
from gymbal.state.source_code import GLOBAL_GENERATORS, uses_of
from gymbal.state.tables import fingerprint
from gymbal.state.walk import walk

_SPECIAL = frozenset([CODE, LEFT, SKIPPED, TABLE, VIEW])


class Place(enum.Enum):
    """Where a live object is held, which tells whether it may be someone else's."""

    OWN = enum.auto()  # in an attribute that has had this one object from the start
    ENTRY = enum.auto()  # in a container, where data may be the caller's, as a kept observation is
    BORROWED = enum.auto()  # in or under an attribute that gets rebound, where any object may be


_Visit: TypeAlias = tuple[int, Any, Place | None]
"""A node, the live object in its place, and that place. Without a place, it marks that the node is done."""


class Matching:
    """The pairs of saved nodes and live objects, found by walking both graphs side by side.

    A live object of the right class is written into, since others may refer to it. A new one is made if
    another node has taken it, if it is a constant, or if its `Place` says that it may be someone else's.
    """

    def __init__(self, root: Any, skip: Collection[str], rebound: Collection[str], is_branch: bool) -> None:
        self._root, self.skip, self._is_branch = root, skip, is_branch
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
        self._rebound = set(rebound)
        self._constants: dict[str, Any] = dict(GLOBAL_GENERATORS)
        self._constant_ids = {*map(id, GLOBAL_GENERATORS.values())}

    def run(self, encoded: Encoded) -> None:
        self.nodes += encoded["nodes"]
        self._constant_names = dict(encoded.get("constants", ()))
        self._incomplete = set(encoded.get("incomplete", ()))
        if self._root is not None:
            self._require_same_layers()
        # A node with nothing to write into waits, since another path to it may have something.
        paired, waiting = self._walk([(0, self._root, Place.OWN)] if self.nodes else [], may_wait=True)
        unpaired, _ = self._walk(waiting[::-1], may_wait=False)
        self.order = unpaired + paired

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
            index, live, place = visit = stack.pop()
            if place is None:
                done.append(index)
            elif index not in self._seen and not self._visit(index, live, place, may_wait, stack):
                waiting.append(visit)
        return done, waiting

    def _visit(self, index: int, live: Any, place: Place, may_wait: bool, stack: list[_Visit]) -> bool:
        """Pair a node with `live`, and push what it holds. Returns False if the node waits instead."""
        name, state, parts, _ = self.nodes[index]
        self.at = index
        if is_constant := self._constant_names.get(index) in self._constants:
            live = self._constants[self._constant_names[index]]
        kind = kind_for(live)
        fits = live is not None and (kind.name == name or name in _SPECIAL)
        if fits and name == "function":
            fits = is_same_function(live, state)
        if fits and index in self._incomplete and kind.form in CONTAINERS and name != LEFT:
            fits = len(kind.parts(live)) == len(parts)
        is_free = fits and id(live) not in self._taken and (is_constant or id(live) not in self._constant_ids)
        is_writable = is_free and (is_constant or not index or self._may_write(index, kind, place))
        if may_wait and not (is_writable or (is_free and place is not Place.BORROWED)):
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
        stack.append((index, None, None))
        if name in _SPECIAL:
            stack += [(part[0], None, place) for part in parts]
            return True
        kind = self.kinds[index] = kind if fits else self._find_kind(name)
        if kind.has_dict or kind.slots:
            stack += self._visits_of_attributes(index, kind, live if fits else None, place)
        if type(parts) is list and parts:
            stack += _visits_of_parts(self.nodes[index], kind, kind.parts(live) if fits else (), place)
        return True

    def _may_write(self, index: int, kind: Kind, place: Place) -> bool:
        if kind.is_frozen or (kind.is_data and place is not Place.OWN):
            return False
        if place is not Place.BORROWED or kind.form not in (Form.OBJECT, Form.FUNCTION):
            return True
        # A copy of these would be incomplete, or would let the original close what both hold.
        return kind.is_simulator or index in self._incomplete or hasattr(kind.cls, "__del__")

    def _visits_of_attributes(self, index: int, kind: Kind, live: Any, place: Place) -> list[_Visit]:
        uses = uses_of(kind.cls)
        if kind.cls not in self._classes:
            self._classes.add(kind.cls)
            self.finder.note(kind.cls)
            self._rebound |= uses.rebound
            self._constants |= uses.constants
            self._constant_ids |= uses.constant_names.keys()
        now = {} if live is None else kind.attributes(live, () if index else self.skip)
        self.attributes[index] = now
        usual = Place.OWN if index in self.writable else Place.ENTRY if place is Place.OWN else place
        visits: list[_Visit] = []
        for name, part in reversed(self.nodes[index][3].items()):
            if type(part) is list:
                value = now.get(name)
                is_borrowed = name in self._rebound or (
                    self._is_branch and name in uses.given and self._would_change(value, part)
                )
                visits.append((part[0], value, Place.BORROWED if is_borrowed else usual))
        return visits

    def _would_change(self, given: Any, part: Part) -> bool:
        """Whether a branch would overwrite what a constructor was given, and other worlds may have too."""
        kind = kind_for(given)
        if not (kind.is_data or kind.form in (Form.OBJECT, Form.FUNCTION)) or part[0] in self._seen:
            return False
        name, state, _, _ = self.nodes[part[0]]
        if name == TABLE:
            return (found := fingerprint(given)) is None or found.digest != state[0]
        if any(inner.is_simulator for _, inner in walk(given)):  # so it belongs to this world
            return False
        nodes = get_state([given], "", episodes=False)["nodes"]
        return not is_same_graph(self.nodes, part, nodes, nodes[0][2][0])

    def _find_kind(self, name: str) -> Kind:
        cls = self.finder.find(name)
        if not isinstance(cls, type) or kind_of(cls).form in (Form.CODE, Form.LEFT_OUT, Form.OPAQUE):
            raise SnapshotError(f"was a {name}, which gymbal cannot make")
        return kind_of(cls)


def _visits_of_parts(node: Node, kind: Kind, now: Sequence[Any], place: Place) -> list[_Visit]:
    _, state, parts, _ = node
    if kind.form is Form.DICT:
        now = _values_by_key(parts[: state["keys"]], now)
    if place is Place.OWN and kind.form not in (Form.NATIVE, Form.FUNCTION):
        place = Place.ENTRY
    return [
        (parts[at][0], now[at] if at < len(now) else None, place)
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
