"""Quantiles of more numbers than memory holds."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gymbal.arrays.backend import Array

_HELD = 2**15
_FAN = 8
"""Of `_HELD` sorted numbers, the middle one of each `_FAN` goes up a level, and stands for them all.

That moves a rank by at most `_FAN / 2 / _HELD` of the count: 0.012% a level. So the error stays under 0.1%
for 5e11 numbers, in whatever order they come, and below `_HELD` numbers there is none.
"""


@dataclass(frozen=True)
class Sketch:
    """A sample of sorted data, in levels `[dimensions, numbers]`. One at level `h` stands for `_FAN ** h`."""

    levels: tuple[Array, ...] = ()

    def plus(self, values: Array) -> Sketch:
        """The sketch that has also seen `values`, which is `[dimensions, numbers]`."""
        levels, height = list(self.levels), 0
        while values.size:
            held = np.concatenate([*levels[height : height + 1], values], axis=1)
            full = held.shape[1] - held.shape[1] % _HELD
            levels[height : height + 1] = [held[:, full:].copy()]
            blocks = held[:, :full].reshape(len(held), -1, _HELD)
            blocks.sort(kind="stable" if held.itemsize == 1 else None)  # for bytes, that is a radix sort
            # Eight have two middles. Taking turns keeps the levels' errors from adding up.
            values = blocks[..., _FAN // 2 - height % 2 :: _FAN].reshape(len(held), -1)
            height += 1
        return Sketch(tuple(levels))

    def points(self, dimension: int) -> tuple[Array, Array]:
        """Sorted numbers, and how many each stands for."""
        values = np.concatenate([level[dimension] for level in self.levels]).astype(np.float64)
        weights = np.repeat(_FAN ** np.arange(len(self.levels)), [level.shape[1] for level in self.levels])
        order = values.argsort()
        return values[order], weights[order]

    def quantiles(self, shares: Array) -> Array:
        """The quantiles `[shares, dimensions]`, interpolated as by NumPy."""
        found = np.empty((len(shares), len(self.levels[0])))
        for dimension in range(found.shape[1]):
            values, weights = self.points(dimension)
            ends = weights.cumsum()
            ranks = shares * (ends[-1] - 1)
            low, high = (values[ends.searchsorted(side(ranks), "right")] for side in (np.floor, np.ceil))
            found[:, dimension] = low + (high - low) * (ranks % 1)
        return found
