"""Where stored statistics disagree with the data."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gymbal.stats.entries import Entry
from gymbal.stats.faults import name_dimensions
from gymbal.stats.summary import QUANTILES, Summary

_OF_STD = 0.01
_OF_VALUE = 1e-5
"""The slack, as shares of the std and of the mean. Most files were summed in float32."""
_IN_RANK = 0.002
"""The slack of a quantile's rank: twice what one of ours may be off by."""


def find_differences(key: str, stored: Entry, found: Entry, summary: Summary) -> Iterator[str]:
    """A message for each stored statistic that differs from `found`, the entry of `summary`."""
    for name in (name for name in found if name in stored and name != "count"):
        theirs, ours = np.atleast_1d(stored[name]), np.atleast_1d(found[name])
        if theirs.shape != ours.shape:
            yield f"{key}: the stored statistics have the shape {list(theirs.shape)}, not {list(ours.shape)}"
            return
        misses = np.abs(theirs - ours) / (_OF_STD * found["std"] + _OF_VALUE * np.abs(found["mean"]) + 1e-8)
        is_off, below = misses > 1, {}
        # Where values are few, quantiles far apart may have the same rank.
        for at in np.flatnonzero(is_off).tolist() if name in QUANTILES else ():
            values, shares = summary.points(at)
            below[at] = shares[values < theirs.flat[at]].sum()
            not_above = shares[values <= theirs.flat[at]].sum()
            slack = _IN_RANK + shares.min()
            is_off.flat[at] = not below[at] - slack <= QUANTILES[name] <= not_above + slack
        if is_off.any():
            worst = int((misses * is_off).argmax())
            where = f" in {name_dimensions(is_off)}" if is_off.size > 1 else ""
            is_worst = np.arange(is_off.size).reshape(is_off.shape) == worst
            most = f"in {name_dimensions(is_worst)} " if is_off.sum() > 1 else ""
            rank = f", of which {below[worst]:.1%} lie below it" if below else ""
            yield (
                f"{key}: the stored {name} is off{where}: {most}it is {theirs.flat[worst]:.6g}, "
                f"against {ours.flat[worst]:.6g} in the data{rank}"
            )
