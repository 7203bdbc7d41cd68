"""Reading the numeric columns of a LeRobot dataset."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Collection, Iterator
from itertools import groupby, pairwise
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from gymbal._utils.files import read_json
from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets.arrow import read_batches, to_array
from gymbal.datasets.dataset import Dataset, read_object, require_file, whole_number
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import root_of

_VERSIONS = ("v2.0", "v2.1", "v3.0")
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
ACTIONS = ("action", "actions")
"""The second is openpi's name."""

_NUMERIC = re.compile(r"bool|double|(u?int|float)\d*")
_FIELD = re.compile(r"\{(\w+)(?::(0\d{1,2})?d)?\}")
_BATCH = 2**19
"""About so many numbers are read at once."""


class LeRobot(Dataset):
    def __init__(self, folder: Path) -> None:
        self.folder, self.stats_file = folder, folder / "meta" / "stats.json"
        self._path = folder / "meta" / "info.json"
        self._info = info = read_object(self._path)
        self.version = info.get("codebase_version")
        if self.version not in _VERSIONS:
            raise FormatError(
                f"{self._path} has the unknown version {reprlib.repr(self.version)}: "
                f"gymbal reads LeRobot {', '.join(_VERSIONS)}"
            )
        self.columns, self._shapes = {}, dict[str, tuple[int, ...]]()
        self._read_features(info.get("features"))
        if "next.reward" in self._shapes:
            self.columns.setdefault("reward", "next.reward")  # the key that pipelines know
        self._require_inside("video_path", str(info.get("video_path")))
        self._require_inside("data_path", str(info.get("data_path")))
        listing, self._table = self._list_v3() if self.version == "v3.0" else self._list_v2()
        self.total = len(self._table)
        if self.total < (promised := whole_number(info, "total_episodes", self._path)):
            raise FormatError(f"{listing} has only {self.total} of the {promised} episodes in info.json")
        numbers, counts = np.unique(self._table[:, 0], return_counts=True)
        if len(numbers) < self.total:
            raise FormatError(f"{listing} has episode {numbers[counts.argmax()]} twice")
        for path, _ in self._files():
            require_file(path)

    def episodes(self, keys: Collection[str]) -> Iterator[tuple[int, Sample]]:
        names = list(dict.fromkeys(self.columns[key] for key in keys))
        for path, lengths in self._files():
            runs = groupby(self._pieces(path, names, next(iter(lengths))), lambda piece: piece[0])
            for number, run in runs:
                if number in lengths:
                    pieces = [piece for _, piece in run]
                    sample = {key: np.concatenate([p[self.columns[key]] for p in pieces]) for key in keys}
                    _require_length(path, number, len(next(iter(sample.values()))), lengths.pop(number))
                    yield number, sample
            for number, length in lengths.items():
                _require_length(path, number, 0, length)

    def _pieces(self, path: Path, names: list[str], first: int) -> Iterator[tuple[int, Sample]]:
        """Frames that lie together and are of one episode, with its number. A v2 file is one episode."""
        is_joined = self.version == "v3.0"
        rows = max(_BATCH // sum(math.prod(self._shapes[name]) for name in names), 1)
        for batch in read_batches(path, list(dict.fromkeys(names + ["episode_index"] * is_joined)), rows):
            arrays = {name: to_array(batch[name], self._shapes[name], f"{path}: {name}") for name in names}
            numbers = _integers(batch, "episode_index", path) if is_joined else np.full(len(batch), first)
            for begin, end in _runs(numbers[:, None]):
                yield int(numbers[begin]), {name: array[begin:end] for name, array in arrays.items()}

    def _read_features(self, features: Any) -> None:
        if not isinstance(features, dict) or not all(isinstance(each, dict) for each in features.values()):
            raise FormatError(f"{self._path}: features must be an object with an object for each column")
        for name, feature in features.items():
            if not _NUMERIC.fullmatch(str(feature.get("dtype"))):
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

    def _list_v2(self) -> tuple[Path, Array]:
        """For each episode: its number, its length, and the two numbers in the path of its file."""
        path = self._path.with_name("episodes.jsonl")
        size = whole_number(self._info, "chunks_size", self._path, 1)
        pairs = [
            [whole_number(line, name, path) for name in ("episode_index", "length")]
            for line in read_json(path)
        ]
        table = np.array(
            [(number, length, number // size, number) for number, length in sorted(pairs)], np.int64
        )
        return path, table.reshape(-1, 4)

    def _list_v3(self) -> tuple[Path, Array]:
        folder = self._path.with_name("episodes")
        names = ["episode_index", "length", "data/chunk_index", "data/file_index"]
        parts = [
            np.stack([_integers(batch, name, path) for name in names], axis=1)
            for path in sorted(folder.glob("*/[!.]*.parquet"))  # macOS leaves `._` files beside the real ones
            for batch in read_batches(path, names, _BATCH)
        ]
        table = np.concatenate([np.empty((0, 4), np.int64), *parts])
        return folder, table[table[:, 0].argsort()]

    def _files(self) -> Iterator[tuple[Path, dict[int, int]]]:
        """Each file, with the length of each of its episodes."""
        names = (
            ("chunk_index", "file_index") if self.version == "v3.0" else ("episode_chunk", "episode_index")
        )
        for begin, end in _runs(self._table[:, 2:]):
            fields = dict(zip(names, self._table[begin, 2:].tolist(), strict=True))
            yield self._data_path(fields), dict(self._table[begin:end, :2].tolist())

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
        """By its text. Links are followed, since a download from the hub consists of them."""
        path = PureWindowsPath(template)  # it knows both kinds of slash
        if path.anchor or ".." in path.parts or "\0" in template:
            raise FormatError(f"{self._path}: {name} {template!r:.200} leads outside the dataset's folder")


def _integers(batch: Any, name: str, path: Path) -> Array:
    numbers = to_array(batch[name], (), f"{path}: {name}")
    if not np.isfinite(numbers).all():
        raise FormatError(f"{path}: {name} has a missing value")
    return numbers.astype(np.int64)


def _runs(table: Array) -> Iterator[tuple[int, int]]:
    """Where each run of equal rows begins and ends."""
    changes = np.flatnonzero((table[1:] != table[:-1]).any(axis=1)) + 1
    return pairwise([0, *changes.tolist(), len(table)] if len(table) else [])


def _require_length(path: Path, number: int, found: int, listed: int) -> None:
    if found != listed:
        raise FormatError(f"{path} has {found} frames of episode {number}, but its metadata say {listed}")
