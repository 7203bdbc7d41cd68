"""`gymbal stats`."""

from __future__ import annotations

from typing import Annotated

import numpy as np
import typer

from gymbal.cli.options import AsJson
from gymbal.cli.terminal import plain, print_json, print_table, say
from gymbal.core.records import Array
from gymbal.stats.faults import find_faults
from gymbal.stats.load import load_stats

_SHOWN = ("mean", "std", "min", "max", "q01", "q99")
_MOST_DIMENSIONS = 64
"""A key with more gets one line, with the range of each statistic."""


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
    columns = [each for each in _SHOWN if any(each in entry for entry in entries.values())]
    rows = [
        row for key, entry in entries.items() for row in _rows(key, [entry.get(each) for each in columns])
    ]
    print_table(["key", *columns], rows)
    for warning in warnings:
        say(f"warning: {warning}")


def _rows(key: str, columns: list[Array | None]) -> list[list[str]]:
    label = plain(key).replace("\n", "\\n")
    shape = next((column.shape for column in columns if column is not None), ())
    if np.prod(shape) > _MOST_DIMENSIONS:
        ranges = ["" if x is None else f"{x.min():.3g} to {x.max():.3g}" for x in columns]
        return [[f"{label} {shape}", *ranges]]
    rows = []
    for at in np.ndindex(shape):
        index = [place for place, side in zip(at, shape, strict=True) if side > 1]
        rows.append([f"{label}{index or ''}", *("" if x is None else f"{x[at]:.4g}" for x in columns)])
    return rows
