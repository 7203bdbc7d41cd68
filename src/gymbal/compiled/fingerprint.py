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
    """The digest, and whether it is whole.

    It is not if the values reach something opaque, such as a jitclass, or may reach a global generator.
    Then the digest holds only within this process.
    """
    hasher, is_whole = hashlib.sha256(), True
    # No value leads to an extension of NumPy or Python, such as a new method of arrays.
    extensions = [each._overload_func for each in foreign_overloads() if not _is_users(each.key)]
    lowered = imputils.builtin_registry.functions
    extensions += [each for each, key, _ in lowered if _is_users(each) and not _is_users(key)]
    for part in _describe((values, extensions), (), []):
        is_whole &= part is not _OPAQUE
        hasher.update(part if isinstance(part, bytes) else part.encode())
        hasher.update(b"\0")
    return hasher.hexdigest()[:24], is_whole


def plain_function(value: Any) -> FunctionType | None:
    """The user's Python that Numba would compile for `value`. One with an `@overload` is only a name."""
    function = value.py_func if numba.extending.is_jitted(value) else value
    if not _is_users(function):
        return None
    return None if any(value is named for named, _ in builtin_registry.globals) else function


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
    options = {
        name: x
        for name, x in value.targetoptions.items()
        if x is not None and name not in ("nopython", "forceobj")
    }
    signatures = [] if value._can_compile else value.nopython_signatures
    return {**options, "locals": dict(value.locals)}, signatures


def is_plain_module(value: Any) -> bool:
    """Whether it is a module other than those of Python, NumPy and Numba."""
    if not isinstance(value, ModuleType):
        return False
    return not _is_library_file(getattr(vars(value).get("__spec__"), "origin", None) or "")


def names_in(code: CodeType) -> tuple[str, ...]:
    inner = (
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant)
    )
    return (*code.co_names, *inner)


def used(scope: dict[str, Any], names: tuple[str, ...]) -> list[tuple[str, Any]]:
    return [(name, scope[name]) for name in dict.fromkeys(names) if name in scope]


def _is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and not _is_library_file(function.__code__.co_filename)


def _is_gymbals(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("gymbal.")


@cache
def _is_library_file(origin: str) -> bool:
    """Whether it is part of Python, NumPy or Numba. A name cannot tell: a user's module may be `wave`."""
    if origin in ("built-in", "frozen") or origin.startswith("<frozen "):
        return True
    file = Path(origin)
    if any(file.is_relative_to(package.__path__[0]) for package in (np, numba)):
        return True
    in_python = any(map(file.is_relative_to, (_STANDARD_LIBRARY, _STANDARD_LIBRARY.with_name("DLLs"))))
    return in_python and not {"site-packages", "dist-packages"} & set(file.parts)


def _describe(value: Any, names: tuple[str, ...], seen: list[Any]) -> Iterator[str | bytes]:
    """The parts of the digest. `names` are the attributes that code may look up in a module."""
    if _is_users(function := value.py_func if numba.extending.is_jitted(value) else value):
        if value in seen:
            yield f"function {seen.index(value)}"
        else:
            seen.append(value)
            if not plain_function(
                value
            ):  # what Numba compiles for it may call functions with caches of their own
                yield _OPAQUE
                yield from _describe(
                    [each._overload_func for each in foreign_overloads() if each.key is value], (), seen
                )
            yield from _describe((function.__code__, jit_settings(value)), (), seen)
            names = names_in(function.__code__)
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            yield from _describe(
                (used(function.__globals__, names), cells, function.__defaults__, function.__kwdefaults__),
                names,
                seen,
            )
    elif is_plain_module(value):
        for name, part in used(vars(value), names):
            yield from _describe((name, part), tuple(other for other in names if other != name), seen)
    elif isinstance(value, CodeType):
        variables = value.co_names, value.co_varnames, value.co_freevars, value.co_argcount, value.co_flags
        yield marshal.dumps((value.co_code, value.co_exceptiontable, variables), 0)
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
        yield from _describe({name: member.value for name, member in value.__members__.items()}, (), seen)
    elif isinstance(value, Enum):
        yield from _describe((type(value), value.name), (), seen)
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
    module = sys.modules.get(home)
    return f"{home}.{name}" if not is_plain_module(module) and getattr(module, name, None) is value else ""
