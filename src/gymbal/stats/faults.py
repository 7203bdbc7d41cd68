"""What makes statistics dangerous to normalise with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from gymbal.stats.entries import Entry

_FARTHEST = 10
"""A value that normalises beyond this is far out of range."""
_LEAST_IMAGE_STD = 0.02
"""As a share of the range. Real pictures have 0.1 to 0.3, and those of a known fault 0.002 to 0.013."""


def is_constant(centre: Any, spread: Any) -> Any:
    """The rounding of float32 leaves a constant with a spread, in proportion to its size."""
    return spread <= 1e-6 * np.maximum(1, np.abs(centre))


def constant_dimensions(entry: Entry, names: tuple[str, str]) -> Any:
    """`names` are the mean and the std, or the two ends of a range."""
    one, other = (entry[name] for name in names)
    flat = is_constant(one, other) if names[0] == "mean" else is_constant((one + other) / 2, other - one)
    return flat | (entry["min"] == entry["max"]) if entry.keys() >= {"min", "max"} else flat


def name_dimensions(mask: Any, most: int = 32) -> str:
    if mask.size == 1:
        return "its one dimension"
    places = [str(at[0] if len(at) == 1 else tuple(at)) for at in np.argwhere(mask.squeeze())[:most].tolist()]
    more = f" and {mask.sum() - most:,} more" if mask.sum() > most else ""
    return f"dimension{'s' * (len(places) > 1)} {', '.join(places)}{more}"


def find_faults(key: str, entry: Entry) -> Iterator[str]:
    pair = next((p for p in (("mean", "std"), ("min", "max"), ("q01", "q99")) if entry.keys() >= {*p}), None)
    if pair is None:
        return
    flat = constant_dimensions(entry, pair)
    if flat.any():
        yield f"{key} is constant in {name_dimensions(flat)}"
    low, high = entry.get("min", entry.get("q01")), entry.get("max", entry.get("q99"))
    if low is None or high is None:
        return
    if "std" in entry and flat.ndim == 3 and flat.shape[1:] == (1, 1):
        std = entry["std"]
        if (((std < _LEAST_IMAGE_STD * (high - low)) | (std > 0.51 * (high - low))) & (high > low)).any():
            shown = ", ".join(f"{each:.2g}" for each in std.ravel())
            pixels = f"{low.min():.2g} to {high.max():.2g}"
            yield f"{key} has an implausible image std of {shown}, for pixels from {pixels}"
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
