"""The reader of LeRobot's datasets."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from gymbal._utils.files import read_json
from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets import parquet
from gymbal.datasets.arrow import Table, to_array, to_bytes
from gymbal.datasets.decoding import as_objects, decode_pictures, decode_texts
from gymbal.datasets.files import read_object, whole_number
from gymbal.datasets.lerobot.extras import Extras
from gymbal.datasets.lerobot.features import parse_features
from gymbal.datasets.lerobot.listing import Listing, read_tasks
from gymbal.datasets.lerobot.videos import Videos
from gymbal.datasets.open_files import OpenFiles
from gymbal.datasets.parquet import ParquetFile
from gymbal.datasets.source import INTEGERS, TASK, Feature, Source, as_fps, require_length
from gymbal.transforms.samples import Sample


class LeRobot(Source):
    """A LeRobot dataset of v2.0, v2.1 or v3.0."""

    def __init__(self, folder: Path, files: OpenFiles, tolerance: float | None) -> None:
        super().__init__(folder, files)
        self.stats_file, self._tolerance = folder / "meta" / "stats.json", tolerance
        self._info_path = folder / "meta" / "info.json"
        self._info = info = read_object(self._info_path)
        self.version, self.fps = info.get("codebase_version"), as_fps(info.get("fps"))
        parsed = parse_features(info.get("features"), self._info_path)
        self.features = {key: feature for key, feature in parsed.items() if feature}
        self.unread = tuple(key for key in parsed if key not in self.features)
        self._columns = {feature.name: feature for feature in self.features.values()}
        if "next.reward" in self._columns:
            self.features.setdefault("reward", self._columns["next.reward"])  # the key that pipelines know
        self.features.setdefault(TASK, Feature.text("task_index", INTEGERS))
        videos = [name for name, feature in self._columns.items() if feature.kind == "video"]
        self._listing = Listing(folder, info, videos)
        self._extras = Extras(folder)
        self.numbers, self.lengths = self._listing.numbers, self._listing.lengths

    def prepare(self, positions: Array) -> None:
        self._listing.require_files(positions)

    def neighbours(self, position: int) -> Sequence[int]:
        return self._listing.neighbours(position)

    def read(self, position: int, keys: Collection[str], first: int = 0) -> Iterator[Sample]:
        names = {key: self._column_of(self.features[key]) for key in keys}
        columns = tuple(dict.fromkeys(name for name in names.values() if name in self._columns))
        rows = max(parquet.BATCH // (1 + sum(math.prod(self._columns[name].shape) for name in columns)), 1)
        time = 0
        for path, start, stop, _ in self._listing.locate(position):
            self._listing.stamps.require(path)
            skipped = min(max(first - time, 0), stop - start)
            start, time = start + skipped, time + skipped
            while start < stop:
                file = self.files.get(path, partial(ParquetFile, path), slot="parquet")
                if self._listing.is_v2:
                    require_length(path, file.edges[-1], stop)
                arrays, end = dict[str, Array](), stop
                if columns:
                    arrays, end = file.read_rows(start, stop, columns, rows, partial(self._convert, path))
                times = np.arange(time, time := time + end - start)
                absent = {"timestamp": times / (self.fps or 1), "task_index": 0 * times}
                yield {key: arrays[name] if name in arrays else absent[name] for key, name in names.items()}
                start = end

    def decode(self, position: int, key: str, encoded: Array) -> Array:
        feature = self.features[key]
        if feature.encoded == INTEGERS:
            try:
                return as_objects([self._tasks[index] for index in encoded.tolist()])
            except KeyError as error:
                raise FormatError(f"{self._tasks_path} lacks the task {error}") from None
        if feature.kind == "text":
            return decode_texts(encoded, f"{self.path}: {key}")
        is_moved = self._info["features"][feature.name].get("colour_axis") == 0
        shape = (*feature.shape[1:], feature.shape[0]) if is_moved else feature.shape
        if feature.kind == "video":
            pictures = self._videos.decode(position, feature, shape, encoded)
        else:
            pictures = decode_pictures(encoded, shape, f"{self._listing.data_file(position)}: {key}")
        return np.moveaxis(pictures, -1, 1).copy() if is_moved else pictures

    def has_final(self, position: int) -> bool:
        return self._extras.last(int(self.numbers[position])) is not None

    def read_final(self, position: int, keys: Collection[str]) -> Sample:
        self._listing.require_unchanged(position)
        last = self._extras.last(int(self.numbers[position])) or {}
        arrays = {key: as_objects([x]) if isinstance(x, str) else x[None] for key, x in last.items()}
        return {key: arrays[key] for key in keys if key in arrays}

    def read_seed(self, position: int) -> int | None:
        return self._extras.seed(int(self.numbers[position]))

    def list_tasks(self) -> Mapping[int, str]:
        return self._tasks

    def list_splits(self) -> Mapping[str, Sequence[int]]:
        splits, last = self._info.get("splits"), int(self.numbers.max(initial=-1))
        spans = splits.items() if isinstance(splits, dict) else ()
        found = {name: re.fullmatch(r"(\d{1,18}):(\d{1,18})", str(span)) for name, span in spans}
        return {name: range(int(x[1]), min(int(x[2]), last + 1)) for name, x in found.items() if x}

    def count_video_frames(self, position: int, key: str) -> int:
        if self.features[key].kind != "video":
            return super().count_video_frames(position, key)
        return self._videos.count_frames(position, self.features[key].name)

    @cached_property
    def _videos(self) -> Videos:
        if self.fps is None:
            raise FormatError(f"{self._info_path} must give fps, the frame rate of its videos")
        return Videos(self._listing, self._info["features"], self.fps, self._tolerance, self.files)

    @property
    def _tasks_path(self) -> Path:
        return self.path / "meta" / ("tasks.jsonl" if self._listing.is_v2 else "tasks.parquet")

    @cached_property
    def _tasks(self) -> dict[int, str]:
        path = self._tasks_path
        if "task_index" not in self._columns and not path.exists():
            return {0: ""}
        if self._listing.is_v2:
            listed = [(whole_number(line, "task_index", path), line.get("task")) for line in read_json(path)]
        else:
            listed = list(zip(*read_tasks(path), strict=True))
        tasks: dict[int, str] = {}
        for number, text in listed:
            if not isinstance(text, str):
                raise FormatError(f"{path}: task {number} must be text, not {text!r:.200}")
            if tasks.setdefault(number, text) != text:
                raise FormatError(f"{path}: task {number} is both {tasks[number]!r:.200} and {text!r:.200}")
        return tasks

    @staticmethod
    def _column_of(feature: Feature) -> str:
        return "timestamp" if feature.kind == "video" else feature.name

    def _convert(self, path: Path, batch: Table) -> Sample:
        return {
            name: to_bytes(column, f"{path}: {name}")
            if self._columns[name].kind != "numbers"
            else to_array(column, self._columns[name].shape, f"{path}: {name}")
            for name, column in zip(batch.schema.names, batch.columns, strict=True)
        }
