"""The globals that the code of a class uses.

After `self.level = LEVELS[0]`, an attribute holds a constant, which a restore must put back as itself.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import random
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import numpy as np

from gymbal.state.kinds import ATOMS, WITHOUT_PARTS, Form, is_standard, kind_for, package_of, qualified
from gymbal.state.walk import parts_of

_MOST_CONSTANTS = 4096
_NO_CONSTANTS = WITHOUT_PARTS | {Form.CUSTOM}

GLOBAL_GENERATORS = {"np.random": np.random.mtrand._rand, "random": random._inst}


@dataclass
class Uses:
    """What the methods of a class, or one function, use."""

    values: dict[str, Any] = field(default_factory=dict)
    """The globals, class attributes and default arguments, by name."""
    imports: set[str] = field(default_factory=set)

    @cached_property
    def constants(self) -> dict[str, Any]:
        """Those values and all that they hold, by path. Every world shares them."""
        queue, found, seen = list(self.values.items()), {}, set()
        for path, value in islice(queue, _MOST_CONSTANTS):
            kind = kind_for(value)
            if id(value) in seen or type(value) in ATOMS or kind.form in _NO_CONSTANTS or kind.is_simulator:
                continue
            seen.add(id(value))
            found[path] = value
            if kind.form is not Form.FUNCTION and kind.form is not Form.SET:
                parts = [*enumerate(parts_of(value, kind)), *kind.attributes(value).items()]
                queue += [(f"{path}.{name}", part) for name, part in parts if type(part) not in ATOMS]
        return found

    @cached_property
    def constant_names(self) -> dict[int, str]:
        """The paths of those that a restore could change, by id."""
        return {
            id(value): path
            for path, value in self.constants.items()
            if not kind_for(value).native.is_immutable
        }


def _find_uses(owner: type | types.FunctionType) -> Uses:
    uses = Uses()
    if isinstance(owner, types.FunctionType):
        _read(owner, uses)
    elif not is_standard(owner.__module__):
        for name, value in vars(owner).items():
            for function in functions_in(value):
                _read(function, uses)
            if not name.startswith("__") and not hasattr(type(value), "__get__"):
                uses.values[qualified(owner.__module__, f"{owner.__qualname__}.{name}")] = value
        for base in map(uses_of, owner.__bases__):
            uses.values |= base.values
            uses.imports |= base.imports
    return uses


uses_of: Callable[[Any], Uses] = lru_cache(maxsize=2048)(_find_uses)


def functions_in(member: Any) -> list[types.FunctionType]:
    """The Python functions behind a member of a class, such as a property or a decorated method."""
    if isinstance(member, property):
        return [*functions_in(member.fget), *functions_in(member.fset)]
    if isinstance(member, cached_property):
        return functions_in(member.func)
    if isinstance(member, staticmethod | classmethod):
        return functions_in(member.__func__)
    if not isinstance(member, types.FunctionType):
        return []
    return [member, *functions_in(getattr(member, "__wrapped__", None))]


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of each function inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes_in(constant)


def _read(function: types.FunctionType, uses: Uses) -> None:
    module = function.__globals__.get("__name__")
    defaults = [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
    uses.values |= {qualified(module, f"{function.__qualname__}({name})"): value for name, value in defaults}
    for code in codes_in(function.__code__):
        instructions = [(each.opname, each.argval) for each in dis.get_instructions(code)]
        _read_globals(instructions, function.__globals__, uses)


def _read_globals(instructions: list[tuple[str, Any]], scope: dict[str, Any], uses: Uses) -> None:
    path, value = "", None
    for operation, name in instructions:
        if operation == "LOAD_GLOBAL":
            path, value = qualified(scope.get("__name__"), name), scope.get(name, vars(builtins).get(name))
            uses.values[path] = value
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, types.ModuleType | type):
            path, value = f"{path}.{name}", inspect.getattr_static(value, name, None)
            uses.values[path] = value
        else:
            value = None
        if operation == "IMPORT_NAME":
            uses.imports.add(package_of(name))
