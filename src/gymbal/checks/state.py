"""The data that a simulator holds, by name, so that a finding can say where its state is."""

from __future__ import annotations

import inspect
import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from gymbal.checks.generators import digest, is_generator, parts_of
from gymbal.core.wrapper import Wrapper

_MOST_OBJECTS = 20_000
_VALUES = (int, float, str, bytes, set, deque, np.ndarray, np.generic, type(None))
_PLAIN_DATA = (*_VALUES, list, dict, tuple)


class Datum(NamedTuple):
    """One value that a simulator holds."""

    name: str
    """Where it is, such as `the attribute Walk.wind`."""
    content: bytes | None


def shared_state(cls: type) -> dict[str, bytes | None]:
    """The data that all instances of a class share: its attributes, and what its methods refer to."""
    state: dict[str, bytes | None] = {}
    for owner in cls.__mro__:
        for name, value in vars(owner).items():
            if inspect.isfunction(value):
                state.update(_referred_to(value))
            elif not name.startswith("__") and (isinstance(value, _PLAIN_DATA) or is_generator(value)):
                state[f"the class attribute {owner.__name__}.{name}"] = _content(value)
    return state


def reachable_state(root: object) -> dict[str, Datum]:
    """The data that the simulators and wrappers in `root` hold or share, by their paths from it."""
    state: dict[str, Datum] = {}
    queue, visited = [("", "", root)], set[int]()
    for path, name, value in islice(queue, _MOST_OBJECTS):
        if isinstance(value, _VALUES) or is_generator(value):
            state[path] = Datum(name, _content(value))
        elif inspect.isfunction(value):
            state.update({path + each: Datum(name and each, x) for each, x in _referred_to(value)})
        elif id(value) not in visited and not isinstance(value, spaces.Space):
            visited.add(id(value))
            cls, is_container = type(value), isinstance(value, dict | list | tuple)
            is_users = not (is_container or cls.__module__.startswith("gymbal."))
            if is_users and id(cls) not in visited:
                visited.add(id(cls))
                state.update({each: Datum(each, x) for each, x in shared_state(cls).items()})
            for part, child in parts_of(value):
                # A wrapper inherits the counters of its calls, which are no state of its worlds.
                is_own = is_users and not (isinstance(value, Wrapper) and _is_inherited(part))
                own_name = f"the attribute {cls.__name__}{part}" if is_own else ""
                queue.append((path + part, name if is_container else own_name, child))
    return {path: datum for path, datum in state.items() if datum.name}


def _is_inherited(part: str) -> bool:
    return hasattr(Wrapper, part.removeprefix("."))


def _referred_to(function: Any) -> Iterator[tuple[str, bytes | None]]:
    """The data in the globals and the closure that a function uses."""
    if (function.__module__ or "").startswith("gymbal."):
        return
    with suppress(ValueError):  # a variable of its closure has no value yet
        used = inspect.getclosurevars(function)
        for kind, variables in ("the global", used.globals), ("the closure variable", used.nonlocals):
            for name, value in variables.items():
                if not (callable(value) or inspect.ismodule(value)):
                    yield f"{kind} {name}", _content(value)


def _content(value: object) -> bytes | None:
    """A value as bytes, for comparing. Returns None if it holds more than data."""
    with suppress(Exception):
        return digest(value) if is_generator(value) else pickle.dumps(value)
    return None
