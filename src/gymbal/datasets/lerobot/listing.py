"""`Listing`: the episodes of a LeRobot dataset, and where their frames and videos lie."""

from __future__ import annotations

import math
import os
from collections.abc import Collection
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gymbal._utils.files import read_json
from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets import parquet
from gymbal.datasets.arrow import to_array, to_integers
from gymbal.datasets.files import Stamps, whole_number
from gymbal.datasets.lerobot.features import check_template, require_inside
from gymbal.datasets.parquet import ParquetFile
from gymbal.datasets.source import require_length

_V2_FIELDS, _V3_FIELDS = ("episode_chunk", "episode_index"), ("chunk_index", "file_index")
_V3_COLUMNS = ("episode_index", "length", "data/chunk_index", "data/file_index")
_VIDEO_COLUMNS = (*_V3_FIELDS, "from_timestamp", "to_timestamp")


class Run(NamedTuple):
    """Consecutive rows of a Parquet file, all of one episode."""

    path: Path
    start: int
    stop: int
    group: int
    """The row group of the first."""


class Listing:
    """The list of episodes in the layout of v2, with a file for each, or of v3, with many in a file."""

    def __init__(self, folder: Path, info: dict[str, Any], videos: Collection[str]) -> None:
        self._folder, self._info, self._info_path = folder, info, folder / "meta" / "info.json"
        for name in ("video_path", "data_path"):
            require_inside(name, str(info.get(name)), self._info_path)
        path = folder / "meta" / "episodes.jsonl"
        self.is_v2 = path.exists() and "{file_index" not in str(info.get("data_path"))
        self._fields = _V2_FIELDS if self.is_v2 else _V3_FIELDS
        self._path = path if self.is_v2 else path.with_suffix("")
        self._videos: dict[str, Array] = {}
        table = self._read_v2() if self.is_v2 else self._read_v3(videos)
        self.numbers, self.lengths, self._files = table[:, 0], table[:, 1], table[:, 2:]
        if len(table) < (promised := whole_number(info, "total_episodes", self._info_path)):
            raise FormatError(f"{self._path} has only {len(table)} of the {promised} episodes in info.json")
        if len(twice := self.numbers[1:][np.diff(self.numbers) == 0]):
            raise FormatError(f"{self._path} has episode {twice[0]} twice")
        if (table < 0).any():
            raise FormatError(f"{self._path} has a negative number or length")
        self._template = check_template(info, "data_path", self._fields, self._info_path)
        self._runs: dict[int, list[Run]] = {}
        self._groups: dict[tuple[Path, int], list[int]] = {}
        self._scanned: set[Path] = set()
        self.stamps = Stamps()

    def require_files(self, positions: Array) -> None:
        pairs = dict.fromkeys(map(tuple, self._files[positions].tolist()))
        paths = [f"{self._folder}/{self._name(*pair)}" for pair in pairs]
        # LeRobot's tools have left wrong numbers of files in the list. Its loader reads all that are there.
        is_stale = not self.is_v2 and not all(map(os.path.exists, paths))
        if not (is_stale and sum(map(_count_rows, self._data_files())) >= self.lengths.sum()):
            for path in paths:
                self.stamps.require(path)

    def locate(self, position: int) -> list[Run]:
        """The rows of an episode. In v2 they are its whole file, whose length is not checked here."""
        number, length = int(self.numbers[position]), int(self.lengths[position])
        if self.is_v2:
            return [Run(self.data_file(position), 0, length, 0)]

        def count() -> int:
            return sum(run.stop - run.start for run in self._runs.get(number, ()))

        if count() != length:
            listed = self.data_file(position)
            if listed.exists():
                self._scan(listed)
            for path in self._data_files() if count() < length else ():
                self._scan(path)
                if count() >= length:
                    break
            require_length(listed, count(), length)
        return sorted(self._runs.get(number, ()))

    def neighbours(self, position: int) -> list[int]:
        """The episodes that begin in the same row group."""
        if self.is_v2 or not (runs := self.locate(position)):
            return [position]
        numbers = np.array(self._groups[runs[0].path, runs[0].group])
        positions = self.numbers.searchsorted(numbers).clip(max=len(self.numbers) - 1)
        return list(positions[self.numbers[positions] == numbers].tolist())

    def data_file(self, position: int) -> Path:
        return self._folder / self._name(*self._files[position].tolist())

    def require_unchanged(self, position: int) -> None:
        """Refuse an episode whose frames were replaced, since its videos and extras are then another's."""
        if (path := self.data_file(position)).exists():
            self.stamps.require(path)

    def locate_video(self, position: int, name: str) -> tuple[Path, float, float]:
        """The file of an episode's video, and the times in it at which the episode begins and ends."""
        template = check_template(self._info, "video_path", (*self._fields, "video_key"), self._info_path)
        if self.is_v2:
            pair, begin, end = self._files[position].tolist(), 0.0, math.inf
        else:
            *pair, begin, end = place = self._videos[name][position].tolist()
            if not all(map(math.isfinite, place)):
                raise FormatError(f"{self._path} does not say where the video of {name} is")
        filled = template.format(video_key=name, **dict(zip(self._fields, map(int, pair), strict=True)))
        require_inside("the video", filled, self._info_path)
        return self._folder / filled, begin, end

    def list_video_parts(self, position: int, name: str) -> tuple[Array, Array, Array]:
        """The begin, end and length of each episode that has this one's video file."""
        if self.is_v2:
            return np.zeros(1), np.full(1, math.inf), self.lengths[[position]]
        places = self._videos[name]
        is_same = (places[:, :2] == places[position, :2]).all(axis=1)
        return places[is_same, 2], places[is_same, 3], self.lengths[is_same]

    def _name(self, chunk: int, file: int) -> str:
        return self._template.format_map({self._fields[0]: chunk, self._fields[1]: file})

    def _data_files(self) -> list[Path]:
        return list_parquet_files(self._folder / "data")

    def _scan(self, path: Path) -> None:
        """Note the runs of each episode in a file of v3."""
        if path in self._scanned:
            return
        starts: list[int] = []
        numbers: list[int] = []
        with closing(ParquetFile(path)) as file:
            row = 0
            for batch in file.read_batches(["episode_index"], parquet.BATCH):
                column = to_integers(batch["episode_index"], f"{path}: episode_index")
                changes = np.flatnonzero(np.diff(column, prepend=numbers[-1:] or column[:1] - 1))
                starts += (row + changes).tolist()
                numbers += column[changes].tolist()
                row += len(column)
        for number, (start, stop) in zip(numbers, pairwise([*starts, row]), strict=True):
            self._runs.setdefault(number, []).append(run := Run(path, start, stop, file.group_of(start)))
            self._groups.setdefault((path, run.group), []).append(number)
        self._scanned.add(path)

    def _read_v2(self) -> Array:
        """A row for each episode: its number, its length, and the two numbers in the path of its file."""
        size = whole_number(self._info, "chunks_size", self._info_path, 1)
        pairs = [
            (whole_number(line, "episode_index", self._path), whole_number(line, "length", self._path))
            for line in read_json(self._path)
        ]
        rows = [(number, length, number // size, number) for number, length in sorted(pairs)]
        return np.array(rows, np.int64).reshape(-1, 4)

    def _read_v3(self, videos: Collection[str]) -> Array:
        optional = [f"videos/{name}/{column}" for name in videos for column in _VIDEO_COLUMNS]
        tables, places = [np.empty((0, 4), np.int64)], [np.empty((0, len(optional)))]
        for path in list_parquet_files(self._path):
            with closing(ParquetFile(path)) as file:
                table = file.read_whole([*_V3_COLUMNS, *file.names.intersection(optional)])
            tables.append(np.stack([to_integers(table[name], f"{path}: {name}") for name in _V3_COLUMNS], 1))
            places.append(np.full((len(table), len(optional)), np.nan))
            for index, name in enumerate(optional):
                if name in file.names:
                    places[-1][:, index] = to_array(table[name], (), f"{path}: {name}")
        whole = np.concatenate(tables)
        order = whole[:, 0].argsort()
        by_camera = np.concatenate(places)[order]
        self._videos = {name: by_camera[:, 4 * index : 4 * index + 4] for index, name in enumerate(videos)}
        return whole[order]


def list_parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/[!.]*.parquet"))  # macOS leaves `._` files beside the real ones


def read_tasks(path: Path) -> tuple[list[int], list[Any]]:
    """The numbers and the texts in the `tasks.parquet` of v3."""
    with closing(ParquetFile(path)) as file:
        name = "task" if "task" in file.names else "__index_level_0__"  # the texts are pandas' index
        table = file.read_whole(["task_index", name])
    return to_integers(table["task_index"], f"{path}: task_index").tolist(), table[name].to_pylist()


def _count_rows(path: Path) -> int:
    with closing(ParquetFile(path)) as file:
        return file.edges[-1]
