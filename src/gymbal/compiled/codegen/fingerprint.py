"""A digest of all that a function reaches: code, constants and other functions."""

from __future__ import annotations

import hashlib
import marshal
import os
import sys
from collections.abc import Iterator
from enum import Enum
from functools import cache
from pathlib import Path
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import numba
import numpy as np
from numba.core import imputils
from numba.core.typing.templates import builtin_registry

_STANDARD_LIBRARY = Path(os.__file__).parent
_TOLD_BY_REPR = (NoneType, EllipsisType, int, float, complex, str, bytes, slice, frozenset, np.dtype)
_OPAQUE = b"opaque"


def fingerprint(*values: Any) -> tuple[str, bool]:
    """The digest, and whether it is whole: valid in other processes too.

    It is not whole if the values reach something opaque, such as a jitclass, or may reach a global generator.
    """
    hasher, is_whole = hashlib.sha256(), True
    # Code reaches an extension of NumPy or Python, such as a new method of arrays, without naming it.
    extensions = [each._overload_func for each in foreign_overloads() if not _is_users(each.key)]
    lowered = imputils.builtin_registry.functions
    extensions += [each for each, key, _ in lowered if _is_users(each) and not _is_users(key)]
    for part in _describe((values, extensions), (), []):
        is_whole &= part is not _OPAQUE
        hasher.update(part if isinstance(part, bytes) else part.encode())
        hasher.update(b"\0")
    return hasher.hexdigest()[:24], is_whole


def attribute_names(*functions: Any) -> set[str]:
    """The globals and attributes that these functions name, and all that they reach."""
    visited: list[Any] = []
    for _ in _describe((functions, [each._overload_func for each in foreign_overloads()]), (), visited):
        pass
    return {name for function in visited for name in names_in(_python_of(function).__code__)}


def is_plain_function(value: Any) -> bool:
    """Whether Numba would compile the user's own Python for `value`, and not an `@overload` of it."""
    return _is_users(_python_of(value)) and not any(value is named for named, _ in builtin_registry.globals)


def foreign_overloads() -> list[Any]:
    """Numba's templates for each `@overload` and `@overload_method` that is neither its own nor gymbal's."""
    found = []
    for template in (*builtin_registry.functions, *builtin_registry.attributes):
        function = getattr(template, "_overload_func", None)
        # `@register_jitable` makes an overload that is Numba's, of a function that is the user's.
        is_foreign = function and (_is_users(function) or _is_users(template.key))
        if is_foreign and not any(_is_gymbals(each) for each in (function, template.key)):
            found.append(template)
    return found


def jit_settings(value: Any) -> tuple[dict[str, Any], list[Any]]:
    """The options and the explicit signatures that a user's `@njit` gave `value`."""
    if not numba.extending.is_jitted(value):
        return {}, []
    given = value.targetoptions.items()
    options = {name: x for name, x in given if x is not None and name not in ("nopython", "forceobj")}
    signatures = [] if value._can_compile else value.nopython_signatures
    return {**options, "locals": dict(value.locals)}, signatures


def is_plain_module(value: Any) -> bool:
    """Whether `value` is a module other than those of Python, NumPy and Numba."""
    if not isinstance(value, ModuleType):
        return False
    return not is_library_file(getattr(vars(value).get("__spec__"), "origin", None) or "")


def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code names, also in its inner functions."""
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return sum(inner, code.co_names)


def used(scope: dict[str, Any], names: tuple[str, ...]) -> list[tuple[str, Any]]:
    return [(name, scope[name]) for name in dict.fromkeys(names) if name in scope]


def _python_of(value: Any) -> Any:
    return value.py_func if numba.extending.is_jitted(value) else value


def _is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and not is_library_file(function.__code__.co_filename)


def _is_gymbals(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("gymbal.")


@cache
def is_library_file(origin: str) -> bool:
    """Whether a file is part of Python, NumPy or Numba. A name cannot tell: a user's module may be `wave`."""
    if origin in ("built-in", "frozen") or origin.startswith("<frozen "):
        return True
    file = Path(origin)
    if any(file.is_relative_to(package.__path__[0]) for package in (np, numba)):
        return True
    in_python = any(map(file.is_relative_to, (_STANDARD_LIBRARY, _STANDARD_LIBRARY.with_name("DLLs"))))
    return in_python and not {"site-packages", "dist-packages"} & set(file.parts)


def _describe(value: Any, names: tuple[str, ...], visited: list[Any]) -> Iterator[str | bytes]:
    """The parts of the digest. `names` are the attributes that code may look up in a module."""
    if _is_users(_python_of(value)):
        yield from _describe_function(value, visited)
    elif is_plain_module(value):
        for name, part in used(vars(value), names):
            yield from _describe((name, part), tuple(other for other in names if other != name), visited)
    elif isinstance(value, CodeType):
        variables = value.co_names, value.co_varnames, value.co_freevars, value.co_argcount, value.co_flags
        yield marshal.dumps((value.co_code, value.co_exceptiontable, variables), 0)
        yield repr((value.co_filename, value.co_firstlineno, value.co_linetable))  # its errors name these
        yield from _describe(value.co_consts, (), visited)
        if any("random" in name for name in value.co_names):
            yield _OPAQUE
    elif isinstance(value, tuple | list):
        yield f"{type(value).__name__} {getattr(value, '_fields', len(value))}"
        for part in value:
            yield from _describe(part, names, visited)
    elif isinstance(value, dict):
        yield from _describe(list(value.items()), (), visited)
    elif isinstance(value, set):
        yield from _describe(sorted(value, key=repr), (), visited)
    elif isinstance(value, np.ndarray | np.generic):
        yield from (f"{value.dtype} {value.shape}", value.tobytes())
    elif isinstance(value, type) and issubclass(value, Enum):
        yield from _describe({name: member.value for name, member in value.__members__.items()}, (), visited)
    elif isinstance(value, Enum):
        yield from _describe((type(value), value.name), (), visited)
    elif isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
        yield repr((value._fields, getattr(value, "_field_defaults", None)))
    elif isinstance(value, (*_TOLD_BY_REPR, numba.types.Type, numba.core.typing.Signature)):
        yield repr(value)
    elif (name := _library_name(value)) and "random" not in name:
        yield name
    else:
        yield from (_OPAQUE, str(id(value)))


def _describe_function(value: Any, visited: list[Any]) -> Iterator[str | bytes]:
    if value in visited:
        yield f"function {visited.index(value)}"
        return
    visited.append(value)
    function = _python_of(value)
    code, cells = function.__code__, [cell.cell_contents for cell in function.__closure__ or ()]
    if not is_plain_function(value):
        yield _OPAQUE  # an overload is not copied, so what it calls may come from Numba's own cache
        for template in foreign_overloads():
            if template.key is value:
                yield from _describe(template._overload_func, (), visited)
    names, defaults = names_in(code), (function.__defaults__, function.__kwdefaults__)
    parts = code, jit_settings(value), used(function.__globals__, names), cells, defaults
    yield from _describe(parts, names, visited)


def _library_name(value: Any) -> str:
    """The name of a part of Python, NumPy or Numba, or else "", as for a class that Numba made for a user."""
    name = getattr(value, "__name__", "")
    if isinstance(value, ModuleType):
        return name
    home = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None) or ""
    module = sys.modules.get(home)
    return f"{home}.{name}" if not is_plain_module(module) and getattr(module, name, None) is value else ""
