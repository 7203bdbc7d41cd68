"""What the code of a class says about its instances: the attributes it rebinds, and the globals it uses.

A restore writes into live arrays, since others may refer to them. But after `self.last = observation` or
`self.position = START`, that would change the caller's array or a constant. Only the code tells these apart.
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

from gymbal.state.kinds import ATOMS, Form, is_standard, kind_for, package_of, qualified
from gymbal.state.values import Scalar, Value
from gymbal.state.walk import parts_of

_MOST_CONSTANTS = 4096
_CONSTRUCTORS = ("__init__", "__post_init__")

GLOBAL_GENERATORS = {"np.random": np.random.mtrand._rand, "random": random._inst}


@dataclass
class Uses:
    """What the methods of a class, or one function, use."""

    rebound: set[str] = field(default_factory=set)
    """The attributes that are assigned to after construction."""
    given: set[str] = field(default_factory=set)
    """The attributes that a constructor sets from its arguments."""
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
        values = ((path, value, kind_for(value).native) for path, value in self.constants.items())
        return {id(value): path for path, value, native in values if not isinstance(native, Value | Scalar)}


_NO_CONSTANTS = (Form.CODE, Form.LEFT_OUT, Form.OPAQUE, Form.CUSTOM)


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
            uses.rebound |= base.rebound
            uses.given |= base.given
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
        _read_stores(instructions, code, uses)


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


def _read_stores(instructions: list[tuple[str, Any]], code: types.CodeType, uses: Uses) -> None:
    variables = {*code.co_varnames, *code.co_cellvars} - {*code.co_varnames[:1]}
    has_variable, previous = False, ""
    for operation, name in instructions:
        if operation.startswith(("LOAD_FAST", "LOAD_DEREF")):
            has_variable |= not variables.isdisjoint(name if isinstance(name, tuple) else [name])
        elif operation == "STORE_ATTR" and code.co_name in _CONSTRUCTORS:
            uses.given.update([name] if has_variable else [])
        elif operation == "STORE_ATTR" and previous != "SWAP":  # `self.total += x` swaps, and keeps its array
            uses.rebound.add(name)
        has_variable, previous = has_variable and operation != "STORE_ATTR", operation
