"""The plot of a dataset."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gymbal.cli.plot import Plot, bin_edges
from gymbal.cli.terminal import plain
from gymbal.core.errors import UsageError
from gymbal.datasets.lerobot import BOOKKEEPING
from gymbal.stats.entries import Entry, Stats
from gymbal.stats.summary import Summary

MOST_PANELS = 96
_ACROSS = 6
_BOUNDS = (
    ("min and max", ("min", "max"), False, {"color": "#777777", "linestyle": ":"}),
    ("q01 and q99", ("q01", "q99"), False, {"color": "#e67832"}),
    ("stored q01 and q99", ("q01", "q99"), True, {"color": "#111111", "linestyle": "--"}),
)


def save_histograms(
    plot: Plot, title: str, summaries: dict[str, Summary], found: Stats, stored: Stats
) -> int:
    """A panel for each dimension, actions first. Returns how many were left out."""
    keys = [key for key, summary in summaries.items() if summary.has_quantiles]
    keys = sorted(
        [key for key in keys if key not in BOOKKEEPING] or keys, key=lambda key: not key.startswith("action")
    )
    panels = [(key, at) for key in keys for at in range(math.prod(summaries[key].shape))]
    if not panels:
        raise UsageError(f"there is nothing to plot: {', '.join(summaries)} has too many dimensions")
    shown, figure = panels[:MOST_PANELS], plot.figure
    across, down = min(len(shown), _ACROSS), math.ceil(len(shown) / _ACROSS)
    figure.set_size_inches(max(2.6 * across, 6), 1.9 * down + 0.8)
    figure.suptitle(title, parse_math=False)
    lines: dict[str, Any] = {}
    for number, (key, at) in enumerate(shown, 1):
        axes = figure.add_subplot(down, across, number)
        label = f"{key} [{at}]" if summaries[key].shape else key
        axes.set_title(plain(label), fontsize=9, parse_math=False)
        lines |= _draw(axes, summaries[key], at, found[key], stored.get(key, {}))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    plot.write()
    return len(panels) - len(shown)


def _draw(axes: Any, summary: Summary, at: int, found: Entry, stored: Entry) -> dict[str, Any]:
    values, shares = summary.points(at)
    edges = bin_edges(np.r_[values, found["min"].flat[at], found["max"].flat[at]])
    axes.stairs(np.histogram(values, edges, weights=shares)[0], edges, fill=True, color="#326ebe")
    axes.set_yticks([])
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    lines = {}
    for label, names, is_stored, style in _BOUNDS:
        for bound in map((stored if is_stored else found).get, names):
            if bound is not None and bound.size == found["min"].size:
                lines[label] = axes.axvline(bound.flat[at], linewidth=1, **style)
    return lines
