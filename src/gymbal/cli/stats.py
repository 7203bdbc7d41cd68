"""The command `gymbal stats`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gymbal._utils.files import as_path
from gymbal.cli.options import AsJson, argument, option
from gymbal.cli.plot import Plot
from gymbal.cli.stats_compute import ComputedStats
from gymbal.cli.terminal import print_json, say
from gymbal.core.errors import UsageError
from gymbal.datasets.selection import Selection
from gymbal.stats.entries import Entry, Stats
from gymbal.stats.faults import find_faults
from gymbal.stats.load import load_stats
from gymbal.transforms.pipeline import Pipeline

_COLUMNS = ("mean", "std", "min", "max", "q01", "q99")
_MOST_DIMENSIONS = 256


def stats(
    path: Annotated[str, argument("PATH", "A file of statistics, or a dataset.")],
    name: Annotated[str | None, option("NAME", "The dataset, if the file has several.", "--name")] = None,
    compute: Annotated[
        bool,
        typer.Option(
            "--compute", help="Compute them from the frames, check the stored ones, and write them."
        ),
    ] = False,
    out: Annotated[
        Path | None, option("FILE", "Where to write them.  [default: the dataset's stats.json]")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")] = False,
    pipeline: Annotated[str | None, option("FILE", "A saved pipeline, after which they are taken.")] = None,
    chunk: Annotated[int | None, option("N", "Take windows of N actions.", min=1)] = None,
    keys: Annotated[
        list[str] | None, option("KEY", "Read only this key. It may be repeated.", "--key")
    ] = None,
    plot: Annotated[Path | None, option("FILE.png", "Plot each dimension's histogram and bounds.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a dataset's statistics, and warn of those that are dangerous to normalise with."""
    if not compute and (out or overwrite):
        raise UsageError("--out and --overwrite need --compute")
    if not (compute or plot):
        if pipeline or chunk or keys:
            raise UsageError("--pipeline, --chunk and --key need --compute or --plot")
        _show(load_stats(path, name), {}, as_json)
        return
    if name is not None:
        raise UsageError("--name is for a file of statistics, but --compute and --plot read one dataset")
    if compute and (pipeline or chunk) and not out:
        raise UsageError("a dataset's own statistics are of raw frames: --pipeline and --chunk need --out")
    out = out and as_path(out)
    if out and os.path.lexists(out) and not overwrite:
        raise UsageError(f"{out} exists: give --overwrite to replace it")
    dataset, figure = Selection(path), plot and Plot(plot)
    computed = ComputedStats(
        dataset, None if pipeline is None else Pipeline.load(pipeline), chunk, keys or None
    )
    written = computed.write(out, overwrite) if compute else None
    if figure:
        computed.plot(figure, path)
    _show(computed.found, {"differences": computed.differences, "written": written and str(written)}, as_json)
    if not as_json:
        say("\n".join([*computed.differences, *computed.notes]))


def _show(entries: Stats, more: dict[str, Any], as_json: bool) -> None:
    warnings = [fault for key, entry in entries.items() for fault in find_faults(key, entry)]
    if as_json:
        listed = {key: {name: x.tolist() for name, x in entry.items()} for key, entry in entries.items()}
        print_json({"stats": listed, "warnings": warnings, **more})
        return
    for key, entry in entries.items():
        say("\n".join(_table(key, entry)))
    for warning in warnings:
        say(f"warning: {warning}")


def _table(key: str, entry: Entry) -> Iterator[str]:
    columns = {name: entry[name] for name in _COLUMNS if name in entry}
    shape = next((column.shape for column in columns.values()), ())
    yield f"{key} {list(shape)}"
    yield _line("", columns)
    for at in islice(np.ndindex(shape), _MOST_DIMENSIONS):
        label = ", ".join(str(place) for place, side in zip(at, shape, strict=True) if side > 1)
        yield _line(label, [f"{column[at]:.4g}" for column in columns.values()])
    if (rest := math.prod(shape) - _MOST_DIMENSIONS) > 0:
        yield f"and {rest:,} more, which --json shows"
    yield ""


def _line(label: str, cells: Iterable[str]) -> str:
    return f"{label:>7}" + "".join(f"{cell:>12}" for cell in cells)
