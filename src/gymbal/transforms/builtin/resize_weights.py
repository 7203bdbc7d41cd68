"""The weights that resize one axis."""

from __future__ import annotations

import math

import numpy as np

from gymbal.arrays.coefficients import Taps

METHODS = ("bilinear", "area", "nearest")


def resizing(old: int, new: int, method: str) -> Taps:
    """The source pixels and weights of each new pixel, for an axis that goes from `old` pixels to `new`."""
    scale = old / new
    centres = (np.arange(new) + 0.5) * scale
    if method == "nearest":
        return Taps([(2 * np.arange(new) + 1) * old // (2 * new)], np.ones((1, new)))
    reach = max(scale, 1) if method == "bilinear" else (scale + 1) / 2
    sources = np.floor(centres - reach).astype(int) + np.arange(math.ceil(2 * reach) + 2)[:, None]
    # A triangle, or for "area" the overlap of two pixels, which is a triangle with its top cut off.
    weights = np.minimum(
        reach - np.abs(sources + 0.5 - centres), np.inf if method == "bilinear" else min(scale, 1)
    )
    is_used = (weights > 1e-9) & (sources >= 0) & (sources < old)
    # An output with fewer taps than the others repeats its last, and shares out that weight. A weight of 0
    # would turn an infinite depth into NaN.
    counts, columns = is_used.sum(axis=0), np.arange(new)
    taps = np.arange(counts.max())[:, None]
    picks = is_used.argmax(axis=0) + np.minimum(taps, counts - 1)
    shares = weights[picks, columns] / np.where(taps >= counts - 1, len(taps) - counts + 1, 1)
    return Taps(sources[picks, columns], shares / shares.sum(axis=0))
