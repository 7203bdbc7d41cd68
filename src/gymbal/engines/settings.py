"""The log of `set_attr` calls, from which a new simulator gets what the one before it had."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_any
from gymbal.batch.faults import WorkerLostError
from gymbal.core.errors import SimulatorError, UsageError

Rpc: TypeAlias = Callable[[str, tuple[Any, ...], Array], object]
"""A batch's `rpc_validated`."""


@dataclass(eq=False)
class _Value:
    """The value of one call of `set_attr`. As an object of its own, it is one entry of an array."""

    value: Any


class Settings:
    """The latest value of each name in each world, and the worlds whose new simulators still lack it."""

    def __init__(self, num_envs: int) -> None:
        self._num_envs = num_envs
        self._values: dict[str, Array] = {}
        """For each name, the latest set last: a `_Value` or None for each world."""
        self._lacking: dict[str, Array] = {}

    def record(self, name: str, value: Any, where: Array) -> None:
        for other, values in self._values.items():
            if other.startswith(f"{name}."):  # it was set on the object that this call has replaced
                values[where] = None
        self._values[name] = self._values.pop(name) if name in self._values else np.full(self._num_envs, None)
        try:
            kept = copy.deepcopy(value)  # the caller may change an object, and set it for another world
        except Exception:  # an open file, say, which only a simulator in this process can have been given
            kept = copy_containers(value)
        self._values[name][where] = _Value(kept)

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

    def _restore(self, rpc: Rpc, name: str, worlds: Array) -> Array:
        values = self._values[name]
        restored: Array = worlds & values.astype(bool)
        for entry in dict.fromkeys(values[restored]):
            holders = restored & (values == entry)
            try:
                # The name was checked when it was first set. A new simulator may get it only in a reset.
                rpc("set_attr", (name, entry.value, True), holders)
            except UsageError as error:
                problem = f"its new simulator refused set_attr({name!r}): {error}"
                raise SimulatorError(problem, int(holders.argmax())) from error
        self._lacking[name] = self._lacking[name] & ~worlds
        if not has_any(self._lacking[name]):
            del self._lacking[name]
        return restored
