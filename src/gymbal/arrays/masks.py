"""Bool masks on the hot paths. A search of their bytes takes a tenth of the time of NumPy's `any`."""

from __future__ import annotations

from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy import ndarray

from gymbal.arrays.backend import Array, Tensor, by_row, copy, is_jax, namespace, to_device_of

BOOL = np.dtype(bool)


def has_any(mask: Array) -> bool:
    return 1 in mask.tobytes()


def has_all(mask: Array) -> bool:
    return 0 not in mask.tobytes()


def rows_of(mask: Array) -> slice | Array:
    """An index of the true entries. Where they are neighbours it is a slice, which is far quicker."""
    flags = mask.tobytes()
    start, stop = flags.find(1), flags.rfind(1) + 1
    if not stop:
        return slice(0, 0)
    return mask.nonzero()[0] if 0 in flags[start:stop] else slice(start, stop)


def may_have_any(mask: Tensor) -> bool:
    """False only if no entry is true. On a device, where a look would wait, it is always True."""
    return type(mask) is not ndarray or 1 in mask.tobytes()


def all_true(size: int) -> Array:
    """A new NumPy mask, in a third of the time of `np.ones`."""
    mask = np.empty(size, BOOL)
    mask.fill(True)
    return mask


def false_like(mask: Tensor) -> Tensor:
    """A new mask of the same shape and on the same device, all false."""
    if type(mask) is ndarray:
        return np.zeros(mask.shape, BOOL)
    is_tensor = is_jax(mask) or hasattr(mask, "device")
    return namespace(mask).zeros_like(mask) if is_tensor else np.zeros(np.shape(mask), bool)


def unless_all(mask: Tensor) -> Tensor | None:
    """A mask as the `where` of a call: None if it surely chooses every world, which is quicker."""
    return None if type(mask) is ndarray and has_all(mask) else mask


def select(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """A new array, of `chosen` in the rows of `mask` and of `other` in the rest. `chosen` sets the device."""
    if type(mask) is ndarray and type(chosen) is ndarray:
        return np.where(mask if chosen.ndim == 1 else by_row(mask, chosen), chosen, other)
    return namespace(chosen).where(by_row(to_device_of(mask, chosen), chosen), chosen, other)


def for_agents(x: Tensor, agents: int) -> Tensor:
    """`[rows, ...]` from `[num_envs, ...]`: each world's entry, for each of its agents."""
    if agents == 1:
        return x
    if type(x) is ndarray:
        return x.repeat(agents, axis=0)
    return namespace(x).stack([x] * agents, axis=1).reshape((-1, *x.shape[1:]))


def any_agent(rows: Tensor, agents: int) -> Tensor:
    """`[num_envs]` bool from `[rows]`: the worlds in which some row is true."""
    return rows if agents == 1 else rows.reshape((-1, agents)).any(1)


_ZEROS: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def mark_as_zero(zeros: Tensor) -> Tensor:
    """Note that a JAX array is all zero, which it stays. A source that gives it again saves later work."""
    _ZEROS[id(zeros)] = zeros
    return zeros


def are_known_zero(*arrays: Tensor) -> bool:
    """Whether all have been marked as zero. It does not wait for a device, so False may be wrong."""
    return all(id(x) in _ZEROS for x in arrays)


FrozenMask: TypeAlias = bytes | tuple[Tensor, int, Tensor]
"""A mask as it once was: a NumPy array's bytes, or a tensor with its version and a copy."""


def freeze(mask: Tensor) -> FrozenMask:
    return mask.tobytes() if type(mask) is ndarray else (mask, _version(mask), copy(mask))


def thaw(frozen: FrozenMask) -> Tensor:
    return np.frombuffer(frozen, bool) if isinstance(frozen, bytes) else frozen[-1]


def is_unchanged(mask: Tensor, frozen: FrozenMask) -> bool:
    """Whether `mask` surely is as it was frozen. It does not wait for a device, so False may be wrong."""
    if isinstance(frozen, bytes):
        return type(mask) is ndarray and mask.tobytes() == frozen
    tensor, version, _ = frozen
    return mask is tensor and _version(mask) == version


def _version(tensor: Tensor) -> int:
    """torch's count of changes in place. A tensor made in inference mode has none, nor has JAX's."""
    return 0 if is_jax(tensor) or tensor.is_inference() else int(tensor._version)
