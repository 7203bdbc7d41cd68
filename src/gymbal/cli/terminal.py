"""What the commands print."""

from __future__ import annotations

import io
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

_results: TextIO | None = None
"""Where results go, if not to `sys.stdout`."""


def plain(text: str) -> str:
    """Text with its control characters escaped, so that a terminal shows them and does not obey them."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def say(text: str) -> None:
    print(plain(text), file=_results)


def say_line(text: str) -> None:
    """Print text from a file, which must not be able to begin a line of its own."""
    say(text.replace("\n", "\\n"))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    Console(file=_results, markup=False, highlight=False, emoji=False).print(table)


def print_json(facts: dict[str, Any]) -> None:
    """Print one object. JSON has no NaN or infinity, so they become null."""
    print(json.dumps(_finite(facts)), file=_results)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_finite(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def progress_bar() -> Progress:
    """A progress bar, which shows only on a terminal."""
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
        redirect_stdout=False,
    )


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep what simulators and policies print, also from C or in a worker, out of the results.

    Descriptor 1 stays stderr for the rest of the process, since C code may flush only at exit. From here
    on, only this module's functions reach the real stdout.
    """
    global _results
    is_captured = sys.stdout is not sys.__stdout__  # by a caller in this process
    if _results is None and not is_captured:
        sys.stdout.flush()
        kept = io.FileIO(os.dup(1), "w", closefd=False)
        _results = io.TextIOWrapper(kept, sys.stdout.encoding, sys.stdout.errors, write_through=True)
        os.dup2(2, 1)
    with redirect_stdout(sys.stderr):
        yield
