"""The names of classes and functions in a snapshot, and the only way back from a name to code."""

from __future__ import annotations

import inspect
import sys
import types
import zlib
from collections.abc import Collection
from functools import cached_property
from typing import Any

from gymbal.core.errors import SnapshotError
from gymbal.state.kinds import BUILTIN, Form, is_standard, kind_of, package_of, qualified
from gymbal.state.native import find_native
from gymbal.state.source_code import codes_in, functions_in, uses_of
from gymbal.state.walk import walk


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


def is_same_function(live: Any, name: str) -> bool:
    """Whether `live` has that name. Its checksum differs after an edit, or under another Python."""
    return str(code_name(live)).partition("#")[0] == name.partition("#")[0]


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
    constants = [each for each in code.co_consts if not isinstance(each, types.CodeType | frozenset)]
    checksum = zlib.crc32(code.co_code + repr((constants, code.co_names, code.co_freevars)).encode())
    return f"{qualified(scope.get('__name__'), code.co_qualname)}#{checksum:08x}"


class Finder:
    """The classes and functions that a snapshot may name: the simulator's own.

    Those are what its live graph holds, what the code of that mentions, and what the packages of all these
    define. Python's own library counts only where it is mentioned. Nothing is ever imported.
    Without a `root`, they are the classes of any imported package.
    """

    def __init__(self, root: Any, skip: Collection[str]) -> None:
        self._root, self._skip = root, skip
        self._known: dict[str, Any] = dict(BUILTIN)
        self._packages = {"__main__"}
        self._inner: dict[str, tuple[types.CodeType, dict[str, Any]]] = {}

    def note(self, cls: type) -> None:
        """Take note of a class in the live graph, which may save the search of all of it."""
        self._known.setdefault(kind_of(cls).name, cls)
        self._packages.update(package_of(base.__module__) for base in cls.__mro__)

    def find(self, name: str) -> Any:
        found = self._known.get(name) or self._look_up(name)
        if found is None and self._root is not None:
            found = self._searched.get(name) or self._look_up(name)
        if found is None and self._root is None:
            raise SnapshotError(f"is of {name}, which is no class at the top of an imported module")
        if found is None:
            raise SnapshotError(
                f"was of {name}, which is not imported, or is none of the simulator's own classes and "
                "functions. If the simulator imports it late, reset it once before the restore"
            )
        self._known[name] = found
        return found

    def find_inner(self, name: str) -> tuple[types.CodeType, dict[str, Any]] | None:
        """The code and the globals of a lambda or an inner function."""
        if name not in self._inner and self._root is not None:
            for function in self._searched.values():
                self._note_inner(function)
            self._note_inner(self._look_up(name.partition(".<")[0]))
        return self._inner.get(name)

    def _note_inner(self, member: Any) -> None:
        for function in functions_in(member):
            for code in codes_in(function.__code__):
                self._inner[_inner_name(code, function.__globals__)] = code, function.__globals__

    def _look_up(self, name: str) -> Any:
        module, _, path = name.partition(":")
        found = None if is_standard(module) else _defined_as(module, path)
        if kind_of(type(found)).form not in (Form.CODE, Form.FUNCTION) or code_name(found) != name:
            return None
        if isinstance(found, type) and (self._root is None or find_native(found) is not None):
            return None if hasattr(found, "__del__") else found
        return found if package_of(module) in self._packages else None

    @cached_property
    def _searched(self) -> dict[str, Any]:
        """All the code that the live graph holds or mentions, by name."""
        queue = [each for obj, kind in walk(self._root, self._skip) for each in (obj, kind.cls)]
        queue = [each for each in queue if kind_of(type(each)).form in (Form.CODE, Form.FUNCTION)]
        own = {package_of(getattr(each, "__module__", None)) for each in queue} | self._packages
        found: dict[str, Any] = {}
        for each in queue:
            is_code = kind_of(type(each)).form in (Form.CODE, Form.FUNCTION)
            if not is_code or not (name := code_name(each)) or name in found:
                continue
            found[name], package = each, package_of(name.partition(":")[0])
            self._packages.add(package)
            if package in own and not is_standard(package) and isinstance(each, type | types.FunctionType):
                queue += _mentioned_by(each)
                self._packages |= uses_of(each).imports
        return found


def _mentioned_by(owner: type | types.FunctionType) -> list[Any]:
    uses = uses_of(owner)
    values = [*uses.values.values(), *uses.constants.values(), *map(type, uses.constants.values())]
    if isinstance(owner, type):
        return [*values, *owner.__bases__, *(f for each in vars(owner).values() for f in functions_in(each))]
    cells = (kind_of(types.CellType).attributes(cell) for cell in owner.__closure__ or ())
    return [*values, *(value for cell in cells for value in cell.values())]
