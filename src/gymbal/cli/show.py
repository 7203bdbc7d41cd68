"""The command `gymbal show`."""

from __future__ import annotations

from typing import Annotated

from gymbal.cli.options import Import, argument, import_transforms
from gymbal.cli.terminal import say
from gymbal.transforms.pipeline import Pipeline


def show(
    file: Annotated[str, argument("FILE", "A saved pipeline.")],
    module: Import = None,
) -> None:
    """Show a saved pipeline: each stage's keys, shapes and kind of inverse."""
    import_transforms(module)
    say(str(Pipeline.load(file)))
