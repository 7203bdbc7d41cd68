"""Operations that NumPy, torch and JAX spell differently. Only `to_host` waits for a device."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

import array_api_compat as compat
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Tensor: TypeAlias = Any
"""An array of any of the libraries."""

CACHE_LINE = 64

_NUMPY = np.ndarray, np.generic
_NAMESPACES: dict[type, Any] = {}
_P = ParamSpec("_P")
_R = TypeVar("_R")


def namespace(x: Tensor) -> Any:
    """The array API for `x`."""
    if type(x) not in _NAMESPACES:
        _NAMESPACES[type(x)] = sys.modules["jax"].numpy if is_jax(x) else compat.array_namespace(x)
    return _NAMESPACES[type(x)]


def is_numpy(x: Tensor) -> bool:
    return isinstance(x, _NUMPY)


def is_jax(x: object) -> bool:
    """Whether `x` is a JAX array, key or tracer."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(x, jax.Array)


def is_jax_device(device: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(device, jax.Device)


def jit_on_jax(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """A pure function that is one compiled call if its first argument is a JAX array, and else as it was."""
    jitted: Callable[[], Callable[_P, _R]] = cache(lambda: sys.modules["jax"].jit(function))

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return (jitted() if is_jax(args[0]) else function)(*args, **kwargs)

    return call


def dtype_of(x: Tensor) -> np.dtype[Any]:
    """The NumPy dtype of `x`. A float that NumPy lacks, such as bfloat16, counts as float32."""
    if isinstance(x, _NUMPY):
        return x.dtype
    name = str(x.dtype).rpartition(".")[2]
    return np.dtype(np.float32 if "float" in name and name not in ("float16", "float64") else name)


def cast(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if is_numpy(x):
        return np.asarray(x, dtype)
    xp = namespace(x)
    theirs = getattr(xp, dtype.name)
    # JAX has 64 bits only on request, and `result_type` tells what it gives instead.
    return xp.astype(x, theirs if compat.is_torch_array(x) else xp.result_type(theirs), copy=False)


def blank(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Zeros, or for the dtype of text, empty strings."""
    return np.full(shape, "", object) if np.dtype(dtype).hasobject else np.zeros(shape, dtype)


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Zeros that begin on a cache line. Otherwise every wide vector of them would straddle two."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def copy(x: Tensor) -> Tensor:
    """An array that no change of `x` reaches. JAX's cannot be changed, so they need no copy."""
    if type(x) is np.ndarray:  # the usual case, and the test for torch is slow
        return x.copy()
    if is_jax(x):
        return x
    return x.clone() if compat.is_torch_array(x) else x.copy()


def detach(x: Tensor) -> Tensor:
    return x.detach() if compat.is_torch_array(x) else x


def to_host(x: Tensor) -> Any:
    """A NumPy copy of `x`."""
    return np.array(x.detach().cpu().numpy() if compat.is_torch_array(x) else x)


def as_numbers(value: Any) -> Any:
    """A NumPy array of real numbers, or None if the value is anything else or is empty."""
    try:
        array = to_host(value)
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biuf" and array.size else None


def to_device_of(value: Tensor, x: Tensor) -> Tensor:
    """`value` in the library and on the device of `x`. JAX takes a NumPy array as it is, even in a trace."""
    if namespace(value) is not namespace(x) and not is_numpy(value):
        value = to_host(value)
    if not compat.is_torch_array(x):
        return value
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # or a copy made for inference could never join a gradient
        if is_numpy(value):
            return torch.from_numpy(np.array(value)).to(x.device, non_blocking=x.device.type == "cuda")
        return value.to(x.device, copy=value.is_inference())


def has_float64(device: Any) -> bool:
    """Whether a device has float64. Apple's lacks it, and JAX has it only on request."""
    if is_jax_device(device):
        return bool(sys.modules["jax"].config.jax_enable_x64)
    if getattr(device, "type", None) == "cuda":  # the trial below would be a kernel at every step
        return True
    try:
        sys.modules["torch"].zeros(1, dtype=sys.modules["torch"].float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def in_float64(x: Tensor, dtype: np.dtype[Any] | None = None) -> AbstractContextManager[Any]:
    """A context in which the library of `x` has `dtype`, or that of `x`, even if it is of 64 bits."""
    if not is_jax(x) or (dtype or x.dtype).itemsize < 8:
        return nullcontext()
    jax = sys.modules["jax"]
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)  # type: ignore[no-any-return]


def by_row(mask: Tensor, x: Tensor) -> Tensor:
    """A mask of the leading axes, shaped to broadcast over the others of `x`."""
    return mask.reshape((*mask.shape, *[1] * (x.ndim - mask.ndim)))


class Constant:
    """An array that is sent to each device once."""

    def __init__(self, value: Tensor) -> None:
        self.value = value
        self._copies: dict[Any, Tensor] = {}

    def to_device_of(self, x: Tensor) -> Tensor:
        if not compat.is_torch_array(x):
            return self.value if is_numpy(self.value) else to_device_of(self.value, x)
        if x.device not in self._copies:
            self._copies[x.device] = to_device_of(self.value, x)
        return self._copies[x.device]

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (to_host(self.value),)
