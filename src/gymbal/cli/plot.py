"""The figures that `--plot` draws: histograms of a run or a dataset, and one episode."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from gymbal._utils.files import as_path, require_writable
from gymbal.arrays.backend import Array
from gymbal.cli.terminal import plain
from gymbal.core.errors import UsageError, import_extra
from gymbal.datasets.episode import BOOKKEEPING
from gymbal.datasets.source import Feature
from gymbal.evaluation.report import Report
from gymbal.stats.entries import Entry, Stats
from gymbal.stats.summary import Summary

MOST_PANELS = 96
_ACROSS = 6
_MOST_KEYS, _MOST_CURVES = 24, 64
_BARS, _MARK = "#326ebe", "#e67832"
_BOUNDS = (
    ("min and max", ("min", "max"), False, {"color": "#777777", "linestyle": ":"}),
    ("q01 and q99", ("q01", "q99"), False, {"color": _MARK}),
    ("stored q01 and q99", ("q01", "q99"), True, {"color": "#111111", "linestyle": "--"}),
)


class Plot:
    """A figure and its file. The path is checked at once."""

    def __init__(self, path: Path) -> None:
        self.figure = import_extra("matplotlib.figure", "plot").Figure(layout="constrained")
        self.path = as_path(path)
        formats = self.figure.canvas.get_supported_filetypes().keys() - {"pgf"}  # that one needs TeX
        if path.suffix[1:].lower() not in formats:
            raise UsageError(f"--plot needs a file name that ends in .png, .svg or .pdf, not {str(path)!r}")
        require_writable(self.path, "the plot")

    def write(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)  # it may have been removed since
            self.figure.savefig(self.path, dpi=120)
        except OSError as error:
            raise UsageError(f"cannot write the plot: {error}") from error


def plot_run(plot: Plot, title: str, report: Report) -> None:
    plot.figure.set_size_inches(9, 3.6)
    plot.figure.suptitle(plain(title), parse_math=False)
    panels = {"return": report.returns, "length (steps)": report.lengths}
    for axes, (label, table) in zip(plot.figure.subplots(1, 2), panels.items(), strict=True):
        values = table[np.isfinite(table)]
        axes.set(xlabel=label, ylabel="episodes")
        axes.spines[["top", "right"]].set_visible(False)
        axes.locator_params(axis="y", integer=True)
        if len(values):
            axes.hist(values, _bin_edges(values), color=_BARS)
            axes.axvline(values.mean(), color=_MARK, label=f"mean {values.mean():,.6g}")
            axes.legend(frameon=False)
    plot.write()


def plot_dataset(plot: Plot, title: str, summaries: dict[str, Summary], found: Stats, stored: Stats) -> int:
    """Draw a panel for each dimension, actions first. Returns how many were left out."""
    keys = [key for key, summary in summaries.items() if summary.has_quantiles]
    keys = [key for key in keys if key not in BOOKKEEPING] or keys
    keys.sort(key=lambda key: not key.startswith("action"))
    panels = [(key, at) for key in keys for at in range(math.prod(summaries[key].shape))]
    if not panels:
        raise UsageError(f"there is nothing to plot: {', '.join(summaries)} has too many dimensions")
    drawn, figure = panels[:MOST_PANELS], plot.figure
    across, down = min(len(drawn), _ACROSS), math.ceil(len(drawn) / _ACROSS)
    figure.set_size_inches(max(2.6 * across, 6), 1.9 * down + 0.8)
    figure.suptitle(plain(title), parse_math=False)
    lines: dict[str, Any] = {}
    for number, (key, at) in enumerate(drawn, 1):
        axes = figure.add_subplot(down, across, number)
        label = f"{key} [{at}]" if summaries[key].shape else key
        axes.set_title(plain(label), fontsize=9, parse_math=False)
        lines |= _draw(axes, summaries[key], at, found[key], stored.get(key, {}))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    plot.write()
    return len(panels) - len(drawn)


def plot_episode(plot: Plot, title: str, episode: dict[str, Any], features: dict[str, Feature]) -> list[str]:
    """Draw some frames of each camera, and the curves of the other keys. Returns the keys left out."""
    keys = [key for key, each in features.items() if each.kind != "text" and key != "timestamp"]
    keys.sort(key=lambda key: (not features[key].is_camera, features[key].dtype == bool))
    drawn = [key for key in keys if features[key].is_camera or math.prod(features[key].shape) <= _MOST_CURVES]
    drawn, figure = drawn[:_MOST_KEYS], plot.figure
    heights = [0.8 if features[key].dtype == bool else 1.9 for key in drawn]
    figure.set_size_inches(11, sum(heights) + 0.5)
    figure.suptitle(plain(title)[:120], parse_math=False)
    grid = figure.add_gridspec(max(len(drawn), 1), _ACROSS, height_ratios=heights or None)
    for row, key in enumerate(drawn):
        x = episode[key]
        if features[key].is_camera:
            times = np.linspace(0, len(x) - 1, min(_ACROSS, len(x))).round().astype(int)
            panels = [figure.add_subplot(grid[row, place]) for place in range(len(times))]
            for axes, time in zip(panels, times, strict=True):
                picture = x[time : time + 1][0]
                axes.imshow(np.moveaxis(picture, 0, -1) if picture.shape[2:] > (4,) else picture)
                axes.set(xticks=[], yticks=[], xlabel=f"frame {time}")
        else:
            panels = [figure.add_subplot(grid[row, :])]
            panels[0].plot(x.reshape(len(x), -1).astype(float), linewidth=1)
            panels[0].spines[["top", "right"]].set_visible(False)
            panels[0].set_xlabel("frame" if key == drawn[-1] else "")
        panels[0].set_title(plain(key), loc="left", fontsize=9, parse_math=False)
    plot.write()
    return [key for key in keys if key not in drawn]


def _draw(axes: Any, summary: Summary, at: int, found: Entry, stored: Entry) -> dict[str, Any]:
    values, shares = summary.points(at)
    edges = _bin_edges(np.r_[values, found["min"].flat[at], found["max"].flat[at]])
    axes.stairs(np.histogram(values, edges, weights=shares)[0], edges, fill=True, color=_BARS)
    axes.set_yticks([])
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    lines = {}
    for label, names, is_stored, style in _BOUNDS:
        for bound in map((stored if is_stored else found).get, names):
            if bound is not None and bound.size == found["min"].size:
                lines[label] = axes.axvline(bound.flat[at], linewidth=1, **style)
    return lines


def _bin_edges(values: Array) -> Array:
    low, high, size = values.min(), values.max(), np.abs(values).max()
    # Whole numbers get a bar each: bins that cover unequal counts of them would show false peaks.
    if (values == values.round()).all() and high - low <= 100 and size < 1e9:
        return np.arange(low - 0.5, high + 1)
    if high - low <= 1e-9 * size:  # too close to tell apart
        return np.array([low - 0.01 * size, high + 0.01 * size])
    return np.linspace(low, high, 31)
