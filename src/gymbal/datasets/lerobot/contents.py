"""`Contents`: what a LeRobot dataset holds so far, as its writer must know it to add more."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gymbal.core.errors import FormatError, UsageError
from gymbal.datasets.arrow import Table, pyarrow, to_array
from gymbal.datasets.files import reading, whole_number
from gymbal.datasets.lerobot.columns import Columns
from gymbal.datasets.lerobot.listing import read_tasks
from gymbal.datasets.lerobot.stats import Statistics
from gymbal.datasets.parquet import BATCH

FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA_PATH, VIDEO_PATH = f"data/{FILE}.parquet", f"videos/{{video_key}}/{FILE}.mp4"
LISTING_BYTES, EXTRAS_BYTES = 2**23, 2**19
"""A smaller file of episodes is written again with the next ones. Opening many files takes long, and
LeRobot's merge gives wrong numbers to all files of the list but the first."""


@dataclass(frozen=True)
class Contents:
    """The state of a dataset after a flush."""

    stats: Statistics
    episodes: int = 0
    frames: int = 0
    tasks: dict[str, int] = field(default_factory=dict)
    files: dict[str, int] = field(default_factory=dict)
    """The number of the next file under `data`, `meta/episodes` and each `videos/NAME`."""
    listing: Table = None
    """The rows of the latest file of episodes, if it is to grow. It has the columns that all must have."""
    extras: Table = None
    """The same for the latest file of seeds and last observations."""


def read_contents(folder: Path, info: dict[str, Any], columns: Columns) -> Contents:
    """The contents of a dataset to append to. All its numbers are read, for statistics that stay exact."""
    path, parquet = folder / "meta/info.json", pyarrow().parquet
    if info.get("data_path") != DATA_PATH or (columns.videos and info.get("video_path") != VIDEO_PATH):
        raise UsageError(
            f"{folder} is not in the layout of LeRobot v3.0: `gymbal convert` makes a copy that is"
        )
    size, stats = whole_number(info, "chunks_size", path, 1), Statistics({}, columns.pictures)
    episodes, frames, listing = 0, 0, None
    files = dict.fromkeys(["data", "meta/episodes", *(f"videos/{name}" for name in columns.videos)], 0)
    for number, file in _numbered(folder / "meta/episodes", size):
        with reading(file, KeyError, TypeError):
            listing = parquet.ParquetFile(file).read()
            if listing["episode_index"].to_pylist() != list(range(episodes, episodes + len(listing))):
                raise FormatError(f"{file} does not number its episodes from {episodes} on")
            episodes, frames = episodes + len(listing), frames + sum(listing["length"].to_pylist())
            for place in files.keys() - {"data", "meta/episodes"}:
                chunks, indices = (listing[f"{place}/{name}_index"].to_numpy() for name in ("chunk", "file"))
                files[place] = int((chunks * size + indices + 1).max(initial=files[place]))
        files["meta/episodes"] = number + (listing.nbytes >= LISTING_BYTES)
    found = 0
    for number, file in _numbered(folder / "data", size):
        if found == frames:
            break  # a killed writer's frames, which were never listed. The next flush replaces them.
        files["data"] = number + 1
        found += _count_frames(file, columns, stats)
    unlisted = [number for number, _ in _numbered(folder / "data", size) if number >= files["data"]]
    if found != frames or episodes < whole_number(info, "total_episodes", path) or unlisted[1:]:
        raise FormatError(f"the frames, the list of episodes and info.json of {folder} disagree")
    files["data"] = min(unlisted, default=files["data"])
    listing = None if listing is None else to_grow(listing.replace_schema_metadata(), LISTING_BYTES)
    return Contents(stats, episodes, frames, _read_tasks(folder) if episodes else {}, files, listing)


def to_grow(table: Table, limit: int) -> Table:
    """The rows with which the next flush begins its file: those of the latest, unless that is full."""
    return table if table.nbytes < limit else table.schema.empty_table()


def _count_frames(path: Path, columns: Columns, stats: Statistics) -> int:
    """Add a file's numbers to `stats`, and return how many frames it has."""
    shapes = {name: tuple(columns.features[name]["shape"]) for name in columns.numbers}
    rows = max(BATCH // sum(map(math.prod, shapes.values())), 1)
    with reading(path, KeyError), pyarrow().parquet.ParquetFile(path, buffer_size=2**20) as file:
        for batch in file.iter_batches(rows, columns=list(shapes), use_threads=False):
            stats.add({name: to_array(batch[name], shapes[name], f"{path}: {name}") for name in shapes})
        return int(file.metadata.num_rows)


def _numbered(folder: Path, size: int) -> list[tuple[int, Path]]:
    paths = folder.glob("chunk-*/file-*.parquet")
    matches = {path: re.fullmatch(r"chunk-(\d+)file-(\d+)", path.parent.name + path.stem) for path in paths}
    return sorted((int(match[1]) * size + int(match[2]), path) for path, match in matches.items() if match)


def _read_tasks(folder: Path) -> dict[str, int]:
    path = folder / "meta/tasks.parquet"
    numbers, texts = read_tasks(path)
    if numbers != list(range(len(set(texts)))):
        raise FormatError(f"{path} must number its tasks from 0 on, and have each once")
    return {text: number for number, text in enumerate(texts)}
