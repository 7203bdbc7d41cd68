"""Compiling a plain function together with the plain functions that it calls.

Numba's disk cache notices an edit only in the file of the outermost function. So every function is
compiled as a copy whose name holds a digest of all that it reaches: code, constants and other functions.
"""

from __future__ import annotations

import builtins
import hashlib
import marshal
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np

_KNOWN_TO_NUMBA = frozenset({*sys.stdlib_module_names, "numpy", "numba"}) - {"__main__"}


def digest(*values: Any) -> str:
    hasher = hashlib.sha256()
    for part in _describe(values, (), set()):
        hasher.update(part if isinstance(part, bytes) else part.encode())
        hasher.update(b"\0")
    return hasher.hexdigest()[:24]


class Cloner:
    """`tag` goes into the name of each copy."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._clones: dict[FunctionType, Any] = {}

    def compile(self, function: FunctionType, **options: Any) -> Any:
        scope = {"__name__": __name__, "__builtins__": builtins}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
        copy.__qualname__ = f"{function.__name__}_{self._tag}_{len(self._clones)}"
        self._clones[function] = compiled = numba.njit(error_model="numpy", **options)(copy)
        names = _names(function.__code__)
        scope.update({name: self._adopt(value, names) for name, value in _used(function.__globals__, names)})
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._adopt(original.cell_contents, names)
        return compiled

    def _adopt(self, value: Any, names: tuple[str, ...]) -> Any:
        if function := _plain_function(value):
            return self._clones.get(function) or self.compile(
                function, forceinline=True, no_cpython_wrapper=True
            )
        if _is_plain_module(value):
            # Of `helpers.drag(x)`, the code holds only the names. Each is looked up once, so cycles end.
            module = ModuleType(value.__name__)
            for name, part in _used(vars(value), names):
                setattr(module, name, self._adopt(part, tuple(other for other in names if other != name)))
            return module
        return value


def _plain_function(value: Any) -> FunctionType | None:
    function = value.py_func if numba.extending.is_jitted(value) else value
    is_plain = isinstance(function, FunctionType) and not _is_known(function.__module__)
    return function if is_plain else None


def _is_plain_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and not _is_known(value.__name__)


def _is_known(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _KNOWN_TO_NUMBA


def _names(code: CodeType) -> tuple[str, ...]:
    inner = (
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)
    )
    return (*code.co_names, *inner)


def _used(scope: dict[str, Any], names: tuple[str, ...]) -> list[tuple[str, Any]]:
    return [(name, scope[name]) for name in dict.fromkeys(names) if name in scope]


def _describe(value: Any, names: tuple[str, ...], seen: set[FunctionType]) -> Iterator[str | bytes]:
    if function := _plain_function(value):
        yield from _describe(function.__code__, (), seen)
        if function not in seen:
            seen.add(function)
            names = _names(function.__code__)
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            yield from _describe(
                (_used(function.__globals__, names), cells, function.__defaults__), names, seen
            )
    elif _is_plain_module(value):
        for name, part in _used(vars(value), names):
            yield from _describe((name, part), tuple(other for other in names if other != name), seen)
    elif isinstance(value, CodeType):
        yield marshal.dumps((value.co_code, value.co_names, value.co_varnames, value.co_argcount), 0)
        yield from _describe(value.co_consts, (), seen)
    elif isinstance(value, tuple | list):
        yield f"{type(value).__name__} {getattr(value, '_fields', len(value))}"
        for part in value:
            yield from _describe(part, names, seen)
    elif isinstance(value, np.ndarray | np.generic):
        yield from (f"{value.dtype} {value.shape}", value.tobytes())
    elif isinstance(value, FunctionType):
        yield f"{value.__module__}.{value.__qualname__}"
    elif isinstance(value, type) and hasattr(value, "__members__"):
        yield repr(value.__members__)
    else:
        yield repr(value)
