"""The command `gymbal show`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from gymbal._utils.files import as_path, is_hdf5, read_tensors
from gymbal.cli.options import AsJson, Episodes, Import, argument, import_transforms, option
from gymbal.cli.show_dataset import show_dataset
from gymbal.cli.terminal import count, say, say_line
from gymbal.core.errors import UsageError
from gymbal.core.snapshot import Snapshot
from gymbal.state.file import FORMAT
from gymbal.transforms.pipeline import Pipeline


def show(
    file: Annotated[str, argument("PATH", "A dataset, or a saved pipeline or snapshot.")],
    episodes: Episodes = None,
    plot: Annotated[Path | None, option("FILE.png", "Draw the first episode's frames and curves.")] = None,
    as_json: AsJson = False,
    module: Import = None,
) -> None:
    """Show a dataset's keys, episodes and bad episodes, a pipeline's stages, or a snapshot's layers."""
    path = as_path(file)
    if path.is_dir() or is_hdf5(path):
        show_dataset(path, episodes, plot, as_json)
        return
    import_transforms(module)
    _, metadata = read_tensors(path)
    if episodes or plot or as_json:
        raise UsageError(f"--episodes, --plot and --json are for a dataset, and {file} is none")
    if metadata.get("format") == FORMAT:
        _show_snapshot(Snapshot.load(file))
    else:
        say(str(Pipeline.load(file)))


def _show_snapshot(saved: Snapshot) -> None:
    say(f"A snapshot of {count(saved.num_envs, 'world')}{'' if saved.episodes else ', without episodes'}")
    for layer in reversed(saved.layers):
        say_line(layer.name)
        for name, value in layer.settings.items():
            say_line(f"  {name}: {value}")
    if saved.versions:
        say_line(f"Saved with {', '.join(map(' '.join, saved.versions.items()))}")
