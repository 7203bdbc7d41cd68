"""The command `gymbal convert`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numpy as np
import typer

from gymbal._utils.files import as_path
from gymbal.cli.options import Episodes, argument, option, parse_episodes
from gymbal.cli.terminal import count, progress_bar, say, say_line
from gymbal.core.errors import FormatError, GymbalError, UsageError, unknown
from gymbal.datasets.episode import COUNTERS, plain_key
from gymbal.datasets.files import read_object
from gymbal.datasets.folder import remove_dataset
from gymbal.datasets.lazy import read_lazily
from gymbal.datasets.schema import default_space, form_of
from gymbal.datasets.selection import Selection
from gymbal.datasets.source import Feature, Source, common_fps
from gymbal.datasets.writer import DatasetWriter
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Spaces, under

_OWN_FILES = ("info", "stats", "tasks", "episodes", "episodes_stats", "gymbal")
"""What LeRobot's `meta/` has that a conversion carries over or computes anew, less the suffix."""
Order: TypeAlias = list[tuple[Selection, int]]
"""The episodes to copy, each as its source and its index there."""


def convert(
    sources: Annotated[
        list[str], argument("SOURCE...", "Datasets: LeRobot or Minari folders, or HDF5 files.")
    ],
    out: Annotated[str, argument("OUT", "A new or empty folder.")],
    format: Annotated[str, option("NAME", "lerobot (v3.0) or minari.", "--format")] = "lerobot",
    episodes: Episodes = None,
    drop: Annotated[list[str] | None, option("KEY", "Leave out this key or nest. May be repeated.")] = None,
    task: Annotated[str | None, option("TEXT", "The task of every episode, in place of its own.")] = None,
    fps: Annotated[float | None, option("RATE", "The frame rate, in place of the sources'.")] = None,
    video: Annotated[
        bool | None,
        typer.Option(help="Compress all cameras, or none. By default, those that are video already."),
    ] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to the dataset in OUT.")] = False,
) -> None:
    """Copy datasets, or some of their episodes, into one of either format."""
    folder = as_path(out)
    if any(folder.resolve().is_relative_to(as_path(path).resolve()) for path in sources):
        raise UsageError(f"{out} is one of the sources, or lies in one: choose another folder")
    parts, order = _open_parts(sources, episodes, drop or [])
    rate = common_fps(part.sources[0] for part in parts) if fps is None else fps
    spaces, notes = _common_spaces(parts)
    is_continued = append and (folder / "meta/info.json").exists()  # its cameras stay as they are
    chosen = (is_continued or _common_videos(parts)) if video is None else video
    writer = DatasetWriter(
        folder, format=format, fps=rate, append=append, video=chosen, spaces=spaces, **_read_labels(parts[0])
    )
    before = writer.episodes
    try:
        with writer:
            for part in parts:  # what does not fit is refused before anything is written
                with _naming(part, 0):
                    writer.declare(_read(part, 0, {}, fps))
            lacking = _copy(order, writer, task, fps)
    except GymbalError as error:
        if writer.episodes == before:
            raise
        kept = count(writer.episodes, "episode")
        raise type(error)(f"{error}. {out} has the {kept} before that") from error
    finally:
        if not writer.episodes and not append:
            remove_dataset(folder)
    frames = sum(int(part.lengths.sum()) for part in parts)
    say(f"wrote {count(writer.episodes - before, 'episode')} of {count(frames, 'frame')} to {out}")
    if format == "lerobot" and not (rate or is_continued):
        notes.append("the sources have no frame rate, so it is 30: --fps gives another")
    if format == "lerobot" and (videos := _list_videos(folder)):
        notes.append(
            f"lossy compression of {', '.join(videos)}: a new dataset with --no-video has exact frames"
        )
    if format == "minari" and lacking:
        notes.append(f"the last observation of {count(lacking, 'episode')} is unknown, so one is repeated")
    if format == "minari" and "reward" not in writer.keys:
        notes.append("the sources have no rewards, so they are 0")
    for note in notes + [note for part in parts for note in _left_out(part.sources[0])]:
        say_line(f"note: {note}")


def _open_parts(
    paths: Sequence[str], episodes: str | None, drop: Sequence[str]
) -> tuple[list[Selection], Order]:
    """A selection for each source that has a chosen episode, and the episodes in the order given.

    The sources' keys may differ as the formats' do, so they are not read as one dataset.
    """
    whole = Selection(paths, parse_episodes(episodes), allow_nan=True)
    for key in drop:
        if not under(key, [*whole.available, *map(plain_key, whole.available)]):
            raise unknown("key", key, whole.available)
    parts, dropped = dict[int, Selection](), list(map(plain_key, drop))
    for owner, source in enumerate(whole.sources):
        if len(numbers := source.numbers[whole.positions[whole.owners == owner]]):
            part = Selection([source.path], numbers, allow_nan=True)
            keys = [
                key for key in part.available if not any(under(x, [key, plain_key(key)]) for x in dropped)
            ]
            part.choose_keys(None, [key for key in keys if key not in COUNTERS])
            parts[owner] = part
    whole.files.close()
    if not parts:
        raise UsageError("there are no episodes to convert")
    indices = {owner: iter(range(len(part.numbers))) for owner, part in parts.items()}
    return list(parts.values()), [(parts[owner], next(indices[owner])) for owner in whole.owners.tolist()]


def _copy(order: Order, writer: DatasetWriter, task: str | None, fps: float | None) -> int:
    """Write every episode. Returns how many of them lack their last observation."""
    lacking = 0
    with progress_bar() as bar:
        progress = bar.add_task("frames", total=sum(int(part.lengths[index]) for part, index in order))
        for part, run in groupby(order, itemgetter(0)):
            with closing(part.files):
                for _, index in run:
                    source, position = part.locate(index)
                    with _naming(part, index):
                        lasts = part.read_final(index, part.features) if source.has_final(position) else {}
                        writer.add(_read(part, index, lasts, fps), task, seed=source.read_seed(position))
                    lacking += not lasts
                    bar.advance(progress, int(part.lengths[index]))
    return lacking


def _read(part: Selection, index: int, lasts: Sample, fps: float | None) -> dict[str, Any]:
    """An episode, with its timestamps stretched to `fps` if that replaces the source's own."""
    episode = read_lazily(part, index, part.features, lasts)
    if fps and part.fps and "timestamp" in episode:
        episode["timestamp"] = episode["timestamp"] * np.float64(part.fps / fps)
    return episode


@contextmanager
def _naming(part: Selection, index: int) -> Iterator[None]:
    """Put the source and the episode in front of the writer's refusals."""
    where = f"{part.sources[0].path}, episode {part.numbers[index]}"
    try:
        if not part.lengths[index]:
            raise FormatError(f"{where} has no frames: leave it out with --episodes")
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error} (see --drop and --episodes)") from error


def _common_videos(parts: Sequence[Selection]) -> list[str]:
    """The colour cameras that are video in every source. Any other has exact frames, which must stay so."""
    return sorted(set.intersection(*(set(_videos_in(part.features)) for part in parts)))


def _list_videos(folder: Path) -> list[str]:
    written = Selection([folder], [])
    written.files.close()
    return _videos_in(written.available)


def _videos_in(features: Mapping[str, Feature]) -> list[str]:
    return [key for key, x in features.items() if x.kind == "video" and x.dtype == np.uint8 and 3 in x.shape]


def _common_spaces(parts: Sequence[Selection]) -> tuple[Spaces, list[str]]:
    """The spaces on which the sources agree, or else unbounded ones of the widest dtype, with notes."""
    keyed = [{plain_key(key): each for key, each in part.features.items()} for part in parts]
    spaces, notes = {}, []
    for key, first in keyed[0].items():
        features = [each[key] for each in keyed if key in each]
        is_agreed = first.space is not None and all(each.space == first.space for each in features)
        if is_agreed and all(each.dtype == form_of(first.space)[1] for each in features):
            spaces[key] = first.space
        elif first.kind == "numbers" and all(each.kind == "numbers" for each in features):
            spaces[key] = default_space(first.shape, np.result_type(*(each.dtype for each in features)))
            if any(each.space is not None for each in features):
                notes.append(f"the sources differ in the space of {key}, so it has no bounds")
    return spaces, notes


def _read_labels(part: Selection) -> dict[str, Any]:
    """The writer's `names`, `robot_type` and `agents`, from a source's metadata."""
    folder, labels = part.sources[0].path, dict[str, Any]()
    if (path := folder / "meta/info.json").exists():
        info = read_object(path)
        labels["names"] = {
            key: info["features"].get(x.name, {}).get("names") for key, x in part.features.items()
        }
        labels |= {
            "robot_type": info.get("robot_type"),
            "agents": info["features"].get("agent", {}).get("agents"),
        }
    elif (path := folder / "data/metadata.json").exists():
        labels = {name: read_object(path).get(f"gymbal_{name}") for name in ("names", "robot_type", "agents")}
    numbers = {plain_key(key) for key, each in part.features.items() if each.kind == "numbers"}
    numbers.discard("timestamp")
    labels["names"] = {
        key: x for key, x in (labels.get("names") or {}).items() if x and plain_key(key) in numbers
    }
    return {name: value for name, value in labels.items() if value}


def _left_out(source: Source) -> list[str]:
    """A note on what a source has that is not copied."""
    things = list(source.unread)
    if (splits := list(source.list_splits())) != ["train"]:
        things += [f"the split {name}" for name in splits]
    if under("annotation", source.features):  # in GR00T's datasets these are places in the list of tasks
        things.append("the numbering of the tasks, to which annotation.* may refer")
    if (meta := source.path / "meta").is_dir():
        things += [f"meta/{path.name}" for path in sorted(meta.glob("[!.]*")) if path.stem not in _OWN_FILES]
    elif not _is_own_minari(source.path / "data/metadata.json"):
        things.append("any infos, and the description of its simulator")
    return [f"not copied from {source.path}: {', '.join(things)}"] if things else []


def _is_own_minari(path: Path) -> bool:
    return path.exists() and "gymbal_infos" in read_object(path)
