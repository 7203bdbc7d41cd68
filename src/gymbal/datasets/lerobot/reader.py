"""The reader of LeRobot's datasets."""

from __future__ import annotations

import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path, PureWindowsPath

import numpy as np

from gymbal._utils.files import read_json
from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets.arrow import Table, pyarrow
from gymbal.datasets.dataset import Dataset
from gymbal.datasets.decoding import decode_pictures
from gymbal.datasets.files import read_object, reading, require_file, whole_number
from gymbal.datasets.parquet import read_batches, to_array
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import root_of

BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
ACTIONS = ("action", "actions")
"""The roots of the keys of actions. The second is openpi's."""

_NUMERIC = re.compile(r"bool|double|(u?int|float)\d*")
_FIELD = re.compile(r"\{(\w+)(?::(0\d{1,2})?d)?\}")
_BATCH = 2**19
"""About so many numbers are read at once."""


class LeRobot(Dataset):
    """A LeRobot dataset in the layout of v2, with a file for each episode, or of v3, with many in a file."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.stats_file = folder, folder / "meta" / "stats.json"
        self._path = folder / "meta" / "info.json"
        self._info = info = read_object(self._path)
        self.version = info.get("codebase_version")
        listing = self._path.with_name("episodes.jsonl")
        self._is_v2 = listing.exists() and "{file_index" not in str(info.get("data_path"))
        self._colour_axes: dict[str, int] = {}
        self.columns, self._shapes = {}, dict[str, tuple[int, ...]]()
        self._read_features(info.get("features"))
        if "next.reward" in self._shapes:
            self.columns.setdefault("reward", "next.reward")  # the key that pipelines know
        self._require_inside("video_path", str(info.get("video_path")))
        self._require_inside("data_path", str(info.get("data_path")))
        listing = listing if self._is_v2 else listing.with_suffix("")
        table = self._list_v2(listing) if self._is_v2 else self._list_v3(listing)
        self.total = len(table)
        if self.total < (promised := whole_number(info, "total_episodes", self._path)):
            raise FormatError(f"{listing} has only {self.total} of the {promised} episodes in info.json")
        numbers, counts = np.unique(table[:, 0], return_counts=True)
        if len(numbers) < self.total:
            raise FormatError(f"{listing} has episode {numbers[counts.argmax()]} twice")
        self._lengths: dict[int, int] = dict(table[:, :2].tolist())
        self._files = self._find_files(table)

    def episodes(self, keys: Collection[str]) -> Iterator[tuple[int, Sample]]:
        names = list(dict.fromkeys(self.columns[key] for key in keys))
        lengths = dict(self._lengths)  # of the episodes that are still to come
        pieces: dict[int, list[Sample]] = defaultdict(list)

        def found(number: int) -> int:
            return sum(len(piece[names[0]]) for piece in pieces[number])

        def join(parts: list[Sample]) -> Sample:
            return {key: np.concatenate([part[self.columns[key]] for part in parts]) for key in keys}

        for path, listed in self._files.items():
            for number, piece, is_last in self._pieces(path, names, listed):
                if number in lengths:
                    pieces[number].append(piece)
                    if is_last and found(number) >= lengths[number]:
                        _require_length(path, number, found(number), lengths.pop(number))
                        yield number, join(pieces.pop(number))
            if not lengths:
                return
        for number, length in lengths.items():
            _require_length(self.folder, number, found(number), length)

    def _pieces(self, path: Path, names: list[str], listed: int) -> Iterator[tuple[int, Sample, bool]]:
        """Runs of frames of one episode: its number, the frames, and whether the next is of another."""
        rows = max(_BATCH // sum(math.prod(self._shapes[name]) for name in names), 1)
        latest = None
        for batch in read_batches(path, names if self._is_v2 else [*{*names, "episode_index"}], rows):
            arrays = {name: self._read_column(batch, name, path) for name in names}
            numbers = np.full(len(batch), listed) if self._is_v2 else _integers(batch, "episode_index", path)
            for begin, end in _runs(numbers[:, None]):
                if latest:
                    yield *latest, latest[0] != numbers[begin]
                latest = int(numbers[begin]), {name: array[begin:end] for name, array in arrays.items()}
        if latest:
            yield *latest, True

    def _read_column(self, batch: Table, name: str, path: Path) -> Array:
        if name not in self._colour_axes:
            return to_array(batch[name], self._shapes[name], f"{path}: {name}")
        with reading(path, AttributeError, KeyError):
            pictures = decode_pictures(batch[name].field("bytes").to_pylist(), self._shapes[name])
        return np.moveaxis(pictures, -1, 1) if self._colour_axes[name] == 0 else pictures

    def _read_features(self, features: object) -> None:
        if not isinstance(features, dict) or not all(isinstance(each, dict) for each in features.values()):
            raise FormatError(f"{self._path}: features must be an object with an object for each column")
        for name, feature in features.items():
            dtype = feature.get("dtype")
            if not isinstance(dtype, str) or not re.fullmatch(r"[a-z][a-z\d_]*", dtype):
                raise FormatError(f"{self._path}: {name} has the dtype {reprlib.repr(dtype)}")
            if dtype == "image" and "colour_axis" in feature:  # Record has stored it exactly
                self._colour_axes[name] = feature["colour_axis"]
            elif not _NUMERIC.fullmatch(dtype):
                continue
            shape = feature.get("shape")
            if not isinstance(shape, list) or not all(type(side) is int and side > 0 for side in shape):
                raise FormatError(f"{self._path}: {name} has the shape {reprlib.repr(shape)}")
            # LeRobot cannot tell a number from a vector of one. Record notes which, and any name it changed.
            is_scalar = feature.get("scalar", root_of(name) not in ("observation", *ACTIONS))
            self._shapes[name] = () if shape == [1] and is_scalar else tuple(shape)
            self.columns[str(feature.get("key", name))] = name
        self.unread = tuple(
            str(each.get("key", name)) for name, each in features.items() if name not in self._shapes
        )
        if not self.columns:
            raise FormatError(f"{self._path} lists no numeric feature")

    def _list_v2(self, path: Path) -> Array:
        """A row for each episode: its number, its length, and the two numbers in the path of its file."""
        size = whole_number(self._info, "chunks_size", self._path, 1)
        pairs = [
            [whole_number(line, name, path) for name in ("episode_index", "length")]
            for line in read_json(path)
        ]
        rows = [(number, length, number // size, number) for number, length in sorted(pairs)]
        return np.array(rows, np.int64).reshape(-1, 4)

    def _list_v3(self, folder: Path) -> Array:
        names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
        parts = [
            np.stack([_integers(batch, name, path) for name in names], axis=1)
            for path in _parquet_files(folder)
            for batch in read_batches(path, names, _BATCH)
        ]
        table = np.concatenate([np.empty((0, 4), np.int64), *parts])
        return table[table[:, 0].argsort()]

    def _find_files(self, table: Array) -> dict[Path, int]:
        """The files of frames, each with the first episode that is listed under it."""
        names = ("episode_chunk", "episode_index") if self._is_v2 else ("chunk_index", "file_index")
        files = {
            self._data_path(dict(zip(names, table[begin, 2:].tolist(), strict=True))): int(table[begin, 0])
            for begin, _ in _runs(table[:, 2:])
        }
        # LeRobot's tools have left wrong numbers of files in the list. Its loader reads all that are there.
        present = [] if self._is_v2 or not files else _parquet_files(self.folder / "data")
        if not all(map(Path.exists, files)) and sum(map(_count_rows, present)) >= table[:, 1].sum():
            files = {}
        for path in files:
            require_file(path)
        return files | {path: -1 for path in present if path not in files}

    def _data_path(self, fields: dict[str, int]) -> Path:
        template = self._info.get("data_path")
        # Not `str.format`, which would let a file reach into objects, or ask for a gigabyte of padding.
        filled = _FIELD.sub(
            lambda found: format(fields[found[1]], found[2] or "") if found[1] in fields else found[0],
            str(template),
        )
        if not isinstance(template, str) or "{" in filled:
            raise FormatError(
                f"{self._path}: data_path must be a path with {list(fields)}, not {template!r:.200}"
            )
        return self.folder / filled

    def _require_inside(self, name: str, template: str) -> None:
        """Refuse a path that leaves the folder. Links are followed: a hub's download consists of them."""
        path = PureWindowsPath(template)  # it knows both kinds of slash
        if path.anchor or ".." in path.parts or "\0" in template:
            raise FormatError(f"{self._path}: {name} {template!r:.200} leads outside the dataset's folder")


def _parquet_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*/[!.]*.parquet"))  # macOS leaves `._` files beside the real ones


def _count_rows(path: Path) -> int:
    require_file(path)
    with reading(path), path.open("rb") as file:
        return int(pyarrow().parquet.read_metadata(file).num_rows)


def _integers(batch: Table, name: str, path: Path) -> Array:
    numbers = to_array(batch[name], (), f"{path}: {name}")
    if not np.isfinite(numbers).all():
        raise FormatError(f"{path}: {name} has a missing value")
    return numbers.astype(np.int64)


def _runs(table: Array) -> Iterator[tuple[int, int]]:
    """The start and the end of each run of equal rows."""
    changes = np.flatnonzero((table[1:] != table[:-1]).any(axis=1)) + 1
    return pairwise([0, *changes.tolist(), len(table)] if len(table) else [])


def _require_length(path: Path, number: int, found: int, listed: int) -> None:
    if found != listed:
        raise FormatError(f"{path} has {found} frames of episode {number}, but its metadata say {listed}")
