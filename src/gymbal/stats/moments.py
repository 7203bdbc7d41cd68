"""Joining the moments of several parts of some data."""

from __future__ import annotations

import numpy as np

from gymbal.arrays.backend import Array


def merge(tables: Array) -> Array:
    """One table `[3, ...]` from `[parts, 3, ...]`: the count, the mean, and the sum of squared distances."""
    counts, means, squares = tables.swapaxes(0, 1)
    count = counts.sum(axis=0)
    # Distances are from the largest part's mean, so that equal means give that mean and no variance.
    start = np.take_along_axis(means, counts.argmax(axis=0)[None], axis=0)[0]
    mean = start + (counts * (means - start)).sum(axis=0) / np.where(count > 0, count, 1)
    return np.array([count, mean, (squares + counts * (means - mean) ** 2).sum(axis=0)])
