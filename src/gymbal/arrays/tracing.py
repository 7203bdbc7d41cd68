"""Telling whether JAX is tracing a function, rather than running it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gymbal.arrays.backend import Tensor, is_jax

_carries = ContextVar("carries", default=False)


@contextmanager
def carrying_state() -> Iterator[None]:
    """A context in which all state, learned moments too, goes into and out of a trace as arrays."""
    token = _carries.set(True)
    try:
        yield
    finally:
        _carries.reset(token)


def is_carrying_state() -> bool:
    return _carries.get()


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
