"""Random numbers as a hash of a seed, a count and a position, in any array library.

A row's draws then depend on nothing but its own state, and need no loop over generators. The arithmetic
is in int32, which wraps alike in NumPy, torch and JAX.
"""

from __future__ import annotations

import math
import zlib

import numpy as np

from gymbal.arrays.backend import Tensor, cast, is_numpy, namespace, to_device_of
from gymbal.arrays.coefficients import FLOAT32

_BITS = 23
_CONSTANTS = 16, 0xFFFF, 0x85EBCA6B - 2**32, 13, 0x7FFFF, 0xC2B2AE35 - 2**32
_AS_ARRAYS = tuple(np.array(number, np.int32) for number in _CONSTANTS)
"""For a small array, NumPy takes longer to convert a Python number than to compute with it."""


def uniform(seed: Tensor, count: Tensor, like: Tensor, salt: str = "") -> Tensor:
    """float32 numbers inside (0, 1), shaped as `like`. `seed` is `[..., 2]`, and `count` is `[...]`."""
    size = math.prod(like.shape[count.ndim :])
    positions = to_device_of(np.arange(size, dtype=np.int32), like)
    one = _mix(_mix(count[..., None] ^ seed[..., :1]) ^ (zlib.crc32(salt.encode()) >> 1))
    other = _mix(_mix(one ^ seed[..., 1:]) + seed[..., :1])
    bits = _mix(_mix(_mix(one + other) + positions) ^ other) & (2**_BITS - 1)
    return cast((cast(bits, FLOAT32) + 0.5) / 2**_BITS, FLOAT32).reshape(like.shape)


def as_normal(one: Tensor, other: Tensor) -> Tensor:
    """Standard normal numbers from two arrays of uniform ones, by the Box-Muller transform."""
    xp = namespace(one)
    return cast(xp.sqrt(-2 * xp.log(one)) * xp.cos(2 * math.pi * other), FLOAT32)


def _mix(x: Tensor) -> Tensor:
    """The finaliser of MurmurHash3. The masks undo the sign that a right shift brings in."""
    shift, mask, factor, next_shift, next_mask, next_factor = _AS_ARRAYS if is_numpy(x) else _CONSTANTS
    x = (x ^ ((x >> shift) & mask)) * factor
    x = (x ^ ((x >> next_shift) & next_mask)) * next_factor
    return x ^ ((x >> shift) & mask)
