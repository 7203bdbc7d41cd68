"""The plot of a run."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from gymbal._evaluate import Report
from gymbal.core.errors import UsageError, import_extra
from gymbal.core.records import Array


class Plot:
    """It checks what it can at once, so that a long run does not end in a bad path."""

    def __init__(self, path: Path) -> None:
        self.figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(9, 3.6), layout="constrained")
        self.path = Path(os.path.expanduser(path))
        formats = self.figure.canvas.get_supported_filetypes().keys() - {"pgf"}  # that one needs TeX
        if path.suffix[1:].lower() not in formats:
            raise UsageError(f"--plot needs a file name that ends in .png, .svg or .pdf, not {str(path)!r}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            is_new = not os.path.lexists(self.path)
            self.path.open("ab").close()
            if is_new:
                self.path.unlink()
        except OSError as error:
            raise UsageError(f"cannot write the plot: {error}") from error

    def save(self, title: str, report: Report) -> None:
        self.figure.suptitle(title, parse_math=False)
        panels = {"return": report.returns, "length (steps)": report.lengths}
        for axes, (label, table) in zip(self.figure.subplots(1, 2), panels.items(), strict=True):
            values = table[np.isfinite(table)]
            axes.set(xlabel=label, ylabel="episodes")
            axes.spines[["top", "right"]].set_visible(False)
            axes.locator_params(axis="y", integer=True)
            if len(values):
                axes.hist(values, bin_edges(values), color="#326ebe")
                axes.axvline(values.mean(), color="#e67832", label=f"mean {values.mean():,.6g}")
                axes.legend(frameon=False)
        self.write()

    def write(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)  # it may have been removed since
            self.figure.savefig(self.path, dpi=120)
        except OSError as error:
            raise UsageError(f"cannot write the plot: {error}") from error


def bin_edges(values: Array) -> Array:
    low, high, size = values.min(), values.max(), np.abs(values).max()
    # Whole numbers get a bar each, or bins of unequal luck would look like structure.
    if (values == values.round()).all() and high - low <= 100 and size < 1e9:
        return np.arange(low - 0.5, high + 1)
    if high - low <= 1e-9 * size:  # too close to tell apart
        return np.array([low - 0.01 * size, high + 0.01 * size])
    return np.linspace(low, high, 31)
