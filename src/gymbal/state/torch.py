"""The Natives of torch: tensors, generators, dtypes and devices. A module is a plain object of those."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from gymbal.core.errors import SnapshotError
from gymbal.state.native import Encoded, Native, Write
from gymbal.state.values import Value


class Tensors(Native):
    """Dense tensors on any device. A view is made from its base, so that the two still share memory."""

    is_data = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if obj.layout != torch.strided or obj.is_quantized or obj.is_meta or obj.is_nested:
            raise SnapshotError("is a tensor that is not dense")
        state = {"dtype": str(obj.dtype), "device": str(obj.device), "shape": list(obj.shape)}
        if _is_view(obj):
            return state | {"strides": list(obj.stride()), "offset": obj.storage_offset()}
        if obj.is_leaf and obj.grad is not None:
            state["gradient"] = _to_bytes(obj.grad.to_dense())
        strides = list(torch.empty_like(obj, device="meta").stride())
        learns = obj.requires_grad and obj.is_leaf
        return state | {"strides": strides, "learns": learns, "data": _to_bytes(obj)}

    def parts(self, obj: Any) -> Sequence[Any]:
        return [obj._base] if _is_view(obj) else []

    def attributes(self, obj: Any) -> Iterable[str]:
        return [*vars(obj)]

    def arrays(self, obj: Any) -> Mapping[str, Any]:
        if obj.device.type != "cpu" or _is_view(obj) or not obj.is_contiguous():
            return {}
        return {"data": obj.detach().flatten().view(torch.uint8).numpy()}

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        shape, strides = state["shape"], state["strides"]
        if "data" not in state:
            view = parts[0].as_strided(shape, strides, state["offset"])
            return live if live is not None and live.is_set_to(view) else view
        dtype = _dtype(state["dtype"])
        is_own = live is not None and live.is_leaf and not _is_view(live)
        if is_own and (list(live.shape), live.dtype, live.requires_grad) == (shape, dtype, state["learns"]):
            return live
        # A world that is restored on another device keeps its tensors there.
        device = torch.device(state["device"]) if live is None else live.device
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise SnapshotError(f"was a tensor on {device}, which this machine does not have")
        planned = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if not planned.nbytes == planned.untyped_storage().nbytes() == len(state["data"]):
            raise SnapshotError("is a tensor whose shape does not fit its data")
        made = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return torch.Tensor._make_subclass(cls, made, state["learns"])

    def prepare_state(self, obj: Any, state: Encoded) -> Write | None:
        if "data" not in state:
            return None
        data = _from_bytes(state["data"], obj)
        gradient = _from_bytes(state["gradient"], obj) if "gradient" in state else None

        def write() -> None:
            with torch.inference_mode(obj.is_inference()):
                obj.detach().copy_(data)
            obj.grad = gradient

        return write


class Parameters(Tensors):
    """Parameters, which are written in place, since an optimiser refers to them."""

    is_data = False


class Generators(Native):
    """`torch.Generator`."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return {"device": obj.device.type, "data": obj.get_state().numpy()}

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        if live is not None and live.device.type != state["device"]:
            raise SnapshotError(f"is a generator on {live.device.type}, but was on {state['device']}")
        return torch.Generator(state["device"]) if live is None else live

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        data = torch.from_numpy(state["data"].copy())
        return lambda: obj.set_state(data)

    def reseed(self, obj: Any, seeds: np.random.SeedSequence) -> None:
        obj.manual_seed(int(seeds.generate_state(1, np.uint64)[0]))


def _to_bytes(tensor: Any) -> Encoded:
    """The bytes of a tensor, since NumPy lacks some of torch's dtypes."""
    return (
        torch.empty(tensor.numel(), dtype=tensor.dtype)
        .copy_(tensor.detach().flatten())
        .view(torch.uint8)
        .numpy()
    )


def _from_bytes(data: Encoded, like: Any) -> Any:
    flat = torch.empty(like.numel(), dtype=like.dtype)
    flat.view(torch.uint8).numpy()[:] = data
    return flat.reshape(like.shape).to(like.device)


def _is_view(tensor: Any) -> bool:
    base = tensor._base
    is_plain = (
        base is not None and not (base.requires_grad or tensor.is_conj()) and base.dtype == tensor.dtype
    )
    return bool(is_plain and base.is_contiguous() and base.storage_offset() == 0)


@cache
def _dtype(name: str) -> Any:
    return {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}[name]


def find_native(cls: type) -> Native | None:
    if issubclass(cls, torch.Tensor):
        return Parameters() if issubclass(cls, torch.nn.Parameter) else Tensors()
    if cls is torch.dtype:
        return Value(lambda dtype: [str(dtype)], lambda cls, name: _dtype(name))
    if cls is torch.device:
        return Value(lambda device: [str(device)])
    if cls is torch.Size:
        return Value(lambda size: list(size), lambda cls, *sizes: cls(sizes))
    return Generators() if issubclass(cls, torch.Generator) else None
