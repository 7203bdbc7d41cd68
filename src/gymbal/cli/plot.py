"""The plot of a run."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from gymbal._evaluate import Report
from gymbal.core.errors import UsageError, import_extra


class Plot:
    """It checks what it can at once, so that a long run does not end in a bad path."""

    def __init__(self, path: Path) -> None:
        self._figure = import_extra("matplotlib.figure", "plot").Figure(
            figsize=(9, 3.6), layout="constrained"
        )
        self._path = path
        formats = self._figure.canvas.get_supported_filetypes()
        if path.suffix[1:].lower() not in formats or path.is_dir():
            raise UsageError(f"--plot needs a file name that ends in .png, .svg or .pdf, not {str(path)!r}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the folder for the plot: {error}") from error

    def save(self, title: str, report: Report) -> None:
        self._figure.suptitle(title, parse_math=False)
        panels = {"return": report.returns, "length (steps)": report.lengths}
        for axes, (label, table) in zip(self._figure.subplots(1, 2), panels.items(), strict=True):
            values = table[np.isfinite(table)]
            axes.set(xlabel=label, ylabel="episodes")
            axes.spines[["top", "right"]].set_visible(False)
            axes.locator_params(axis="y", integer=True)
            if len(values):
                # Whole numbers get a bar each, or bins of unequal luck would look like structure.
                is_few = (values == values.round()).all() and np.ptp(values) <= 100 and abs(values[0]) < 1e9
                bins = np.arange(values.min() - 0.5, values.max() + 1) if is_few else 30
                axes.hist(values, bins, color="#326ebe")
                axes.axvline(values.mean(), color="#e67832", label=f"mean {values.mean():,.2f}")
                axes.legend(frameon=False)
        try:
            self._figure.savefig(self._path, dpi=120)
        except OSError as error:
            raise UsageError(f"cannot write the plot: {error}") from error
