"""Templates that are filled in with one simulator's functions and constants, and compiled."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from gymbal._utils.resources import pause_collector
from gymbal.compiled.codegen import generator, plain, primitives  # noqa: F401
from gymbal.compiled.codegen.cloning import Cloner
from gymbal.compiled.codegen.fingerprint import fingerprint, foreign_overloads
from gymbal.compiled.codegen.messages import shorten
from gymbal.compiled.codegen.safety import GLOBAL_DRAW
from gymbal.compiled.simulator import place_of
from gymbal.core.errors import UsageError

_BY_DIGEST: dict[str, Templates] = {}
_GLOBAL_GENERATOR = re.compile(r"@numba_get_(np|py)_random_state\b")


def fill_templates(
    modules: Sequence[ModuleType], constants: dict[str, Any], kernels: Sequence[str]
) -> Templates:
    """The templates of a simulator, which all simulators with the same code and constants share."""
    if numba.config.DISABLE_JIT:
        return Templates(modules, constants, (), "", is_cached=False)
    settings = np.__version__, os.environ.get("NUMBA_BOUNDSCHECK")
    tag, is_whole = fingerprint(
        constants, constants["WORLD"].mangling_args, list(kernels), _kit_digest(), settings
    )
    if tag not in _BY_DIGEST:
        for template in foreign_overloads():  # or Numba would keep the constants of an earlier `make`
            template._impl_cache.clear()
        _BY_DIGEST[tag] = Templates(modules, constants, kernels, tag, is_cached=is_whole)
    return _BY_DIGEST[tag]


class Templates:
    """Copies of the functions of `modules`, which see `constants` and each other. Python calls `kernels`."""

    def __init__(
        self,
        modules: Sequence[ModuleType],
        constants: dict[str, Any],
        kernels: Sequence[str],
        tag: str,
        is_cached: bool,
    ) -> None:
        self._scope = scope = {name: value for module in modules for name, value in vars(module).items()}
        homes = [module.__name__ for module in modules]
        for name, value in scope.items():
            if isinstance(value, FunctionType) and value.__module__ in homes:
                scope[name] = FunctionType(value.__code__, scope)
            elif numba.config.DISABLE_JIT and value is vars(primitives).get(name):
                scope[name] = vars(plain).get(name, value)
        scope.update(constants)
        self._is_cached, cloner = is_cached, Cloner(tag, constants["WORLD"].lanes > 1)
        # Cloning fixes every constant as the digest saw it.
        self._loops = {
            name: cloner.compile(scope[name], cache=is_cached, nogil=True, boundscheck=False)
            for name in kernels
        }

    def compile(self, name: str, *signature: Any) -> Callable[..., Any]:
        """The machine code of a kernel, which does not check the types of its arguments."""
        if numba.config.DISABLE_JIT:
            return cast(Callable[..., Any], self._scope[name])
        loop = self._loops[name]
        try:
            with pause_collector():
                kernel: Callable[..., Any] = loop.compile(signature)
        except primitives.ResultError as error:
            raise UsageError(f"{error}, in {place_of(self._scope[error.role])}") from None
        except (NumbaError, UnsupportedBytecodeError) as error:
            raise UsageError(f"Numba cannot compile this simulator: {shorten(str(error))}") from None
        # Code that may reach such a generator is never cached, so Numba has its source to show.
        if not self._is_cached and _GLOBAL_GENERATOR.search(loop.inspect_llvm(signature)):
            raise UsageError(GLOBAL_DRAW)
        return kernel

    def address(self, name: str, *signature: Any) -> int:
        """The address of a kernel's machine code, which takes its arguments as Numba passes them."""
        self.compile(name, *signature)
        compiled = self._loops[name].overloads[signature]
        return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


@cache
def _kit_digest() -> str:
    """A digest of the kit's own source, since an edit there changes the machine code too."""
    kit = Path(__file__).parent.parent
    files = sorted(file for file in kit.rglob("*.py") if not file.is_relative_to(kit / "worlds"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
