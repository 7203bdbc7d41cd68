"""JAX arrays from those of other libraries, and the primitives of an Env in JAX. Importing this loads JAX."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from array_api_compat import is_torch_array

from gymbal.arrays.backend import Array, Tensor
from gymbal.arrays.coefficients import FLOAT64, Running
from gymbal.arrays.portable import Portable, Standardizer


def to_jax_array(x: Any, device: Any, *, share: bool = False) -> Tensor:
    """`x` on a JAX device. What JAX cannot hold, such as text or a very large integer, stays a NumPy array.

    With `share`, for an `x` that nothing will change, the result is in the same memory if it can be.
    """
    if isinstance(x, jax.core.Tracer):
        return x
    if is_torch_array(x):
        x = _from_tensor(x.detach().contiguous(), share)
    if isinstance(x, jax.Array):
        return x if x.devices() == {device} else jax.device_put(x, device)
    x = np.asarray(x)
    if x.dtype.kind not in "biufc":
        return x
    narrow = narrowed(x if share else x.copy())
    if narrow.dtype != x.dtype and x.dtype.kind in "iu" and not np.array_equal(narrow, x):
        return x
    # A jitted function is compiled again for an array whose device has been named.
    return jax.device_put(narrow, None if device == jax.devices()[0] else device)


def _from_tensor(x: Tensor, share: bool) -> Tensor:
    """A JAX array where the tensor is. Integers of 64 bits come in NumPy, to be checked for their size."""
    if not x.is_floating_point() and x.element_size() == 8:
        return x.cpu().numpy()
    if x.is_cuda:  # torch has its own stream, and may reuse the memory while JAX has yet to read it
        lent = jnp.from_dlpack(x.clone())
        return lent.copy().block_until_ready()
    return jnp.from_dlpack(x if share else x.clone())


def narrowed(x: Array) -> Array:
    """A NumPy array in the dtype that JAX would give it."""
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False) if x.dtype.kind in "iufc" else x


def as_number(seed: Tensor) -> Tensor:
    """The integer that a key of either style stands for. Any other array stays as it is."""
    is_old_key = (seed.shape, seed.dtype) == ((2,), np.uint32)
    if is_old_key or jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        bits = jax.vmap(_bits)(seed) if seed.ndim and not is_old_key else _bits(seed)
        return (bits >> 1).astype(np.int32)
    return seed


def _bits(key: Tensor) -> Tensor:
    return jax.random.bits(key, dtype=np.uint32)


def widest_float() -> np.dtype[Any]:
    """float32, unless `jax_enable_x64` is set."""
    return np.dtype(jax.dtypes.canonicalize_dtype(FLOAT64))


class _Traced(Portable):
    """The primitives in JAX's own widest float, since no other can pass through `jit`."""

    def _widest_float(self, x: Tensor) -> np.dtype[Any]:
        return widest_float()


class Jitted(Portable):
    """The primitives for an Env in JAX. Each one that has moments is a single compiled call."""

    def prepare_standardize(self, like: Tensor, running: Running, size: int) -> Standardizer:
        return lambda x, learns, valid, echo: _call(Portable.standardize, x, running, learns, valid)

    def standardize_rewards(self, reward: Tensor, running: Running, learns: bool, *more: Any) -> Any:
        return _call(Portable.standardize_rewards, reward, running, learns, *more)


def _call(method: Callable[..., Any], x: Tensor, running: Running, learns: bool, *more: Any) -> Any:
    settings = running.shape, running.limit, running.is_centred
    result, table = _with_table(method, settings, learns, x, running.table_in(widest_float()), more)
    if learns:
        running.replace(table)
    return result


@partial(jax.jit, static_argnums=(0, 1, 2))
def _with_table(
    method: Callable[..., Any], settings: Any, learns: bool, x: Tensor, table: Tensor, more: tuple[Any, ...]
) -> tuple[Any, Tensor]:
    running = Running(*settings)
    running.table = table
    return method(_Traced(), x, running, learns, *more), running.table
