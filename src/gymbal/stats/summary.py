"""The statistics of one key, from data that stream by."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.stats.entries import Entry
from gymbal.stats.moments import merge
from gymbal.stats.quantiles import Sketch

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_MOST_SKETCHED = 1024
"""A wider key gets no quantiles, since each dimension's take up to a megabyte."""
LEAST_SIDE = 32
"""Anything smaller is more likely a grid of symbols than a picture."""
_BLOCK = 2**19
"""About so many numbers are taken in at once."""
_MOST_MERGED = 2**14
"""The dimensions that are merged at once. A stack of pictures has millions, and each takes 200 bytes."""


def colour_axis(shape: tuple[int, ...]) -> int | None:
    """Where a picture of this shape has its three colours, or None if it is no picture."""
    if len(shape) != 3 or sorted(shape)[1] < LEAST_SIDE:
        return None
    return next((axis for axis in (2, 0) if shape[axis] == 3), None)


class Summary:
    """The statistics of arrays `[any, *shape]`. As in LeRobot, pictures count by colour, bytes as 0 to 1."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._colours = colour_axis(shape)
        self.shape = shape if self._colours is None else (3, 1, 1)
        self._unit = 255 if self._colours is not None and dtype == np.uint8 else 1
        self._width = math.prod(self.shape)
        self._moments = np.zeros((2, self._width))
        """Each dimension's mean and sum of squared distances, over `_rows` values."""
        self._low, self._high = np.full(self._width, np.inf), np.full(self._width, -np.inf)
        self._sketch = Sketch() if self._width <= _MOST_SKETCHED else None
        self._waiting: list[Array] = []
        self._numbers = self._rows = self._count = 0

    @property
    def has_quantiles(self) -> bool:
        return self._sketch is not None

    def add(self, values: Array) -> None:
        self._count += len(values)
        if self._colours is not None:
            values = np.moveaxis(values, 1 + self._colours, -1)
        rows, most = values.reshape(-1, self._width), max(_BLOCK // self._width, 1)
        for start in range(0, len(rows), most):
            self._waiting.append(rows[start : start + most].copy())  # a view would keep all its base alive
            self._numbers += self._waiting[-1].size
            if self._numbers >= _BLOCK or len(self._waiting) >= 1024:
                self._flush()

    def copy(self) -> Summary:
        self._flush()
        twin = copy.copy(self)  # the sketch never changes in place
        twin._moments, twin._low, twin._high = self._moments.copy(), self._low.copy(), self._high.copy()
        twin._waiting = []
        return twin

    def entry(self, with_quantiles: bool = True) -> Entry:
        self._flush()
        mean, squares = self._moments
        found = {"mean": mean, "std": np.sqrt(squares / self._rows), "min": self._low, "max": self._high}
        if with_quantiles and self._sketch is not None:
            found.update(zip(QUANTILES, self._sketch.quantiles(np.array([*QUANTILES.values()])), strict=True))
        shaped = {name: (x / self._unit).reshape(self.shape) for name, x in found.items()}
        return shaped | {"count": np.array([self._count], np.float64)}

    def points(self, dimension: int) -> tuple[Array, Array]:
        """Sorted values of one flat dimension, and the share of the data that each stands for."""
        self._flush()
        assert self._sketch is not None
        values, weights = self._sketch.points(dimension)
        return values / self._unit, weights / weights.sum()

    def _flush(self) -> None:
        if not self._waiting:
            return
        block = np.ascontiguousarray(np.concatenate(self._waiting).T)
        self._waiting, self._numbers = [], 0
        for start in range(0, self._width, _MOST_MERGED):
            part = slice(start, start + _MOST_MERGED)
            new = _find_moments(block[part])
            old = np.array([np.full(new.shape[1], self._rows), *self._moments[:, part]])
            self._moments[:, part] = merge(np.array([old, new]))[1:]
        self._rows += block.shape[1]
        np.minimum(self._low, block.min(axis=1), out=self._low)
        np.maximum(self._high, block.max(axis=1), out=self._high)
        if self._sketch is not None:
            self._sketch = self._sketch.plus(block)


def _find_moments(block: Array) -> Array:
    """The table `[3, dimensions]` that `merge` takes, for the values `[dimensions, numbers]`."""
    # Distances from the first value: a constant then has that very mean, and no spread.
    start = block[:, 0].astype(np.float64)
    distances = block - start[:, None]
    shift = distances.mean(axis=1)
    distances -= shift[:, None]
    squares = np.einsum("ij,ij->i", distances, distances)
    return np.array([np.full(len(block), block.shape[1]), start + shift, squares])
