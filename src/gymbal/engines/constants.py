"""Copying simulators' class attributes and module constants from the caller to its workers.

A worker imports a simulator afresh, so it would not see `Moon.gravity = 1.5` or `moon.GRAVITY = 1.5`. The
caller cannot know which class a factory or an id will build. So it copies the plain data of every loaded
module that may belong to a simulator, and a worker applies each module's part when it imports that module.
"""

from __future__ import annotations

import inspect
import math
import pickle
import site
import sys
import sysconfig
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gymbal.compiled.simulator import Simulator

_SCALARS = (type(None), bool, int, float, complex, range, type(Path()))
_MOST_BYTES_ELSEWHERE = 2**20
"""The largest value that is copied from a module with no simulator in it, where it may be a data set."""


class ModuleConstants(NamedTuple):
    """The plain data of one module."""

    root: str
    """The folder from which it was imported."""
    values: bytes
    """A pickled dict. Each key is the path to a value, such as `("GRAVITY",)` or `("Moon", "gravity")`."""


def collect_constants() -> dict[str, ModuleConstants]:
    """The constants of the modules that have simulators, and of all the user's own, by module name."""
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    homes, collected = set(_simulator_modules()) - sys.stdlib_module_names, {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not isinstance(file, str) or name == "__main__" or vars(module).get("__name__") != name:
            continue  # what `__main__` defines is sent whole, by cloudpickle
        if name in homes or not file.startswith(installed):
            limit = math.inf if name in homes else _MOST_BYTES_ELSEWHERE
            values = {path: value for path, value in _public_values(module) if _fits(value, limit)}
            if values:
                collected[name] = ModuleConstants(_import_root(module), pickle.dumps(values))
    return collected


class ConstantsHook:
    """A worker's import hook, which gives each module the caller's constants as soon as it has run."""

    def __init__(self, constants: dict[str, ModuleConstants]) -> None:
        self._constants = constants

    def apply_to_loaded(self) -> None:
        for name in self._constants.keys() & sys.modules.keys():
            self._apply(sys.modules[name])

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self._constants:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if self._is_other(finder))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_apply(module: ModuleType) -> None:
                run(module)
                self._apply(module)

            spec.loader.exec_module = run_and_apply  # type: ignore[method-assign]
        return spec

    @staticmethod
    def _is_other(finder: object) -> bool:
        return hasattr(finder, "find_spec") and not isinstance(finder, ConstantsHook)

    def _apply(self, module: ModuleType) -> None:
        if (constants := self._constants.get(module.__name__)) is None:
            return
        has_moved, updated = _import_root(module) != constants.root, set()
        for (*classes, name), value in pickle.loads(constants.values).items():
            owner: Any = module
            for inner in classes:
                owner = getattr(owner, inner, None)
            # On another machine, a path that the module derived from its own file must stay this machine's.
            is_foreign = (
                has_moved and isinstance(value, str | PurePath) and str(value).startswith(constants.root)
            )
            if owner is None or is_foreign:
                continue
            current = vars(owner).get(name)
            if id(current) not in updated and _update_in_place(current, value):
                updated.add(id(current))
            else:
                with suppress(AttributeError, TypeError):  # then the caller cannot have set it either
                    setattr(owner, name, value)


def _update_in_place(current: Any, value: Any) -> bool:
    """Make a container equal to `value`, if that can be done. A default argument may refer to it too."""
    if type(current) is not type(value):
        return False
    if type(value) is list:
        current[:] = value
    elif type(value) in (dict, OrderedDict, defaultdict, set):
        current.clear()
        current.update(value)
    elif _is_record(value):
        vars(current).update(vars(value))
    elif type(value) is np.ndarray and (current.shape, current.dtype) == (value.shape, value.dtype):
        if not (current.flags.writeable and current.flags.owndata):
            return False
        current[...] = value
    else:
        return False
    return True


def _simulator_modules() -> Iterator[str]:
    """The modules of all classes with `step` and `reset` and of their bases, and of compiled simulators."""
    classes: list[type] = [object]
    visited = set()
    while classes:
        subclasses: list[type] = type.__subclasses__(classes.pop())
        for cls in subclasses:
            if id(cls) not in visited:
                visited.add(id(cls))
                classes.append(cls)
                bases = cls.__mro__
                if all(any(method in vars(base) for base in bases) for method in ("step", "reset")):
                    yield from (str(base.__module__) for base in bases)
    for name, module in list(sys.modules.items()):
        for value in list(vars(module).values()) if isinstance(module, ModuleType) else ():
            if type(value) is Simulator:
                yield name
                yield from (part.__module__ for part in vars(value).values() if inspect.isfunction(part))


def _public_values(owner: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A module's upper-case constants, and the public attributes of the classes that it defines."""
    module = owner.__module__ if path else owner.__name__
    for name, value in list(vars(owner).items()):
        if issubclass(type(value), type):
            if (value.__module__, value.__qualname__) == (module, ".".join((*path, name))):
                yield from _public_values(value, (*path, name))
        elif isinstance(name, str) and not name.startswith("_") and (path or name.isupper()):
            yield (*path, name), value


def _fits(value: Any, limit: float) -> bool:
    """Whether the value is plain data, of about `limit` bytes at most."""
    parts, visited, size = [value], set(), 0
    while parts and size <= limit:
        kind = type(part := parts.pop())
        size += 8
        if kind in (str, bytes):
            size += len(part)
        elif (kind is np.ndarray or issubclass(kind, np.generic)) and not part.dtype.hasobject:
            size += part.nbytes
        elif kind in _SCALARS or issubclass(kind, np.dtype) or id(part) in visited:
            continue
        elif (inner := _parts_of(part)) is None:
            return False
        else:
            visited.add(id(part))
            parts += inner
    return size <= limit


def _parts_of(value: Any) -> list[Any] | None:
    """What a container or a record holds, or None if `value` is neither. A class stands for its name."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset):
        return list(value)
    if kind in (dict, OrderedDict, defaultdict):
        return [*value, *value.values(), getattr(value, "default_factory", None)]
    if issubclass(kind, type):
        home = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
        return [] if home and vars(home).get(value.__qualname__) is value else None
    if issubclass(kind, Enum):
        return [kind]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return [kind, *value]
    return [kind, *vars(value).values()] if _is_record(value) else None


def _is_record(value: Any) -> bool:
    kind = type(value)
    return kind is SimpleNamespace or (is_dataclass(kind) and hasattr(value, "__dict__"))


def _import_root(module: ModuleType) -> str:
    file = Path(vars(module).get("__file__") or "")
    depth = module.__name__.count(".") + (file.stem == "__init__")
    return str(file.parents[depth]) if depth < len(file.parents) else str(file)
