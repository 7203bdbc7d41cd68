"""The statistics that LeRobot stores: those of the dataset, and those of each episode."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.stats.entries import Stats
from gymbal.stats.layouts import join_entries
from gymbal.stats.summary import QUANTILES, Summary

_SHARES = {"min": 0.0, "max": 1.0, **QUANTILES}
_SAMPLED_SIDE = 48
"""Of an array that is larger than a picture of this side, a grid of about so many entries a side counts."""
_MOST_POINTS = 2**22
"""Of an episode with more pixels or other points, every second frame counts, or every third, and so on."""


class Statistics:
    """The statistics of the frames of one flush, which continue the dataset's `earlier` summaries.

    LeRobot's resume joins them with its own, so they have its shapes: a value for each entry of a column's
    last axis, or `(channels, 1, 1)` for the `pictures`, each of which has a number to be divided by.
    """

    def __init__(self, earlier: Mapping[str, Summary | None], pictures: Mapping[str, int]) -> None:
        self.summaries = {name: None if old is None else old.copy() for name, old in earlier.items()}
        """None for a column that has held an infinity."""
        self._pictures = pictures
        self._open: dict[str, list[Array]] = defaultdict(list)
        self._tables: dict[str, list[Array]] = defaultdict(list)

    def add(self, columns: Mapping[str, Array], is_last: Array | None = None) -> None:
        """Count the next frames, which may begin and end anywhere in an episode.

        `is_last` marks each episode's last frame. Without it they count for the dataset, and for no episode.
        """
        for name, values in columns.items():
            points = _as_points(values)
            self._open[name] += [] if is_last is None else [points]
            if not np.isfinite(points).all():
                self.summaries[name] = None
            if summary := self.summaries.setdefault(name, Summary(points.shape[2:], points.dtype)):
                summary.add(points)
        if is_last is not None and is_last.any():
            for name in columns:
                points = np.concatenate(self._open[name])
                ends = np.flatnonzero(is_last) + 1 + len(points) - len(is_last)
                self._tables[name].append(_measure_episodes(points, ends))
                self._open[name] = [points[ends[-1] :]]

    def of_dataset(self, with_quantiles: bool, stored: Stats) -> Stats:
        """The dataset's statistics. `stored` are those that it had before an append.

        The earlier pictures have not been counted again, so their statistics are joined with the new ones.
        Stored quantiles stay until there are new ones, and those of pictures for good.
        """
        found = self._measure(with_quantiles)
        for name in found.keys() & stored.keys():
            old, new = stored[name], found[name]
            if name in self._pictures:
                is_whole = old.keys() >= {"count", "mean", "std", "min", "max"}
                new = join_entries(name, {"earlier": old, "new": new}) if is_whole else {}
            found[name] = old | new
        return {name: entry for name, entry in stored.items() if name not in self.summaries} | found

    def _measure(self, with_quantiles: bool) -> Stats:
        return {
            name: {
                statistic: x if statistic == "count" else self._in_units(name, x)
                for statistic, x in summary.entry(with_quantiles).items()
            }
            for name, summary in self.summaries.items()
            if summary
        }

    def of_episodes(self, lengths: Array) -> dict[str, Array]:
        """The columns for the table of episodes. LeRobot's resume breaks that table if one is missing."""
        columns = {}
        for name, tables in self._tables.items():
            for statistic, x in zip(("mean", "std", *_SHARES), np.concatenate(tables, axis=1), strict=True):
                columns[f"stats/{name}/{statistic}"] = self._in_units(name, x)
            columns[f"stats/{name}/count"] = lengths[:, None]
        return columns

    def _in_units(self, name: str, x: Array) -> Array:
        return x[..., None, None] / self._pictures[name] if name in self._pictures else x


def _as_points(values: Array) -> Array:
    """A column as a new array `[frames, points, the last axis]`."""
    shape = values.shape[1:] or (1,)
    if math.prod(shape) > 3 * _SAMPLED_SIDE**2:
        values = values[:, *(slice(None, None, max(side // _SAMPLED_SIDE, 1)) for side in shape[:-1])]
    return values.copy().reshape(len(values), -1, shape[-1])


def _measure_episodes(points: Array, ends: Array) -> Array:
    """`[statistics, episodes, the last axis]`. Episodes of equal length are measured together."""
    lengths, width = np.diff(ends, prepend=0), points.shape[2]
    table = np.empty((2 + len(_SHARES), len(ends), width))
    for length in np.unique(lengths).tolist():
        chosen = np.flatnonzero(lengths == length)
        frames = ends[chosen, None] + np.arange(-length, 0, 1 + length * points.shape[1] // _MOST_POINTS)
        block = points[frames].transpose(0, 3, 1, 2).astype(np.float64, "C").reshape(len(chosen), width, -1)
        with np.errstate(invalid="ignore"):
            table[:2, chosen] = block.mean(axis=2), block.std(axis=2)
            block.sort()  # np.quantile takes several times as long
            ranks = np.array([*_SHARES.values()]) * (block.shape[2] - 1)
            low, high = block[..., np.floor(ranks).astype(int)], block[..., np.ceil(ranks).astype(int)]
            table[2:, chosen] = np.where(low < high, low + (high - low) * (ranks % 1), low).transpose(2, 0, 1)
    return table
