"""The compilation of a plain function, together with the plain functions that it calls.

Numba's disk cache notices an edit only in the file of the outermost function. So every function is
compiled as a copy whose name holds the fingerprint of all that it reaches.
"""

from __future__ import annotations

import builtins
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np

from gymbal.arrays.numba_cache import cached_njit
from gymbal.compiled import trig
from gymbal.compiled.codegen import primitives
from gymbal.compiled.codegen.fingerprint import (
    is_plain_function,
    is_plain_module,
    jit_settings,
    names_in,
    used,
)
from gymbal.compiled.codegen.safety import CheckingCompiler

_ONLY_CALLERS = ("gymbal.compiled.codegen.", "gymbal.compiled.mujoco.", "gymbal.compiled.trig")
"""These modules pass no function as a value. So what they call needs no C wrapper, and compiles sooner."""


class Cloner:
    """Compiles copies of functions, each with `tag` in its name and with the checks of `safety`."""

    def __init__(self, tag: str, is_scalar: bool) -> None:
        self._tag, self._is_scalar = tag, is_scalar
        self._clones: dict[tuple[Any, bool], Any] = {}

    def compile(
        self, original: Any, *, cache: bool = False, no_cfunc_wrapper: bool = True, **options: Any
    ) -> Any:
        """A jitted copy of `original`: a function, or a user's `@njit` of one, whose settings it keeps."""
        function = getattr(original, "py_func", original)
        own_options, signatures = jit_settings(original)
        scope = {"__name__": __name__, "__builtins__": builtins}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        names = names_in(function.__code__)
        only_calls = str(function.__module__).startswith(_ONLY_CALLERS)
        adopt = partial(self._adopt, names=names, is_only_called=only_calls)
        defaults = adopt(function.__defaults__)  # Numba reads them when it wraps the copy
        copy = FunctionType(function.__code__, scope, function.__name__, defaults, cells)
        copy.__qualname__ = f"{function.__name__}_{self._tag}_{len(self._clones)}"
        vars(copy)["error_model"] = own_options.get("error_model", "numpy")  # for `/` of floats
        vars(copy)["is_scalar"] = self._is_scalar
        options = {"boundscheck": True, "error_model": "python", **options, **own_options}
        options.setdefault("no_cfunc_wrapper", no_cfunc_wrapper)
        jit: Any = cached_njit if cache else numba.njit
        clone = jit(copy, pipeline_class=CheckingCompiler, **options)
        self._clones[original, no_cfunc_wrapper] = clone
        scope.update({name: adopt(value) for name, value in used(function.__globals__, names)})
        for cell, given in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = adopt(given.cell_contents)
        for signature in signatures:
            clone.compile(signature)
        clone.disable_compile(bool(signatures))
        return clone

    def _adopt(self, value: Any, names: tuple[str, ...], is_only_called: bool = False) -> Any:
        """What a copy sees in place of `value`, which is a global, a default or part of a closure."""
        if value is trig.multiply_add:
            return primitives.multiply_add
        if is_plain_function(value):
            options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": is_only_called}
            return self._clones.get((value, is_only_called)) or self.compile(value, **options)
        if is_plain_module(value):
            # Of `helpers.drag(x)`, the code holds only the names. Each is looked up once, so cycles end.
            module = ModuleType(value.__name__)
            for name, part in used(vars(value), names):
                setattr(module, name, self._adopt(part, tuple(other for other in names if other != name)))
            return module
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return tuple.__new__(type(value), [self._adopt(part, names) for part in value])
        if type(value) is list:  # Numba has no constant lists
            return self._adopt(tuple(value), names)
        if isinstance(value, np.ndarray):  # some code is compiled later, when the array may have changed
            return value.copy("K")
        return value
