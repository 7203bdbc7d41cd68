"""Gymnasium's spaces as TorchRL's specs, and the values that go with them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, Unbounded

from gymbal.arrays.backend import Tensor, has_float64
from gymbal.arrays.convert import to_device, to_tensor
from gymbal.batch.layout import Layout, Leaf

# torch can hold these, but cannot compare or select them.
_WIDER = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


class Entry:
    """One leaf of a space in a TensorDict. TorchRL's choices count from 0, so a `start` is taken off."""

    def __init__(self, key: tuple[str, ...], leaf: Leaf, rows: int, device: Any) -> None:
        self.key, self.leaf = key, leaf
        self._shape, self._device = (rows, *leaf.shape), device
        is_choice = isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete)
        self._dtype = getattr(torch, "int64" if is_choice else _WIDER.get(leaf.dtype.name, leaf.dtype.name))
        if self._dtype == torch.float64 and not has_float64(device):
            self._dtype = torch.float32
        has_start = is_choice and np.any(leaf.space.start)
        self._start = to_device(np.array(leaf.space.start, np.int64), device) if has_start else None

    def spec(self) -> Any:
        space, like = self.leaf.space, {"shape": self._shape, "dtype": self._dtype, "device": self._device}
        if isinstance(space, spaces.Discrete):
            return Categorical(int(space.n), **like)
        if isinstance(space, spaces.MultiDiscrete):
            return MultiCategorical(torch.tensor(space.nvec.tolist()), **like)
        if isinstance(space, spaces.MultiBinary):
            return Binary(**like)
        is_open = np.isinf([space.low, space.high])
        # Bounded draws NaN from an interval with an open end, which no simulator takes as an action.
        if is_open.any() if self.key[0] == "action" else is_open.all():
            return Unbounded(**like)
        low, high = (
            to_tensor(np.array(x)).to(self._dtype).expand(self._shape) for x in (space.low, space.high)
        )
        return Bounded(low.clone(), high.clone(), **like)

    def to_learner(self, x: Any) -> Tensor:
        x = to_device(to_tensor(x).to(self._dtype), self._device)
        return x if self._start is None else x - self._start

    def to_env(self, x: Tensor) -> Tensor:
        return x if self._start is None else to_device(x, self._device) + self._start


def entries(layout: Layout, rows: int, device: Any) -> list[Entry]:
    """An entry for each leaf. The keys of a Dict observation are at the top, as in TorchRL's own envs."""
    is_spread = layout.root == "observation" and isinstance(layout.space, spaces.Dict)
    root = () if is_spread else (layout.root,)
    return [Entry((*root, *map(str, leaf.path)), leaf, rows, device) for leaf in layout.leaves]
