"""The statistics that `gymbal stats --compute` and `--plot` take from a dataset's frames."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from gymbal.cli import terminal
from gymbal.cli.plot import MOST_PANELS, Plot, plot_dataset
from gymbal.core.errors import FormatError, GymbalError
from gymbal.datasets.compute import summarise
from gymbal.datasets.files import read_object, write_object
from gymbal.datasets.selection import Selection
from gymbal.stats.compare import find_differences
from gymbal.stats.entries import Stats
from gymbal.stats.layouts import in_lerobot_layout
from gymbal.stats.load import load_stats
from gymbal.transforms.pipeline import Pipeline


class ComputedStats:
    """The statistics of a dataset's frames, and their differences from the stored ones."""

    def __init__(
        self, selection: Selection, pipeline: Pipeline | None, chunk: int | None, keys: list[str] | None
    ) -> None:
        self._dataset = dataset = selection.sources[0]
        with terminal.progress_bar() as bar:
            task = bar.add_task("episodes", total=len(selection.numbers))
            summaries = summarise(selection, pipeline, chunk, keys, lambda: bar.advance(task))
        # LeRobot looks them up by its columns' names. Only gymbal reads those beside an HDF5 file, by key.
        names = {key: each.name for key, each in selection.features.items()} if dataset.path.is_dir() else {}
        self._summaries = {names.get(key, key): summary for key, summary in summaries.items()}
        self.found = {name: summary.entry() for name, summary in self._summaries.items()}
        self.notes: list[str] = []
        self._stored: Stats = {}
        try:
            self._stored = load_stats(dataset.path)
        except GymbalError as error:
            self.notes.append(f"nothing to compare with: {error}")
        # The stored ones describe raw frames, so they say nothing of windows or of a pipeline's output.
        self._comparable = self._stored if pipeline is None and chunk is None else {}
        self.differences: list[str] = []
        for name, summary in self._summaries.items():
            stored = self._comparable.get(name, {})
            self.differences += find_differences(name, stored, self.found[name], summary)
        if not self.differences and self._comparable.keys() & self.found.keys():
            self.notes.append("the stored statistics agree with the data")

    def write(self, out: Path | None, overwrite: bool) -> Path | None:
        """Write the statistics to `out`, or else where the dataset keeps them. Returns the file, if any."""
        path = out or self._dataset.stats_file
        if os.path.lexists(path) and not overwrite:
            self.notes.append(f"not written: {path} exists; give --overwrite, or --out FILE")
            return None
        kept: dict[str, Any] = {}
        if out is None:  # cameras have statistics too, which are not computed here
            kept = in_lerobot_layout(self._stored)
            with suppress(FormatError):
                kept |= read_object(path)
            if self._dataset.version == "v2.1":
                self.notes.append(
                    f"v2.1 is read from episodes_stats.jsonl: to load these, name {path.name} itself"
                )
        write_object(path, kept | in_lerobot_layout(self.found), follows_link=out is not None)
        self.notes.append(f"written: {path}")
        return path

    def plot(self, plot: Plot, title: str) -> None:
        if rest := plot_dataset(plot, title, self._summaries, self.found, self._comparable):
            self.notes.append(
                f"the plot has {MOST_PANELS} dimensions and leaves out {rest:,}: choose with --key"
            )
        self.notes.append(f"plot: {plot.path}")
