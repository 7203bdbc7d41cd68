"""`gymbal show`."""

from __future__ import annotations

from typing import Annotated

import typer

from gymbal.cli.options import Import, import_transforms
from gymbal.cli.terminal import say
from gymbal.transforms.pipeline import Pipeline


def show(
    file: Annotated[str, typer.Argument(metavar="FILE", help="A saved pipeline.", show_default=False)],
    module: Import = None,
) -> None:
    """Show a saved pipeline: each stage's keys, shapes and kind of inverse."""
    import_transforms(module)
    say(str(Pipeline.load(file)))
