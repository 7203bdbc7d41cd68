"""The `gymbal` command."""

from __future__ import annotations

import gc
import os
import sys
from typing import Annotated

import typer

import gymbal
from gymbal.cli.bench import bench
from gymbal.cli.check import check
from gymbal.cli.convert import convert
from gymbal.cli.export import export
from gymbal.cli.run import run
from gymbal.cli.show import show
from gymbal.cli.sources import sources
from gymbal.cli.stats import stats
from gymbal.cli.terminal import plain

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(run)
app.command()(bench)
app.command()(check)
app.command()(sources)
app.command()(stats)
app.command()(show)
app.command()(convert)
app.command()(export)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"gymbal {gymbal.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Run any simulator as a fast, exact batch."""
    del sys.argv[1:]  # a user's module may parse them as its own


def main() -> None:
    gc.freeze()  # looking for garbage in the modules imported so far would only delay the exit
    sys.path.append(os.getcwd())  # for `module:id` and `module:NAME`
    try:
        app(prog_name="gymbal")
    except gymbal.GymbalError as error:
        print(f"gymbal: {plain(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, gymbal.UsageError) else 1)
