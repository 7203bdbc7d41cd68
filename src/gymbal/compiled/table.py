"""The table in which the worlds of a compiled batch keep their numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array, aligned_zeros
from gymbal.arrays.masks import has_all
from gymbal.compiled.generator import GENERATOR, hashed_words, seeded_words, unseeded_words
from gymbal.core.arguments import Seeds, SpreadSeeds

LANES = 64
"""The worlds in a tile of a scalar simulator."""


class Table:
    """The memory of all worlds, as words of eight bytes: `[tiles, words, lanes]`. `dtype` is one world's.

    With one lane, each world is a record. With more, a world's numbers lie at fixed distances from each
    other, and its neighbour's right beside them. So the compiler can see that no two overlap, and step
    several worlds with one instruction.
    """

    def __init__(self, dtype: np.dtype[Any], num_envs: int, lanes: int) -> None:
        self.dtype, self._num_envs, self._lanes = dtype, num_envs, lanes
        self.array = aligned_zeros((-(-num_envs // lanes), dtype.itemsize // 8, lanes), np.dtype(float))
        self._worlds = self.array.view(np.uint64).swapaxes(1, 2)
        self._generators = self._worlds[..., : len(GENERATOR)]
        self._generators[...] = unseeded_words(len(self.array) * lanes).reshape(self._generators.shape)

    def field(self, name: str) -> Array:
        """A view of one field of all worlds: `[tiles, lanes, ...]`."""
        fields: Any = self.dtype.fields
        (kind, offset), (tiles, _, lanes) = fields[name], self.array.shape
        return np.ndarray((tiles, lanes), kind, self.array, offset * lanes, (self.array.strides[0], 8))

    def read(self, name: str, where: Array | None = None) -> Array:
        """A copy of a field: `[worlds, ...]`."""
        return self.field(name)[self._places(where)]

    def read_world(self, world: int) -> dict[str, Any]:
        """The public fields of a world, as Python's numbers and as copies of arrays."""
        names = [name for name in self.dtype.names or () if name[0] != "_"]
        values = [self.field(name)[divmod(world, self._lanes)] for name in names]
        return {name: x.copy() if x.ndim else x.item() for name, x in zip(names, values, strict=True)}

    def write(self, name: str, values: Any, where: Array | None = None) -> None:
        self.field(name)[self._places(where)] = values

    def seed(self, seeds: Seeds, where: Array) -> None:
        """Give each world in `where` that has a seed the generator that Gymnasium makes from it."""
        for world, seed in enumerate(seeds or ()):
            if seed is not None and where[world]:
                self._generators[divmod(world, self._lanes)] = seeded_words(seed)

    def reseed(self, seeds: Sequence[int | None], where: Array) -> None:
        """The same for a restore, where any generator will do that depends only on the seed."""
        try:
            numbers = seeds.to_array() if isinstance(seeds, SpreadSeeds) else np.array(seeds, np.uint64)
        except (TypeError, OverflowError):  # some are None, or beyond 64 bits
            where = where & [seed is not None for seed in seeds]
            numbers = np.array([_fit_word(seed or 0) for seed in seeds], np.uint64)
        _put(self._generators, hashed_words(numbers), where)

    def get_words(self) -> Array:
        """A copy of each world's memory: uint64 `[num_envs, words]`."""
        return self._worlds.copy().reshape(-1, self.array.shape[1])[: self._num_envs]

    def set_words(self, words: Array, where: Array) -> None:
        """Write such a copy into the worlds of `where`."""
        if words.strides[0] == 0 and has_all(where):  # one world for all, as a planner branches it
            self._worlds[0] = words[0]
            self.array[1:] = self.array[0]
        else:
            _put(self._worlds, words, where)

    def _places(self, where: Array | None) -> tuple[Array, Array]:
        """The tile and the lane of each chosen world."""
        return np.divmod(np.arange(self._num_envs) if where is None else np.flatnonzero(where), self._lanes)


def _put(target: Array, words: Array, where: Array) -> None:
    """Copy the chosen worlds of `words` (`[num_envs, words]`) into `target` (`[tiles, lanes, words]`)."""
    lanes = target.shape[1]
    if not has_all(where):
        target[np.divmod(np.flatnonzero(where), lanes)] = words[where]
        return
    tiles, rest = divmod(len(words), lanes)
    target[:tiles] = words[: tiles * lanes].reshape(target[:tiles].shape)
    target[tiles:, :rest] = words[tiles * lanes :]


def _fit_word(seed: int) -> int:
    return seed if seed < 2**64 else int(seeded_words(seed)[0])
