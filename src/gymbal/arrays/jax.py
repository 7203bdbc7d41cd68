"""JAX arrays from those of other libraries, and from seeds. Importing this loads JAX."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from array_api_compat import is_torch_array

from gymbal.arrays.backend import Array, Tensor


def to_jax_array(x: Any, device: Any, *, share: bool = False) -> Tensor:
    """`x` on a JAX device. What JAX cannot hold, such as text or a very large integer, stays a NumPy array.

    With `share`, for an `x` that nothing will change, the result is in the same memory if it can be.
    """
    if isinstance(x, jax.core.Tracer):
        return x
    if is_torch_array(x):
        x = x.detach().contiguous()
        if x.is_floating_point() or x.element_size() < 8:
            x = jnp.from_dlpack(x if share else x.clone())
        else:
            x = x.cpu().numpy()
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
