"""The arrays through which an engine and its shards talk."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gymbal.arrays.backend import CACHE_LINE, Array
from gymbal.batch.layout import Layout
from gymbal.core.spec import Spec
from gymbal.core.step import FLAGS


@dataclass(frozen=True, slots=True)
class StepBuffers:
    where: Array
    actions: list[Array]
    observation: list[Array]
    final_observation: list[Array]
    reward: Array
    raw_reward: Array
    flags: Array
    """`[6, rows]`, in the order of `FLAGS`. `world_done` stands in each row of its world."""
    legal: Array | None
    spare: list[Array]
    """Room for the rewards, flags and `legal` of a second Step."""

    def second(self) -> StepBuffers:
        """The place of that Step, whose observation is `final_observation`."""
        reward, raw_reward, flags, legal = self.spare
        masks = None if self.legal is None else legal
        return replace(
            self,
            observation=self.final_observation,
            reward=reward,
            raw_reward=raw_reward,
            flags=flags,
            legal=masks,
        )

    @classmethod
    def lay_out(cls, spec: Spec, allocate: Callable[[int], Any]) -> StepBuffers:
        """Place the arrays in the buffer that `allocate(size)` returns. Equal specs give equal places."""
        rows = spec.rows
        actions = Layout("action", spec.action_space).leaves
        seen = Layout("observation", spec.observation_space).leaves
        wanted: list[tuple[tuple[int, ...], Any]] = [
            ((spec.num_envs,), bool),
            *(((rows, *leaf.shape), leaf.dtype) for leaf in (*actions, *seen, *seen)),
            ((rows,), np.float32),
            ((rows,), np.float32),
            ((len(FLAGS), rows), bool),
            ((rows, spec.action_size if spec.masked else 1), bool),
        ]
        wanted += wanted[-4:]
        starts = [0]
        for shape, dtype in wanted:
            lines = math.prod(shape) * np.dtype(dtype).itemsize // CACHE_LINE + 1
            starts.append(starts[-1] + lines * CACHE_LINE)
        buffer = allocate(starts.pop())
        arrays = (np.ndarray(*kind, buffer, start) for kind, start in zip(wanted, starts, strict=True))
        return cls(
            where=next(arrays),
            actions=[next(arrays) for _ in actions],
            observation=[next(arrays) for _ in seen],
            final_observation=[next(arrays) for _ in seen],
            reward=next(arrays),
            raw_reward=next(arrays),
            flags=next(arrays),
            legal=(next(arrays), None)[not spec.masked],
            spare=list(arrays),
        )

    def blank(self) -> None:
        """Show finished worlds, to which nothing has happened."""
        self.reward[...] = self.raw_reward[...] = 0
        self.flags[...] = [[name == "world_done"] for name in FLAGS]
        if self.legal is not None:
            self.legal[...] = True

    def part(self, worlds: slice) -> StepBuffers:
        """A view of some consecutive worlds."""
        agents = len(self.reward) // len(self.where)
        rows = slice(worlds.start * agents, worlds.stop * agents)
        return StepBuffers(
            where=self.where[worlds],
            actions=[array[rows] for array in self.actions],
            observation=[array[rows] for array in self.observation],
            final_observation=[array[rows] for array in self.final_observation],
            reward=self.reward[rows],
            raw_reward=self.raw_reward[rows],
            flags=self.flags[:, rows],
            legal=None if self.legal is None else self.legal[rows],
            spare=[self.spare[0][rows], self.spare[1][rows], self.spare[2][:, rows], self.spare[3][rows]],
        )
