"""An observation as rsl-rl's groups."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

from gymbal.arrays.backend import Tensor
from gymbal.arrays.convert import to_device
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import mask_sizes
from gymbal.batch.layout import Layout, Leaf
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.trainers._common.tensors import to_float32


class Groups:
    """A function from an observation to two flat groups: `critic`, the key of that name, and `policy`."""

    def __init__(self, spec: Spec, device: Any) -> None:
        self._rows, self._device = spec.rows, device
        self._groups: dict[str, list[Leaf]] = {}
        self._choices: dict[str, tuple[Tensor, Tensor]] = {}
        for leaf in Layout("observation", spec.observation_space).leaves:
            self._groups.setdefault("critic" if leaf.path[:1] == ("critic",) else "policy", []).append(leaf)
            if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
                self._choices[leaf.key] = self._list_choices(leaf.space)
        if "policy" not in self._groups:
            raise UsageError(
                "the observation has only the key `critic`, which leaves the policy nothing to see"
            )

    def __call__(self, observation: Tree) -> Any:
        groups = {}
        for name, leaves in self._groups.items():
            parts = [self._flatten(leaf, leaf.pick(observation)) for leaf in leaves]
            groups[name] = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return TensorDict(groups, [self._rows], self._device)

    def _flatten(self, leaf: Leaf, given: Any) -> Tensor:
        if leaf.key not in self._choices:
            return to_float32(given, self._device).reshape(self._rows, -1)
        columns, values = self._choices[leaf.key]
        chosen = to_device(given, self._device).reshape(self._rows, -1).long()
        return (chosen.index_select(1, columns) == values).float()

    def _list_choices(self, space: Any) -> tuple[Tensor, Tensor]:
        """The column that each place of the one-hot vectors looks at, and the value that sets it."""
        sizes = mask_sizes(space)
        starts = np.ravel(space.start).tolist()
        values = np.concatenate([start + np.arange(n) for start, n in zip(starts, sizes, strict=True)])
        return to_device(np.arange(len(sizes)).repeat(sizes), self._device), to_device(values, self._device)
