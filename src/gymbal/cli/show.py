"""The command `gymbal show`."""

from __future__ import annotations

from typing import Annotated

from gymbal._utils.files import as_path, read_tensors
from gymbal.cli.options import Import, argument, import_transforms
from gymbal.cli.terminal import count, say
from gymbal.core.snapshot import Snapshot
from gymbal.state.file import FORMAT
from gymbal.transforms.pipeline import Pipeline


def show(
    file: Annotated[str, argument("FILE", "A saved pipeline or snapshot.")],
    module: Import = None,
) -> None:
    """Show a saved pipeline's stages, or a snapshot's layers."""
    import_transforms(module)
    _, metadata = read_tensors(as_path(file))
    if metadata.get("format") == FORMAT:
        _show_snapshot(Snapshot.load(file))
    else:
        say(str(Pipeline.load(file)))


def _show_snapshot(saved: Snapshot) -> None:
    say(f"A snapshot of {count(saved.num_envs, 'world')}{'' if saved.episodes else ', without episodes'}")
    for layer in reversed(saved.layers):
        say(_one_line(layer.name))
        for name, value in layer.settings.items():
            say(_one_line(f"  {name}: {value}"))
    if saved.versions:
        say(_one_line(f"Saved with {', '.join(map(' '.join, saved.versions.items()))}"))


def _one_line(text: str) -> str:
    return text.replace("\n", "\\n")
