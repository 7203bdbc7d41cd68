"""Errors that name the user's file and line: those of the compiler, and those that compiled code raises."""

from __future__ import annotations

import builtins
import dis
import linecache
import re
from pathlib import Path
from types import FunctionType
from typing import Any

from numba.core import callconv, cpu

from gymbal.compiled.codegen.fingerprint import is_library_file
from gymbal.compiled.generator import METHODS
from gymbal.core.errors import unknown

_PLACE = re.compile(r"(?m)\b(?:at|from) (\S.*) \((\d+)(?::\d+)?\)$")
_ATTRIBUTE = re.compile(r"Unknown attribute '(\w+)' of type ((?:world|out)[\w.]*)\((.*)\)$")
_ASSIGNMENT = re.compile(r"Cannot resolve setattr: \(((?:world|out)[\w.]*)\((.*?)\)\)\.(\w+) =")


def shorten(text: str) -> str:
    """Numba's page of text about what it cannot compile, cut down to the cause and the user's line."""
    text = re.sub(r"\x1b\[[\d;]*m", "", text)
    cause = _cause(re.sub(r"(?m)(Failed in nopython mode pipeline|^- Resolution failure).*", "", text))
    for file, line in _PLACE.findall(text):
        if _is_users_file(file):
            return (
                f"{cause}\n  {file}, line {line}\n    {linecache.getline(file, int(line)).strip()}".rstrip()
            )
    return cause


def suspect_line(function: FunctionType) -> int:
    """The line of the first name that is not defined, or else the function's own. Numba names neither."""
    for each in dis.get_instructions(function):
        is_known = each.opname != "LOAD_GLOBAL" or each.argval in {*function.__globals__, *dir(builtins)}
        if not is_known and each.positions and each.positions.lineno:
            return each.positions.lineno
    return function.__code__.co_firstlineno


def _cause(text: str) -> str:
    first = re.split(r"\.? Raised from |\n", text.strip())[0]
    if match := _ATTRIBUTE.match(first):
        return _unknown_attribute(*match.groups())
    if match := _ASSIGNMENT.match(first):
        return _unknown_attribute(match[3], match[1], match[2])
    if first.startswith("No implementation") and (call := re.search(r">>> _?(.*)", text)):
        reason = re.search(r"(?m)^ *\w+Error: (\S.*)", text)
        first = f"it has no {call[1]}" + (f": {reason[1]}" if reason else "")
    return re.sub(r"Literal\[(\w+)\]\([^()]*\)", r"\1", first)[:400]


def _unknown_attribute(name: str, owner: str, fields: str) -> str:
    if owner.startswith(("world.data", "world.model")):
        from gymbal.compiled.mujoco.fields import describe_missing

        return describe_missing(owner, name)
    known = [*fields.split(", "), *(METHODS if owner == "world" else ())]
    return str(unknown(f"attribute of {owner}", name, known))


def _is_users_file(file: str) -> bool:
    return not is_library_file(file) and Path(file).parent != Path(__file__).parent


def locate_errors(lowering: Any) -> None:
    """Make each error that a function raises itself, as for an index, end with its file and line."""
    if _is_users_file(lowering.func_ir.loc.filename):
        context = lowering.context  # a copy of Numba's, for this function alone
        context.__class__, context.lowering = _LocatingContext, lowering
        context.error_model = type(context.error_model)(context.call_conv)


class _LocatingConvention(callconv.CPUCallConv):
    """The calling convention, which is where all of Numba's code generators raise."""

    def return_user_exc(
        self, builder: Any, exc: Any, exc_args: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        lowering = self.context.lowering
        # Another builder writes a subroutine, which other callers share.
        if builder is lowering.builder and len(exc_args or ()) == 1 and isinstance(exc_args[0], str):
            exc_args = (f"{exc_args[0]}, in {lowering.loc.filename}, line {lowering.loc.line}",)
        super().return_user_exc(builder, exc, exc_args, *args, **kwargs)


class _LocatingContext(cpu.CPUContext):
    """Numba's target, with that convention."""

    lowering: Any

    @property
    def call_conv(self) -> _LocatingConvention:
        return _LocatingConvention(self)
