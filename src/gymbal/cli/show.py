"""`gymbal show`."""

from __future__ import annotations

import importlib
from typing import Annotated

import typer

from gymbal.cli.terminal import say
from gymbal.core.errors import UsageError
from gymbal.transforms.pipeline import Pipeline


def show(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A saved pipeline.", show_default=False)],
    module: Annotated[
        str | None, typer.Option("--import", metavar="MODULE", help="One that registers your own transforms.")
    ] = None,
) -> None:
    """Show a saved pipeline: each stage's keys, shapes and kind of inverse."""
    if module is not None:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(f"cannot import {module!r}: {error}") from error
    say(str(Pipeline.load(file)))
