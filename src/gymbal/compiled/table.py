"""The table in which the worlds of a compiled batch keep their numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gymbal.arrays.backend import Array, aligned_zeros
from gymbal.compiled.generator import GENERATOR, seeded_words, unseeded_words
from gymbal.compiled.simulator import Simulator

LANES = 64
"""The worlds in a tile."""


def observation_columns(simulator: Simulator) -> tuple[str, ...]:
    return tuple(f"_obs_{index}" for index in range(math.prod(simulator.observation_space.shape or ())))


def columns(simulator: Simulator) -> tuple[str, ...]:
    own = ("steps", "_limit", "_reward", "_terminated", "_is_running")
    named = (*simulator.state, *simulator.parameters, *simulator.options)
    return (*GENERATOR, *observation_columns(simulator), *own, *named)


class Table:
    """The numbers of all worlds, as float64 `[tiles, columns, LANES]`.

    A world's numbers lie at fixed distances from each other, and its neighbour's right beside them. So the
    compiler can see that no two overlap, and step several worlds with one instruction.
    """

    def __init__(self, names: Sequence[str], num_envs: int) -> None:
        self.array = aligned_zeros((-(-num_envs // LANES), len(names), LANES), np.dtype(float))
        self._index = {name: index for index, name in enumerate(names)}
        self._num_envs = num_envs
        self._bits = self.array.view(np.uint64)[:, : len(GENERATOR)]
        self._bits[...] = (
            unseeded_words(len(self.array) * LANES).reshape(-1, LANES, len(GENERATOR)).swapaxes(1, 2)
        )

    def read(self, name: str) -> Array:
        """A copy of a column: `[num_envs]`."""
        return self.array[:, self._index[name]].flatten()[: self._num_envs]

    def read_world(self, world: int) -> dict[str, float]:
        return dict(zip(self._index, self.array[world // LANES, :, world % LANES].tolist(), strict=True))

    def write(self, name: str, values: float | Sequence[float], where: Array | None = None) -> None:
        worlds = np.arange(self._num_envs) if where is None else np.flatnonzero(where)
        self.array[worlds // LANES, self._index[name], worlds % LANES] = values

    def seed(self, world: int, seed: int) -> None:
        """Give a world the generator that Gymnasium makes from this seed."""
        self._bits[world // LANES, :, world % LANES] = seeded_words(seed)
