"""`gymbal stats`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated

import numpy as np
import typer

from gymbal.cli.options import AsJson
from gymbal.cli.terminal import print_json, say
from gymbal.stats.entries import Entry
from gymbal.stats.faults import find_faults
from gymbal.stats.load import load_stats

_SHOWN = ("mean", "std", "min", "max", "q01", "q99")
_MOST_DIMENSIONS = 256


def stats(
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH", help="A file of statistics, or a dataset's folder.", show_default=False
        ),
    ],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The dataset, if the file has several.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a dataset's statistics, and warn of those that are dangerous to normalise with."""
    entries = load_stats(path, name)
    warnings = [fault for key, entry in entries.items() for fault in find_faults(key, entry)]
    if as_json:
        listed = {key: {name: x.tolist() for name, x in entry.items()} for key, entry in entries.items()}
        print_json({"stats": listed, "warnings": warnings})
        return
    for key, entry in entries.items():
        say("\n".join(_table(key, entry)))
    for warning in warnings:
        say(f"warning: {warning}")


def _table(key: str, entry: Entry) -> Iterator[str]:
    columns = {name: entry[name] for name in _SHOWN if name in entry}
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
