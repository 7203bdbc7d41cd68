"""The names of classes and functions in a snapshot, and the only way back from a name to code."""

from __future__ import annotations

import inspect
import sys
import types
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TypeAlias

from gymbal.core.errors import SnapshotError
from gymbal.state.kinds import BUILTIN, Form, is_standard, kind_for, kind_of, package_of, qualified
from gymbal.state.native import find_native
from gymbal.state.source_code import codes_in, functions_in, uses_of
from gymbal.state.walk import parts_of, walk

_Source: TypeAlias = tuple[types.CodeType, dict[str, Any]]

_LARGE_PACKAGES = frozenset(["gymbal", "jax", "numba", "numpy", "pandas", "scipy", "torch"])
"""Their code is found by its name alone, since a search of it would take seconds."""

SAVED_SOURCES: dict[str, _Source] = {}
"""The code and globals of each inner function that this process has saved, which may be gone since."""


def code_name(code: Any) -> str | None:
    """The name of a class, a module or a function. Returns None for a callable that has none."""
    if isinstance(code, type):
        return kind_of(code).name
    if isinstance(code, types.ModuleType):
        return qualified(code.__name__, "")
    if isinstance(code, types.FunctionType) and not is_global(code):
        return _inner_name(code.__code__, code.__globals__)
    name = getattr(code, "__qualname__", None) or getattr(code, "__name__", None)
    return qualified(getattr(code, "__module__", None) or type(code).__module__, name) if name else None


def is_global(function: types.FunctionType) -> bool:
    """Whether a function was defined at the top of a module or class, and so belongs to no world."""
    if "<" not in function.__code__.co_qualname:
        return True
    return _defined_as(function.__module__, function.__qualname__) is function  # by a decorator


def _defined_as(module: str, path: str) -> Any:
    """What an imported module has at a dotted path, found without running any code."""
    found: Any = sys.modules.get(module)
    for step in filter(None, path.split(".")):
        found = inspect.getattr_static(found, step, None)
    return found.__func__ if isinstance(found, staticmethod) else found


def _inner_name(code: types.CodeType, scope: dict[str, Any]) -> str:
    """The name of a lambda or an inner function. A checksum tells the lambdas of one function apart."""
    checksum = 0
    for part in codes_in(code):
        constants = [each for each in part.co_consts if not isinstance(each, types.CodeType)]
        constants = [sorted(map(repr, each)) if type(each) is frozenset else each for each in constants]
        text = repr((constants, part.co_names, part.co_freevars))
        checksum = zlib.crc32(part.co_code + text.encode(), checksum)
    return f"{qualified(scope.get('__name__'), code.co_qualname)}#{checksum:08x}"


class Finder:
    """The classes and functions that a snapshot may name: the simulator's own.

    Those are what its live graph holds, what the code of that mentions, and what the packages of all these
    define. Python's own library counts only where it is mentioned. Nothing is ever imported.
    Without a `root`, they are the classes of any imported package.
    """

    def __init__(self, root: Any, leave: Collection[Any]) -> None:
        self._root = root
        self._known: dict[str, Any] = dict(BUILTIN)
        self._packages = {"__main__"}
        self._unsearched = iter(()) if root is None else _own_code(root, leave, self._packages)

    def note(self, cls: type) -> None:
        """Take note of a class in the live graph, which may save the search of all of it."""
        self._known.setdefault(kind_of(cls).name, cls)
        self._packages.update(package_of(base.__module__) for base in cls.__mro__)

    def find(self, name: str) -> Any:
        found = self._known.get(name) or self._look_up(name)
        if found is None:
            found = next((code for each, code in self._search() if each == name), None) or self._look_up(name)
        if found is None and self._root is None:
            raise SnapshotError(f"is of {name}, which is no class at the top of an imported module")
        if found is None:
            raise SnapshotError(
                f"was of {name}, which is not imported, or is none of the simulator's own classes and "
                "functions. If the simulator imports it late, reset it once before the restore"
            )
        self._known[name] = found
        return found

    def find_inner(self, name: str) -> _Source | None:
        """The code and the globals of a lambda or an inner function."""
        searched = (code for _, code in self._search())
        for member in chain([*self._known.values()], self._around(name), searched, self._around(name)):
            for function in functions_in(member):
                for code in codes_in(function.__code__):
                    if code.co_qualname in name and _inner_name(code, function.__globals__) == name:
                        return code, function.__globals__
        return None

    def _around(self, name: str) -> Iterator[Any]:
        """What may hold an inner function in its module: the function around it, a global, or its entry."""
        yield self._look_up(name.partition(".<")[0])
        module = name.partition(":")[0]
        if package_of(module) in self._packages and not is_standard(module):
            for value in list(getattr(sys.modules.get(module), "__dict__", {}).values()):
                yield from kind_for(value).parts(value) if type(value) in (list, tuple, dict) else [value]

    def _search(self) -> Iterator[tuple[str, Any]]:
        for name, code in self._unsearched:
            yield name, self._known.setdefault(name, code)

    def _look_up(self, name: str) -> Any:
        module, _, path = name.partition(":")
        found = None if is_standard(module) else _defined_as(module, path)
        if not _is_code(found) or code_name(found) != name:
            return None
        if isinstance(found, type) and (self._root is None or find_native(found) is not None):
            return None if hasattr(found, "__del__") and not kind_of(found).native.is_immutable else found
        return found if self._root is not None and package_of(module) in self._packages else None


def require_known_code(value: Any, name: str, root: Any, leave: Collection[Any]) -> None:
    """Refuse a function in `value` that a restore could not find in `root` without `leave`."""
    functions = [obj for obj, kind in walk(value, (), [root]) if kind.form is Form.FUNCTION]
    finder = Finder(root, leave)
    for _, kind in walk(root, (), leave) if functions else ():
        finder.note(kind.cls)
    for obj in functions:
        text = str(code_name(obj))
        with suppress(SnapshotError):
            if finder.find_inner(text) if "#" in text else finder.find(text):
                continue
        raise SnapshotError(
            f"cannot save {name}: `set_attr` gave it {text.partition('#')[0]}, which a restore could not "
            "find. Define that at the top of a module of the simulator's package (for workers, not in the "
            "main script), or set plain data, such as its name, or call `snapshot(episodes=False)`"
        )


def _own_code(root: Any, leave: Collection[Any], packages: set[str]) -> Iterator[tuple[str, Any]]:
    """The code that the graph of `root` holds or mentions, by name. Its packages are added to `packages`."""
    queue = [each for obj, kind in walk(root, (), leave) for each in (obj, kind.cls) if _is_code(each)]
    own, seen = packages | {package_of(getattr(each, "__module__", None)) for each in queue}, set()
    own -= _LARGE_PACKAGES
    for code in queue:
        if (name := code_name(code)) and name not in seen:
            seen.add(name)
            packages.add(package := package_of(name.partition(":")[0]))
            if package in own and not is_standard(package) and isinstance(code, type | types.FunctionType):
                queue += filter(_is_code, _mentioned_by(code))
                packages |= uses_of(code).imports
            yield name, code


def _mentioned_by(owner: type | types.FunctionType) -> Iterator[Any]:
    uses = uses_of(owner)
    yield from uses.values.values()
    if isinstance(owner, type):
        yield from owner.__bases__
        yield from (function for member in vars(owner).values() for function in functions_in(member))
    cells = getattr(owner, "__closure__", None) or ()
    for holder in (*uses.constants.values(), *cells):
        kind = kind_for(holder)
        yield from (kind.cls, *parts_of(holder, kind), *kind.attributes(holder).values())


def _is_code(value: Any) -> bool:
    return kind_for(value).form in (Form.CODE, Form.FUNCTION)
