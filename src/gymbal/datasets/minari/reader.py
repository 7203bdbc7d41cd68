"""The reader of Minari's datasets. Minari's own loader may build the simulator that a file names."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from gymbal._utils.files import parse_json
from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets import parquet
from gymbal.datasets.arrow import to_array, to_bytes
from gymbal.datasets.decoding import as_objects, decode_pictures, decode_texts
from gymbal.datasets.files import Stamps, read_object, whole_number
from gymbal.datasets.hdf5 import Hdf5File
from gymbal.datasets.minari.table import ArrowTable, EpisodeTable, ParquetTable, Place
from gymbal.datasets.open_files import OpenFiles
from gymbal.datasets.source import (
    INTEGERS,
    OBJECTS,
    SPACE_ERRORS,
    TASK,
    Feature,
    Source,
    as_fps,
    read_in_pieces,
    require_length,
)
from gymbal.datasets.space_json import build_space
from gymbal.stats.summary import LEAST_SIDE
from gymbal.transforms.samples import Sample

_OUTCOMES = {
    "reward": ("rewards", np.float32),
    "terminated": ("terminations", np.bool_),
    "truncated": ("truncations", np.bool_),
}
_STORAGES = ("hdf5", "arrow", "parquet")
_QUICK_BYTES = 2**12
_NOTES = ("seed", "task", "last_observation", "repeated")
_WITH_LAST = ("observations", "infos")
"""The members that have an entry for the episode's last observation too."""


class Minari(Source):
    """A Minari dataset of any version that has `metadata.json`, stored as HDF5, Arrow or Parquet."""

    gives_final = True

    def __init__(self, data: Path, files: OpenFiles) -> None:
        super().__init__(data.parent if data.name == "data" else data, files)
        self._data, self.stats_file = data, self.path / "stats.json"
        self._stamps = Stamps()
        metadata = read_object(path := data / "metadata.json")
        self._storage = metadata.get("data_format", "hdf5")
        if self._storage not in _STORAGES:
            raise FormatError(f"{path}: data_format is {reprlib.repr(self._storage)}, not one of {_STORAGES}")
        episodes = range(whole_number(metadata, "total_episodes", path))
        self.fps = as_fps(metadata.get("gymbal_fps"))
        found = list(_find_features(metadata, path))
        self._places = {feature.name: place for feature, place in found}
        self.features = {feature.name: feature for feature, _ in found} | {TASK: Feature.text(TASK, INTEGERS)}
        if self._storage == "hdf5":
            lengths = self._hdf5.count_rows((f"episode_{number}" for number in episodes), "rewards").tolist()
            self._notes: list[dict[str, Any]] = [{}] * len(lengths)
        else:
            self._notes = [self._read_notes(number) for number in episodes]
            lengths = [notes["total_steps"] for notes in self._notes]
        self.numbers, self.lengths = np.arange(len(lengths)), np.array(lengths, np.int64)

    def prepare(self, positions: Array) -> None:
        """Look at what the metadata do not say: which arrays are encoded, and which infos are texts."""
        for key, place in self._places.items() if len(positions) else ():
            feature = self.features[key]
            may_hold_bytes = place[0] == "infos" or (feature.dtype == np.uint8 and len(feature.shape) > 1)
            if self._storage == "hdf5":
                self.features[key] = replace(feature, encoded=INTEGERS) if feature.is_camera else feature
            elif may_hold_bytes and self._holds_bytes(int(positions[0]), key):
                self.features[key] = replace(feature, encoded=OBJECTS) if feature.shape else Feature.text(key)

    def read(self, position: int, keys: Collection[str], first: int = 0) -> Iterator[Sample]:
        features = {key: self.features[key] for key in keys}
        return read_in_pieces(features, first, int(self.lengths[position]), partial(self._read, position))

    def decode(self, position: int, key: str, encoded: Array) -> Array:
        feature, what = self.features[key], f"{self._file(position)}: {key}"
        if key == TASK:
            tasks = self._tasks(position)
            return as_objects(tasks)[encoded if len(tasks) > 1 else 0 * encoded]
        if feature.encoded == INTEGERS:
            return self._read(position, key, int(encoded[0]), int(encoded[-1]) + 1)
        return (
            decode_texts(encoded, what)
            if feature.kind == "text"
            else decode_pictures(encoded, feature.shape, what)
        )

    def has_final(self, position: int) -> bool:
        return self._notes[position].get("last_observation") is not False

    def read_final(self, position: int, keys: Collection[str]) -> Sample:
        length, final = int(self.lengths[position]), {}
        repeated = self._notes[position].get("repeated")
        left_out = [TASK, *(repeated if isinstance(repeated, list) else ())]
        for key in keys:
            if key not in left_out and self._places[key][0] in _WITH_LAST:
                last = self._read(position, key, length, length + 1)
                final[key] = self.decode(position, key, last) if last.dtype == OBJECTS else last
        return final

    def list_tasks(self) -> Mapping[int, str]:
        return dict(enumerate(dict.fromkeys(chain.from_iterable(map(self._tasks, range(len(self.numbers)))))))

    def read_seed(self, position: int) -> int | None:
        is_hdf5 = self._storage == "hdf5"
        seed = (self._hdf5.get(f"episode_{position}").attrs if is_hdf5 else self._notes[position]).get("seed")
        return int(seed) if isinstance(seed, int | np.integer) else None

    @property
    def _hdf5(self) -> Hdf5File:
        self._stamps.require(path := self._file(0))
        return self.files.get(self._data, lambda: Hdf5File(path))

    def _table(self, position: int) -> EpisodeTable:
        self._stamps.require(f"{self._data}/{position}/part-0.{self._storage}")
        kind = ParquetTable if self._storage == "parquet" else ArrowTable
        return self.files.get((self._data, position), lambda: kind(self._file(position)), slot="table")

    def _holds_bytes(self, position: int, key: str) -> bool:
        first = self._table(position).column(self._places[key], 0, 1, self._batch_rows(key))
        return str(first.type).endswith(("binary", "string"))

    def _batch_rows(self, key: str) -> int:
        return max(parquet.BATCH // (1 + math.prod(self.features[key].shape)), 1)

    def _file(self, position: int) -> Path:
        return self._data / (
            "main_data.hdf5" if self._storage == "hdf5" else f"{position}/part-0.{self._storage}"
        )

    def _tasks(self, position: int) -> list[str]:
        """The task of an episode, or of each of its frames."""
        if (tasks := self._notes[position].get("task")) is None:
            return [""]
        is_by_frame = isinstance(tasks, list) and len(tasks) == self.lengths[position]
        return list(map(str, tasks)) if is_by_frame else [str(tasks)]

    def _read_notes(self, number: int) -> dict[str, Any]:
        """The useful part of an episode's own `metadata.json`."""
        folder = f"{self._data}/{number}"  # a Path for each of 100,000 episodes takes too long
        self._stamps.require(f"{folder}/part-0.{self._storage}")
        path = Path(f"{folder}/metadata.json")
        try:
            with open(path, "rb", buffering=0) as file:
                notes = json.loads(file.read(_QUICK_BYTES))
        except (OSError, ValueError, RecursionError):  # it is long, or needs an error that says what is wrong
            notes = read_object(path) if path.exists() else {"total_steps": self._table(number).rows - 1}
        length = whole_number(notes, "total_steps", path)
        return {name: notes[name] for name in _NOTES if name in notes} | {"total_steps": length}

    def _read(self, position: int, key: str, start: int, stop: int) -> Array:
        feature, place, length = self.features[key], self._places[key], int(self.lengths[position])
        if self._storage == "hdf5":
            name = "/".join(part if isinstance(part, str) else f"_index_{part}" for part in place)
            length += place[0] in _WITH_LAST
            return self._hdf5.read(f"episode_{position}/{name}", feature, length, start, stop)
        table = self._table(position)
        require_length(table.path, table.rows - 1, length)  # the last entry of an action is padding
        column = table.column(place, start, stop, self._batch_rows(key))
        what = f"{table.path}: {key}"
        return to_bytes(column, what) if feature.encoded == OBJECTS else to_array(column, feature.shape, what)


def _find_features(metadata: dict[str, Any], path: Path) -> Iterator[tuple[Feature, Place]]:
    for root in ("observation", "action"):
        try:
            (space,) = parse_json(metadata[f"{root}_space"], f"the {root}_space in {path}")
            yield from _leaves(root, (f"{root}s",), space)
        except SPACE_ERRORS as error:
            raise FormatError(f"{path} lacks the {root}_space, or it is unknown: {error!r:.200}") from error
    for key, (name, dtype) in _OUTCOMES.items():
        yield Feature(key, (), np.dtype(dtype)), (name,)
    try:  # what Record adds
        for key, shape in metadata.get("gymbal_infos", {}).items():
            yield Feature(key, tuple(map(int, shape)), np.dtype(bool)), ("infos", key)
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise FormatError(f"{path}: gymbal_infos must give the shape of each name") from error


def _leaves(key: str, place: Place, description: Any) -> Iterator[tuple[Feature, Place]]:
    if (kind := description["type"]) in ("Dict", "Tuple"):
        parts = description["subspaces"]
        for name, part in parts.items() if kind == "Dict" else enumerate(parts):
            yield from _leaves(f"{key}.{name}", (*place, name), part)
    elif kind == "Text":
        yield replace(Feature.text(key), space=build_space(description)), place
    else:
        space = build_space(description)
        is_camera = (
            space.dtype == np.uint8 and len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= LEAST_SIDE
        )
        yield (
            Feature(key, space.shape, space.dtype, "picture" if is_camera else "numbers", space=space),
            place,
        )
