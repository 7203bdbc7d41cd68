"""A stored episode whose cameras are decoded only as they are sliced, so that any length fits in memory."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.datasets.selection import Selection
from gymbal.transforms.samples import Sample


class LazyCamera:
    """One camera of one episode. A slice of it is an array `[time, ...]`."""

    def __init__(self, selection: Selection, index: int, key: str, encoded: Array, last: Array) -> None:
        self._selection, self._index, self._key = selection, index, key
        self._encoded, self._last = encoded, last
        self.shape, self.dtype = (len(encoded) + len(last), *last.shape[1:]), last.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, times: slice) -> Array:
        start, stop, _ = times.indices(len(self))
        encoded, last = self._encoded[start:stop], self._last[: stop > len(self._encoded)]
        if not len(encoded):
            return last
        frames = self._selection.decode(self._index, self._key, encoded)
        return np.concatenate([frames, last]) if len(last) else frames


def read_lazily(selection: Selection, index: int, keys: Collection[str], lasts: Sample) -> dict[str, Any]:
    """An episode's arrays, with its cameras as `LazyCamera`. `lasts` are arrays `[1, ...]` to append."""
    features, pieces = selection.locate(index)[0].features, list(selection.read_pieces(index, keys))
    episode: dict[str, Any] = {}
    for key in keys:
        feature = features[key]
        stored = np.concatenate([piece[key] for piece in pieces])
        last = np.asarray(lasts.get(key, ()), feature.dtype).reshape(-1, *feature.shape)
        if feature.is_camera and feature.encoded is not None:
            episode[key] = LazyCamera(selection, index, key, stored, last)
        else:
            values = stored if feature.encoded is None else selection.decode(index, key, stored)
            episode[key] = np.concatenate([values, last])
    return episode
