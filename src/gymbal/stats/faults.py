"""What makes statistics dangerous to normalise with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.stats.entries import Entry

_MOST_NAMED = 32
_FARTHEST = 10
"""A value that normalises beyond this is far out of range."""
_LEAST_IMAGE_STD = 0.02
"""A share of the range. Real pictures have 0.1 to 0.3, and those of a known fault 0.002 to 0.013."""


def is_constant(centre: Any, spread: Any) -> Any:
    """Where a spread is no more than float32's rounding leaves a constant of that size."""
    return spread <= 1e-6 * np.maximum(1, np.abs(centre))


def constant_dimensions(entry: Entry, names: tuple[str, str]) -> Any:
    """The mask of the constant dimensions. `names` are the mean and the std, or the ends of a range."""
    one, other = (entry[name] for name in names)
    flat = is_constant(one, other) if names[0] == "mean" else is_constant((one + other) / 2, other - one)
    return flat | (entry["min"] == entry["max"]) if entry.keys() >= {"min", "max"} else flat


def name_dimensions(mask: Array) -> str:
    """The true places of a mask, in words."""
    if mask.size == 1:
        return "its one dimension"
    places = [
        str(at[0] if len(at) == 1 else tuple(at)) for at in np.argwhere(mask.squeeze())[:_MOST_NAMED].tolist()
    ]
    more = f" and {mask.sum() - _MOST_NAMED:,} more" if mask.sum() > _MOST_NAMED else ""
    noun = "dimensions" if len(places) > 1 else "dimension"
    return f"{noun} {', '.join(places)}{more}"


def find_faults(key: str, entry: Entry) -> Iterator[str]:
    """A message for each danger in the statistics of one key."""
    pair = next((p for p in (("mean", "std"), ("min", "max"), ("q01", "q99")) if entry.keys() >= {*p}), None)
    if pair is None:
        return
    if np.any(entry.get("std", 0) < 0) or np.any(entry.get("min", -np.inf) > entry.get("max", np.inf)):
        yield f"{key} has a negative std, or a min above its max"
        return
    flat = constant_dimensions(entry, pair)
    if flat.any():
        yield f"{key} is constant in {name_dimensions(flat)}"
    low, high = entry.get("min", entry.get("q01")), entry.get("max", entry.get("q99"))
    if pair[1] == "std" and flat.ndim == 3 and flat.shape[1:] == (1, 1):
        whole = np.zeros(1), np.full(1, 255 if entry["mean"].max() > 1 else 1)
        (darkest, brightest), std = whole if low is None or high is None else (low, high), entry["std"]
        span = brightest - darkest
        if (((std < _LEAST_IMAGE_STD * span) | (std > 0.51 * span)) & (span > 0)).any():
            stds = ", ".join(f"{each:.2g}" for each in std.ravel())
            pixels = f"{darkest.min():.3g} to {brightest.max():.3g}"
            yield f"{key} has an implausible image std of {stds}, for pixels from {pixels}"
    if low is None or high is None:
        return
    if entry.keys() >= {"q01", "q99"}:
        middle, half = (entry["q01"] + entry["q99"]) / 2, (entry["q99"] - entry["q01"]) / 2
        is_far = (
            (np.maximum(high - middle, middle - low) > _FARTHEST * half) & ~flat & entry.get("mask", True)
        )
        if is_far.any():
            yield (
                f"{key} is nearly constant in {name_dimensions(is_far)}: by its quantiles, "
                f"some values normalise far out of range (beyond {_FARTHEST})"
            )
