"""Compiling a plain function together with the plain functions that it calls.

Numba's disk cache notices an edit only in the file of the outermost function. So every function is
compiled as a copy whose name holds the fingerprint of all that it reaches.
"""

from __future__ import annotations

import builtins
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba

from gymbal.compiled import trig, world
from gymbal.compiled.fingerprint import is_plain_module, jit_settings, names_in, plain_function, used


class Cloner:
    """`tag` goes into the name of each copy."""

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._clones: dict[Any, Any] = {}

    def compile(self, original: Any, **options: Any) -> Any:
        """`original` is a function, or a user's `@njit` of one, whose settings the copy keeps."""
        function = getattr(original, "py_func", original)
        own_options, signatures = jit_settings(original)
        scope = {"__name__": __name__, "__builtins__": builtins}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
        copy.__qualname__ = f"{function.__name__}_{self._tag}_{len(self._clones)}"
        self._clones[original] = clone = numba.njit(**{"error_model": "numpy", **options, **own_options})(
            copy
        )
        names = names_in(function.__code__)
        scope.update({name: self._adopt(value, names) for name, value in used(function.__globals__, names)})
        for cell, theirs in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._adopt(theirs.cell_contents, names)
        for signature in signatures:
            clone.compile(signature)
        clone.disable_compile(bool(signatures))
        return clone

    def _adopt(self, value: Any, names: tuple[str, ...]) -> Any:
        if value is trig.multiply_add:
            return world.multiply_add
        if plain_function(value):
            return self._clones.get(value) or self.compile(value, forceinline=True, no_cpython_wrapper=True)
        if is_plain_module(value):
            # Of `helpers.drag(x)`, the code holds only the names. Each is looked up once, so cycles end.
            module = ModuleType(value.__name__)
            for name, part in used(vars(value), names):
                setattr(module, name, self._adopt(part, tuple(other for other in names if other != name)))
            return module
        return value
