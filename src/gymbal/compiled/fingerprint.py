"""A digest of all that a function reaches: code, constants and other functions."""

from __future__ import annotations

import hashlib
import marshal
import sys
from collections.abc import Iterator
from enum import Enum
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import numba
import numpy as np
from numba.core.typing.templates import builtin_registry

_KNOWN_TO_NUMBA = frozenset({*sys.stdlib_module_names, "numpy", "numba"}) - {"__main__"}
_TOLD_BY_REPR = (NoneType, EllipsisType, int, float, complex, str, bytes, slice, frozenset, Enum, np.dtype)
_OPAQUE = b"opaque"


def fingerprint(*values: Any) -> tuple[str, bool]:
    """The digest, and whether it is whole.

    It is not if the values reach something opaque, such as a jitclass, or may reach a global generator.
    Then the digest holds only within this process.
    """
    hasher, is_whole = hashlib.sha256(), True
    for part in _describe(values, (), set()):
        is_whole &= part is not _OPAQUE
        hasher.update(part if isinstance(part, bytes) else part.encode())
        hasher.update(b"\0")
    return hasher.hexdigest()[:24], is_whole


def plain_function(value: Any) -> FunctionType | None:
    """The user's Python that Numba would compile for `value`. One with an `@overload` is only a name."""
    function = value.py_func if numba.extending.is_jitted(value) else value
    if not isinstance(function, FunctionType) or _is_known(function.__module__):
        return None
    return None if any(value is named for named, _ in builtin_registry.globals) else function


def jit_settings(value: Any) -> tuple[dict[str, Any], list[Any]]:
    """The options and the explicit signatures that a user's `@njit` gave `value`."""
    if not numba.extending.is_jitted(value):
        return {}, []
    options = {name: x for name, x in value.targetoptions.items() if name not in ("nopython", "forceobj")}
    return {**options, "locals": dict(value.locals)}, [] if value._can_compile else value.nopython_signatures


def is_plain_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and not _is_known(value.__name__)


def names_in(code: CodeType) -> tuple[str, ...]:
    inner = (
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant)
    )
    return (*code.co_names, *inner)


def used(scope: dict[str, Any], names: tuple[str, ...]) -> list[tuple[str, Any]]:
    return [(name, scope[name]) for name in dict.fromkeys(names) if name in scope]


def _is_known(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _KNOWN_TO_NUMBA


def _describe(value: Any, names: tuple[str, ...], seen: set[FunctionType]) -> Iterator[str | bytes]:
    if function := plain_function(value):
        yield from _describe((function.__code__, jit_settings(value)), (), seen)
        if function not in seen:
            seen.add(function)
            names = names_in(function.__code__)
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            yield from _describe(
                (used(function.__globals__, names), cells, function.__defaults__), names, seen
            )
    elif is_plain_module(value):
        for name, part in used(vars(value), names):
            yield from _describe((name, part), tuple(other for other in names if other != name), seen)
    elif isinstance(value, CodeType):
        yield marshal.dumps((value.co_code, value.co_names, value.co_varnames, value.co_argcount), 0)
        yield from _describe(value.co_consts, (), seen)
        if any("random" in name for name in value.co_names):
            yield _OPAQUE
    elif isinstance(value, tuple | list):
        yield f"{type(value).__name__} {getattr(value, '_fields', len(value))}"
        for part in value:
            yield from _describe(part, names, seen)
    elif isinstance(value, dict | set):
        yield from _describe(sorted(value.items() if isinstance(value, dict) else value, key=repr), (), seen)
    elif isinstance(value, np.ndarray | np.generic):
        yield from (f"{value.dtype} {value.shape}", value.tobytes())
    elif isinstance(value, type) and issubclass(value, Enum):
        yield repr(value.__members__)
    elif isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
        yield repr((value._fields, getattr(value, "_field_defaults", None)))
    elif isinstance(value, (*_TOLD_BY_REPR, numba.types.Type, numba.core.typing.Signature)):
        yield repr(value)
    elif (name := _library_name(value)) and "random" not in name:
        yield name
    else:
        yield from (_OPAQUE, str(id(value)))


def _library_name(value: Any) -> str:
    """Its name, if it is part of Python, NumPy or Numba. A class that Numba made for a user is not."""
    name = getattr(value, "__name__", "")
    if isinstance(value, ModuleType):
        return name
    home = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None) or ""
    return f"{home}.{name}" if _is_known(home) and getattr(sys.modules.get(home), name, None) is value else ""
