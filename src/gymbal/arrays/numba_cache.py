"""Numba's disk cache, made safe: a folder that cannot be read or written only means compiling again."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc

Function = TypeVar("Function", bound=Callable[..., Any])


def cached_njit(function: Function, **options: Any) -> Function:
    """`numba.njit(function, cache=True, **options)`, which no state of the cache folder can break."""
    compiled = numba.njit(**options)(function)
    with suppress(RuntimeError, OSError):  # Numba finds no folder that it may write to
        compiled._cache = _Cache(function)
    return cast(Function, compiled)


def cached_cfunc(function: Callable[..., int | None], signature: Any) -> Any:
    """`numba.cfunc(signature, cache=True)(function)`, with the same cache."""
    compiled: Any = CFunc(function, (signature.args, signature.return_type), locals={}, options={})
    with suppress(RuntimeError, OSError):
        compiled._cache = _Cache(function)
    compiled.compile()
    return compiled


def entry_point(function: Function, *examples: Any) -> Function:
    """The machine code of a compiled function for arguments of these types, which it does not check.

    For a small batch, Numba's look at the types of a call takes longer than the work.
    """
    if numba.config.DISABLE_JIT:
        return function
    return cast(Function, cast(Any, function).compile(tuple(map(numba.typeof, examples))))


class _Cache(FunctionCache):  # type: ignore[misc]
    """A function's cache, with an index and a data file of its own for each version and signature.

    Numba numbers its data files, and writes the index first. After a failed write, or when two processes
    write at once, that index would name the code of another version or signature.
    """

    _cache_file: Any

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            self._choose_files(signature, context.codegen())
            return super().load_overload(signature, context)
        except Exception:  # a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # Code that holds the address of a large array cannot be saved, and Numba would warn of that.
        if not result.library.has_dynamic_globals:
            with suppress(Exception):
                self._choose_files(signature, result.codegen)
                super().save_overload(signature, result)

    def _choose_files(self, signature: Any, codegen: Any) -> None:
        stamp = self._cache_file._source_stamp
        # Numba notices an edit of the function's own file, but not of a number that the file imports.
        numbers = [value for value in self._py_func.__globals__.values() if isinstance(value, int | float)]
        key = repr((self._index_key(signature, codegen), stamp, numbers, numba.__version__))
        name = f"{self._impl.filename_base}.{hashlib.sha256(key.encode()).hexdigest()[:12]}"
        self._cache_file = IndexDataCacheFile(self._cache_path, name, stamp)
