"""The record of what `set_attr` has set on one simulator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

from gymbal._utils.copying import copy_containers
from gymbal._utils.mujoco import change_models
from gymbal.core.errors import SnapshotError
from gymbal.sources._common.attributes import MISSING, find_attribute, find_holder
from gymbal.sources._common.introspection import layers_of
from gymbal.state import Encoded, decode, encode
from gymbal.state.names import require_known_code


class SetAttrLog:
    """The values that `set_attr` gave one simulator, by dotted name, the latest last.

    A snapshot of the simulator's attributes misses those in a physics engine, and those that the
    simulator's own `gymbal_get_state` leaves out. So a restore first sets them all again.
    """

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._originals: dict[str, Any] = {}
        """What each name held before it was first set, for a snapshot that was taken before that."""
        self.unshared = set[str]()
        """The names whose holder no other world has. To find that out takes a look at every world."""

    def set(self, env: Any, holder: Any, name: str, value: Any) -> None:
        last = name.rpartition(".")[2]
        if name not in self._originals:
            with suppress(Exception):  # it may be new, or a property that cannot be read yet
                self._originals[name] = copy_containers(getattr(holder, last))
            self._originals.setdefault(name, MISSING)
        _assign(env, holder, name, copy_containers(value))
        self._values.pop(name, None)
        self._values[name] = copy_containers(value)

    def require_known_code(self, adapter: Any) -> None:
        """Refuse a function that was set, if a restore into a new copy of the simulator could not find it."""
        built_with = set(map(id, self._originals.values()))
        new = {name: value for name, value in self._values.items() if id(value) not in built_with}
        for name, value in new.items():
            live = find_attribute(adapter.env, name, None)  # whose containers are copies
            if live is value or not callable(value):
                require_known_code(value, name, adapter, [*new.values(), live])

    def get_state(self) -> Encoded:
        """Each name with its value. Other values than plain data are left to the simulator's own state."""
        entries: list[list[Encoded]] = []
        for name, value in self._values.items():
            entries.append([name])
            with suppress(SnapshotError):
                entries[-1].append(encode(value, name))
        return entries

    def prepare_state(self, state: Encoded, env: Any, unwrapped: Any) -> Callable[[], None]:
        """Returns a function that sets the saved values on `env`, and takes back all others."""
        names = {name for name, *_ in state}
        for name in names:
            _require_own_part(env, name)
        saved = {name: decode(value[0]) for name, *value in state if value}

        def write() -> None:
            for name in [name for name in reversed(self._values) if name not in names]:
                self._take_back(env, name)
            for name, value in saved.items():
                if (holder := find_holder(env, name)) is MISSING:
                    holder = find_attribute(env, path) if (path := name.rpartition(".")[0]) else unwrapped
                if holder is not MISSING and holder is not None:  # else it was part of an episode
                    self.set(env, holder, name, value)

        return write

    def _take_back(self, env: Any, name: str) -> None:
        del self._values[name]
        holder = find_holder(env, name)
        original, last = self._originals.pop(name), name.rpartition(".")[2]
        if original is MISSING:
            getattr(holder, "__dict__", {}).pop(last, None)
        elif holder is not MISSING:
            _assign(env, holder, name, original)


def _assign(env: Any, holder: Any, name: str, value: Any) -> None:
    """Set the last part of `name` on `holder`, and update the constants of any MuJoCo model on the way."""
    *path, last = name.split(".")

    def on_the_way() -> Iterator[Any]:
        yield from layers_of(env)
        for part in accumulate(path, find_attribute, initial=env):
            if part is not env:
                yield from (part, find_attribute(part, "model", None))

    change_models(on_the_way(), partial(setattr, holder, last, value))


def _require_own_part(env: Any, name: str) -> None:
    """Refuse a name that leads out of the simulator, since a file may have chosen it."""
    for part in name.split("."):
        if part.startswith("__") or inspect.ismodule(env) or inspect.isclass(env) or inspect.isframe(env):
            raise SnapshotError(f"the snapshot sets {name!r}, which is no part of one world's simulator")
        with suppress(Exception):
            env = find_attribute(env, part)
