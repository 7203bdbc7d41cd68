"""`AgentId`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gymbal.arrays.backend import Constant, Tensor, cast, dtype_of, is_numpy, namespace, to_device_of
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.builtin.shapes import leading
from gymbal.transforms.context import Context
from gymbal.transforms.samples import Sample, as_array
from gymbal.transforms.spaces import Spaces, bounds, box


class AgentId(Transform):
    """Appends a one-hot of each row's agent along the last axis, so that a shared policy can tell them apart.

    `agents` is their number, which `Transformed` knows. Rows go world by world there, and in a stream with
    rows. Any other sample needs the key "agent", with each entry's number.
    """

    inverse_kind = "exact"
    needs_space = True

    def __init__(self, keys: Keys = "observation", agents: int | None = None) -> None:
        super().__init__(keys)
        self._agents = None if agents is None else check_int("agents", agents, 1)

    def space(self, space: Any, key: str) -> Any:
        shape = (*space.shape[:-1], self._count)
        low, high = (
            np.concatenate([np.atleast_1d(side), np.full(shape, end, space.dtype)], axis=-1)
            for end, side in enumerate(bounds(space))
        )
        return box(low, high, low.shape, space.dtype)

    def backward(self, y: Tensor, key: str) -> Tensor:
        return y[..., : -self._count] if self._bound[key].shape else y[..., 0]

    @property
    def _count(self) -> int:
        if self._agents is None:
            raise UsageError("AgentId needs the number of agents: give `agents`, or use Transformed")
        return self._agents

    def _meet(self, spec: Spec) -> None:
        if self._agents not in (None, len(spec.agents)):
            raise UsageError(f"{self!r} cannot serve an Env of {len(spec.agents)} agents")
        self._agents = len(spec.agents)

    def _image(self, spaces: Spaces) -> Spaces:
        image = super()._image(spaces)
        self._numbers = Constant(np.arange(self._count))
        return image

    def _recipe(self) -> dict[str, Any]:
        return super()._recipe() | {"keys": list(self.keys), "agents": self._agents}

    def _forward(self, sample: Sample, call: Context) -> None:
        for key in self._unbound(sample) if self.spaces is None else self.spaces:
            if key in sample:
                x, shape, xp = sample[key], self._bound[key].shape, namespace(sample[key])
                batch, agents = leading(x, len(shape)), to_device_of(self._whose(sample, call), x)
                if tuple(agents.shape) not in ((), batch):
                    raise UsageError(f"agent has shape {tuple(agents.shape)}, but {key} needs {batch}")
                hot = agents.reshape(
                    (*agents.shape, *[1] * max(len(shape), 1))
                ) == self._numbers.to_device_of(x)
                hot = xp.broadcast_to(cast(hot, dtype_of(x)), (*batch, *shape[:-1], self._count))
                sample[key] = xp.concat([x if shape else x[..., None], hot], axis=-1)

    def _whose(self, sample: Sample, call: Context) -> Tensor:
        if "agent" in sample:
            agents = as_array(sample["agent"], "agent")
            if is_numpy(agents) and not np.isin(agents, self._numbers.value).all():
                raise UsageError(f"agent must be numbers from 0 to {self._count - 1}, not {agents}")
            return agents
        if call.rows is None or call.rows % self._count:
            raise UsageError(f"{self!r} needs the key 'agent', or a stream with a row for each agent")
        agents = np.arange(call.rows) % self._count
        return agents if call.chosen is None else agents[call.chosen]
