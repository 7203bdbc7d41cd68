"""The JAX key of each world, from the `seed` of a reset."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from gymbal.arrays.backend import Array, Tensor
from gymbal.core.arguments import Seed, world_seeds
from gymbal.core.errors import UsageError


def world_keys(seed: Seed | jax.Array, num_envs: int) -> tuple[Tensor, Array]:
    """`[num_envs, 2]` uint32 keys, and the mask of the worlds that have one.

    One key is split among the worlds. A world's int seed `s` gives `PRNGKey(s)`, with all of its 64 bits.
    """
    if isinstance(seed, jax.Array):
        return _from_array(seed, num_envs), np.ones(num_envs, bool)
    seeds = world_seeds(seed, num_envs) or [None] * num_envs
    words = np.array([_words(each or 0) for each in seeds], np.uint32)
    return words, np.array([each is not None for each in seeds])


def _words(seed: int) -> tuple[int, int]:
    if seed >= 2**64:
        seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
    return divmod(seed, 2**32)


def _from_array(seed: jax.Array, num_envs: int) -> jax.Array:
    """The keys from a JAX key or integer, or from one for each world. It may be traced."""
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    if seed.dtype == jnp.uint32 and seed.shape in ((2,), (num_envs, 2)):
        return seed if seed.ndim == 2 else jax.random.split(seed, num_envs)
    if not jnp.issubdtype(seed.dtype, jnp.integer) or seed.shape not in ((), (num_envs,)):
        raise UsageError(
            f"seed must be an integer or a key of JAX's default kind, or one for each of the {num_envs} "
            f"worlds, not {seed.dtype} of shape {seed.shape}"
        )
    low = seed.astype(jnp.uint32)
    high = (seed >> 32).astype(jnp.uint32) if seed.dtype.itemsize == 8 else jnp.zeros_like(low)
    if not seed.ndim:  # as `world_seeds` spreads it: the low 31 bits differ, and the others stay
        low_bits = np.uint32(2**31 - 1)
        low = (low + np.array(world_seeds(0, num_envs), np.uint32)) & low_bits | low & ~low_bits
    return jnp.stack(jnp.broadcast_arrays(high, low), axis=1)
