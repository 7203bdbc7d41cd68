"""Nested dicts as a CSV file that a spreadsheet can open safely."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # also at full width


def to_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """A line for each row, in UTF-8. Nested keys are joined with dots, and text is quoted."""
    cells = [dict(_cells("", row)) for row in rows]
    file = io.StringIO()
    names = list(dict.fromkeys(name for row in cells for name in row))
    writer = csv.DictWriter(file, names, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(cells)
    return file.getvalue().encode(errors="backslashreplace")


def _cells(prefix: str, row: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from _cells(f"{prefix}{name}.", value)
        else:
            yield f"{prefix}{name}", _cell(value)


def _cell(value: Any) -> Any:
    """A number as it is, and anything else as text. An apostrophe keeps text from being run as a formula."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
