"""Conversions among NumPy, torch and JAX, by DLPack.

A conversion waits for a GPU only on the way to the host, or between torch and JAX.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from gymbal.arrays.backend import Tensor, has_float64, is_jax, is_jax_device
from gymbal.core.errors import import_extra


def to_device(x: Any, device: Any) -> Tensor:
    """An array of the library of `device`, there. What that library cannot hold stays a NumPy array.

    A tensor shares the memory of `x` if it can. A JAX array, which must never change, shares only another's.
    """
    if is_jax_device(device):
        from gymbal.arrays.jax import to_jax_array

        return to_jax_array(x, device)
    x = to_tensor(x)
    if isinstance(x, np.ndarray):
        return x
    if x.device == device:
        return x
    kind = _torch().device(device).type
    if x.dtype is _torch().float64 and kind not in ("cpu", "cuda") and not has_float64(device):
        x = x.float()
    if kind != "cuda":
        return x.to(device)
    # CUDA reads ordinary memory before this call returns, but pinned memory later, when it may have changed.
    return (x.clone() if x.is_pinned() else x).to(device, non_blocking=True)


def to_tensor(x: Any) -> Tensor:
    """A torch tensor of `x`, on the device where it is."""
    if type(x) is not np.ndarray:
        if _torch().is_tensor(x):
            return x
        if is_jax(x):
            return _copied_from_jax(x)
        x = np.asarray(x)
    if x.dtype.kind not in "biufc":
        return x
    is_shareable = x.flags.carray or (x.flags.writeable and min(x.strides, default=0) >= 0)
    return _torch().from_numpy(x if is_shareable else x.copy())


def _copied_from_jax(x: Tensor) -> Tensor:
    """A copy, since a tensor may be changed in place, and JAX's memory must not be."""
    tensor = _torch().from_dlpack(x).clone()
    if tensor.is_cuda:  # JAX has its own stream, and may reuse the memory as soon as `x` is dropped
        _torch().cuda.current_stream(tensor.device).synchronize()
    return tensor


@cache
def _torch() -> Any:
    return import_extra("torch", "torch")


def to_numpy(x: Any) -> Any:
    """A tensor or a JAX array as a NumPy array that may be changed. Anything else stays as it is.

    A tensor on the host shares its memory with the result.
    """
    if type(x) is np.ndarray:
        return x
    if is_jax(x):
        return np.array(x, np.float32 if x.dtype == "bfloat16" else None)
    if not hasattr(x, "detach"):
        return x
    return (x.float() if x.dtype is _torch().bfloat16 else x).detach().cpu().numpy()  # NumPy lacks that dtype
