"""`AgentId`: a one-hot of the row's agent, as part of its observation."""

from __future__ import annotations

import numpy as np

from gymbal.arrays.backend import Constant, Tensor, cast, dtype_of, is_numpy, namespace, to_device_of
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.transforms.base import Keys, Transform, bound_spaces
from gymbal.transforms.builtin.shapes import leading
from gymbal.transforms.context import Context
from gymbal.transforms.samples import Sample, as_array
from gymbal.transforms.spaces import Space, Spaces, bounds, box, require_small


class AgentId(Transform):
    """Appends a one-hot of each row's agent along the last axis, so that a shared policy can tell them apart.

    In an Env and in a stream with rows, the rows go world by world, so a row's number gives its agent. Any
    other sample needs the key "agent", with each entry's number. The inverse drops the one-hot.

    Args:
        keys: The arrays to extend. Their dtype stays.
        agents: The number of agents. `Transformed` fills it in.
    """

    inverse_kind = "exact"
    needs_space = True

    def __init__(self, keys: Keys = "observation", agents: int | None = None) -> None:
        super().__init__(keys)
        self._agents = None if agents is None else check_int("agents", agents, 1)
        self.arguments = {"keys": list(self.keys), "agents": self._agents} | self.arguments

    def space(self, space: Space, key: str) -> Space:
        require_small(shape := (*space.shape[:-1], self._count))
        low, high = (
            np.concatenate([np.atleast_1d(side), np.full(shape, end, space.dtype)], axis=-1)
            for end, side in enumerate(bounds(space))
        )
        return box(low, high, low.shape, space.dtype)

    def backward(self, y: Tensor, key: str) -> Tensor:
        return y[..., : -self._count] if bound_spaces(self)[key].shape else y[..., 0]

    @property
    def _count(self) -> int:
        if self._agents is None:
            raise UsageError("AgentId needs the number of agents: give `agents`, or use Transformed")
        return self._agents

    def check_env(self, spec: Spec | None) -> None:
        if spec is not None:
            if self._agents not in (None, len(spec.agents)):
                raise UsageError(f"{self!r} cannot serve an Env of {len(spec.agents)} agents")
            self._agents = len(spec.agents)
            self.arguments = self.arguments | {"agents": self._agents}

    def map_spaces(self, spaces: Spaces) -> Spaces:
        image = super().map_spaces(spaces)
        self._numbers = Constant(np.arange(self._count))
        return image

    def apply(self, sample: Sample, context: Context) -> None:
        for key in self.keys_in(sample):
            x, shape, xp = sample[key], bound_spaces(self)[key].shape, namespace(sample[key])
            batch, agents = leading(x, len(shape)), to_device_of(self._agent_numbers(sample, context), x)
            if tuple(agents.shape) not in ((), batch):
                raise UsageError(f"agent has shape {tuple(agents.shape)}, but {key} needs {batch}")
            hot = agents.reshape((*agents.shape, *[1] * max(len(shape), 1))) == self._numbers.to_device_of(x)
            hot = xp.broadcast_to(cast(hot, dtype_of(x)), (*batch, *shape[:-1], self._count))
            sample[key] = xp.concat([x if shape else x[..., None], hot], axis=-1)

    def _agent_numbers(self, sample: Sample, context: Context) -> Tensor:
        if "agent" in sample:
            agents = as_array(sample["agent"], "agent")
            if is_numpy(agents) and not np.isin(agents, self._numbers.value).all():
                raise UsageError(f"agent must be numbers from 0 to {self._count - 1}, not {agents}")
            return agents
        rows = context.row_numbers()
        if rows is None or (context.rows or 0) % self._count:
            raise UsageError(f"{self!r} needs the key 'agent', or a stream with a row for each agent")
        return rows % self._count
