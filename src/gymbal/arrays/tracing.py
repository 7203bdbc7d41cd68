"""Telling whether JAX is tracing a function, rather than running it."""

from __future__ import annotations

import sys

from array_api_compat import is_jax_array

from gymbal.arrays.backend import Tensor


def is_under_jit(x: Tensor) -> bool:
    """Whether `x` is a JAX array in code that is traced once and then run without Python."""
    jax = sys.modules.get("jax")
    return jax is not None and is_jax_array(x) and isinstance(jax.numpy.add(0, 0), jax.core.Tracer)


def is_tracer(x: object) -> bool:
    """Whether `x` stands for a JAX array whose values are not known."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(x, jax.core.Tracer)


def is_traced(x: object) -> bool:
    """Whether `x` is under `jax.jit`, `vmap` or `grad`, so that nothing made from it may be kept."""
    return is_tracer(x) or is_under_jit(x)
