"""The log of `set_attr` calls, from which a new simulator gets what the one before it had.

Every batch keeps one, since its snapshot may be restored into a batch that replaces simulators. It outlives
a crashed worker, unlike a simulator's own `SetAttrLog`, which can also take a value back.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from operator import is_
from typing import Any, TypeAlias

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.faults import WorkerLostError
from gymbal.core.errors import SimulatorError, SnapshotError, UsageError
from gymbal.core.world_state import WorldState
from gymbal.state import Encoded, decode, encode

Rpc: TypeAlias = Callable[[str, tuple[Any, ...], Array], list[Any]]
"""A batch's `rpc_validated`."""

_SET, _LACKING = "batch.set.", "batch.lacks."
_PLAIN = (type(None), bool, int, float, str, bytes)
_UNKNOWN = object()
"""A value that is no plain data, in a batch that needs only to know that it was set."""


@dataclass(eq=False)
class _Value:
    """The value of one call of `set_attr`. As an object of its own, it is one entry of an array."""

    value: Any
    is_own: bool = False
    """It was one world's value under `each=True`."""

    def encode(self, name: str) -> Encoded:
        value = {"value": encode(self.value, name)} if _is_plain(self.value) else {}
        return {"is_own": self.is_own, **value}


class Settings:
    """The latest value of each name in each world, and the worlds whose new simulators still lack it."""

    def __init__(self, num_envs: int) -> None:
        self._num_envs = num_envs
        self.copies_objects = False
        """It keeps a copy of each whole value, and not only of its containers, to set on new simulators."""
        self._values: dict[str, Array] = {}
        """For each name, the latest set last: a `_Value` or None for each world."""
        self._lacking: dict[str, Array] = {}

    def record(self, name: str, value: Any, where: Array) -> None:
        self._replace(name, where)[where] = self._keep(value)

    def record_each(self, name: str, values: list[Any], where: Array) -> None:
        worlds = where.nonzero()[0].tolist()
        self._replace(name, where)[worlds] = [self._keep(values[world], True) for world in worlds]

    def get_state(self) -> WorldState:
        """The value of each name in each world, and the worlds that lack it."""
        state: WorldState = {}
        for name, values in self._values.items():
            saved = {entry: entry and entry.encode(name) for entry in set(values)}
            state[_SET + name] = [saved[entry] for entry in values]
        return state | {_LACKING + name: worlds.copy() for name, worlds in self._lacking.items()}

    def prepare_state(self, state: WorldState, where: Array, rpc: Rpc) -> Callable[[], None]:
        """Check a saved log. The function takes it for the worlds in `where`, once those are restored."""
        names = [key.removeprefix(_SET) for key in state if key.startswith(_SET)]
        for name in names:
            if any(part.startswith("__") for part in name.split(".")):  # a file may have chosen it
                raise SnapshotError(f"the snapshot sets {name!r}, which is no part of a simulator")

        def read() -> dict[str, Array]:
            return {name: self._read(name, state[_SET + name], where, rpc) for name in names}

        checked = None if self.copies_objects else read()  # objects are copied from the restored simulators

        def write() -> None:
            for name in self._values.keys() - names:
                self._values[name][where] = None
            for name, values in (read() if checked is None else checked).items():
                np.copyto(self._column(name), values, where=where)
            lacking = {
                name: np.where(where, state.get(_LACKING + name, False), self._lacking.get(name, False))
                for name in self._values
                if name in self._lacking or _LACKING + name in state
            }
            self._lacking = {name: worlds for name, worlds in lacking.items() if has_any(worlds)}

        return write

    def mark_new(self, worlds: Array) -> None:
        """These worlds get new simulators."""
        if has_any(worlds):
            self._lacking = {name: worlds | self._lacking.get(name, False) for name in self._values}

    def restore_early(self, rpc: Rpc) -> None:
        """Set what new simulators lack. One that fails may need what a reset builds, so it stays lacking."""
        for name, worlds in list(self._lacking.items()):
            try:
                self._restore(rpc, name, worlds)
            except WorkerLostError:
                raise
            except SimulatorError:
                continue

    def restore_late(self, rpc: Rpc, where: Array) -> Array:
        """Set what the worlds in `where` still lack after their reset, and return a mask of those worlds."""
        restored = np.zeros_like(where)
        for name, worlds in list(self._lacking.items()):
            restored |= self._restore(rpc, name, worlds & where)
        return restored

    def _replace(self, name: str, where: Array) -> Array:
        """The values of a name, once the log has dropped what was set inside its old values."""
        for other, values in self._values.items():
            if other.startswith(f"{name}."):
                values[where] = None
        return self._column(name)

    def _column(self, name: str) -> Array:
        """The values of a name, which now counts as the latest set."""
        self._values[name] = self._values.pop(name) if name in self._values else np.full(self._num_envs, None)
        return self._values[name]

    def _keep(self, value: Any, is_own: bool = False) -> _Value:
        if self.copies_objects:  # the caller may change an object, and set it for another world
            with suppress(Exception):  # an open file, say, which only a simulator in this process can have
                return _Value(copy.deepcopy(value), is_own)
        return _Value(copy_containers(value), is_own)

    def _read(self, name: str, saved: list[Encoded], where: Array, rpc: Rpc) -> Array:
        """The saved values of a name, for the worlds in `where`. Those that shared one do so again."""
        if has_all(where) and all(map(is_, saved, repeat(saved[0]))):  # a planner's usual case
            return np.array([self._decode(name, saved[0], 0, rpc)])
        values, decoded = np.full(len(where), None), {}
        for world in np.flatnonzero(where).tolist():
            if id(saved[world]) not in decoded:
                decoded[id(saved[world])] = self._decode(name, saved[world], world, rpc)
            values[world] = decoded[id(saved[world])]
        return values

    def _decode(self, name: str, saved: Encoded, world: int, rpc: Rpc) -> _Value | None:
        """One saved value. One that is no plain data is read from the restored simulator of `world`."""
        if saved is None:
            return None
        if "value" in saved:
            return _Value(decode(saved["value"], name), saved["is_own"])
        if not self.copies_objects:
            return _Value(_UNKNOWN)
        try:
            return self._keep(rpc("get_attr", (name,), np.arange(self._num_envs) == world)[0])
        except UsageError:  # it lacks the name, or cannot send the value
            return None

    def _restore(self, rpc: Rpc, name: str, worlds: Array) -> Array:
        values = self._values[name]
        restored: Array = worlds & values.astype(bool)
        own = restored & [bool(entry and entry.is_own) for entry in values]
        calls = [
            ("set_attr", x.value, restored & (values == x)) for x in dict.fromkeys(values[restored & ~own])
        ]
        if has_any(own):
            calls.append(("set_each", [entry and entry.value for entry in values], own))
        for method, value, holders in calls:
            try:
                # The name was checked when it was first set. A new simulator may get it only in a reset.
                rpc(method, (name, value, True), holders)
            except UsageError as error:
                problem = f"its new simulator refused set_attr({name!r}): {error}"
                raise SimulatorError(problem, int(holders.argmax())) from error
        self._lacking[name] = self._lacking[name] & ~worlds
        if not has_any(self._lacking[name]):
            del self._lacking[name]
        return restored


def _is_plain(value: Any, depth: int = 16) -> bool:
    """Whether a value can be made again without any class of a simulator's."""
    if type(value) in (dict, list, tuple) and depth:
        return all(_is_plain(part, depth - 1) for part in (value.items() if type(value) is dict else value))
    is_numpy = type(value) is np.ndarray or isinstance(value, np.generic)
    return not value.dtype.hasobject if is_numpy else type(value) in _PLAIN
