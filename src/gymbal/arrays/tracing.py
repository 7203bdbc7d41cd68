"""Telling whether JAX is tracing a function, and having it trace again where one has gone stale."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gymbal.arrays.backend import Tensor, is_jax

JITTED: set[int] = set()
"""The ids of the stages and layers of which a function under `jax.jit` holds something as a constant."""

_run = ContextVar[str | None]("run", default=None)


def forget_traces(owners: Iterable[object]) -> None:
    """Call it before their constants change. JAX has no way to trace only the affected functions again."""
    if stale := JITTED.intersection(map(id, owners)):
        sys.modules["jax"].clear_caches()
        JITTED.difference_update(stale)


@contextmanager
def carrying_state(run: str = "") -> Iterator[None]:
    """A context in which all state, learned moments too, goes into and out of a trace as arrays.

    Where state is read back, `run` tells its run from others that began with the same.
    """
    token = _run.set(run)
    try:
        yield
    finally:
        _run.reset(token)


def is_carrying_state() -> bool:
    return _run.get() is not None


def carried_run() -> str | None:
    return _run.get()


def is_jitting() -> bool:
    """Whether the running code is traced once, to be run without Python."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(jax.numpy.add(0, 0), jax.core.Tracer)


def is_under_jit(x: Tensor) -> bool:
    """Whether `x` is a JAX array in code that is traced once and then run without Python."""
    return is_jax(x) and is_jitting()


def is_tracer(x: object) -> bool:
    """Whether `x` stands for a JAX array whose values are not known."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(x, jax.core.Tracer)


def is_traced(x: object) -> bool:
    """Whether `x` is under `jax.jit`, `vmap` or `grad`, so that nothing made from it may be kept."""
    return is_tracer(x) or is_under_jit(x)
