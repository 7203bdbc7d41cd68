"""`MinariWriter`: a dataset in Minari's Arrow storage. Its HDF5 is one file, which a kill can ruin."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import chain
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal._utils.video import choose_fps
from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError
from gymbal.datasets.arrow import Column, Table, pyarrow, to_column
from gymbal.datasets.episode import Episode
from gymbal.datasets.files import read_object, reading, whole_number, write_object
from gymbal.datasets.folder import Folder
from gymbal.datasets.pictures import encode_picture, has_byte_range, pillow
from gymbal.datasets.schema import Schema, Settings, default_space, form_of
from gymbal.datasets.space_json import build_space, describe_space
from gymbal.stats.summary import LEAST_SIDE
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Space, Spaces, flatten_spaces, root_of, under

_MOST_STEPS = 2**17 - 1
"""Minari 0.5.3 splits a longer episode, since it takes each batch of PyArrow's scanner for one."""
_MOST_BATCH_BYTES = 2**28
"""An episode with larger arrays is written in several batches, which also takes Minari 0.6 to read.

A reader must unpack a whole batch at once, and Arrow writes none with more than 2**31 numbers in a column.
"""
_ROOTS = ("observation", "action")
_OUTCOMES = {"reward": "float64", "terminated": "bool", "truncated": "bool", "done": "bool"}
_PADDED = ("action", "unfinished", *_OUTCOMES)
"""The keys whose entry after the last frame is zero."""


class MinariWriter:
    """A `Format` with a folder for each episode, which is in the dataset once `metadata.json` counts it."""

    def __init__(self, folder: Folder, settings: Settings) -> None:
        self._pa, self._folder, self._settings = pyarrow(), folder, settings
        self._path = folder.path / "data/metadata.json"
        self.schema: Schema | None = None
        self.fps: Fraction | None = None
        self._metadata: dict[str, Any] = {"total_episodes": 0, "total_steps": 0, "dataset_size": 0.0}
        self._types: dict[str, Any] = {}
        """The Arrow types of the episodes before an append. Minari 0.5.3 needs them all to be alike."""
        if not folder.was_empty:
            self._resume()
        self._megabytes = float(self._metadata.get("dataset_size", 0))

    @property
    def episodes(self) -> int:
        return int(self._metadata["total_episodes"])

    def begin(self, schema: Schema, fps: Fraction | None) -> None:
        settings, name = self._settings, re.sub(r"[^-\w]", "_", self._folder.path.name)
        self._roots = {root: _nest_spaces(root, schema.spaces, settings.nests) for root in _ROOTS}
        nested = flatten_spaces(self._roots)
        others = {key: form_of(space) for key, space in schema.spaces.items() if key not in nested}
        for key, (shape, _) in others.items():
            if key in _OUTCOMES and math.prod(shape) != 1:
                raise UsageError(f"Minari's format has one {key} a step, not an array of shape {shape}")
        if others.keys() >= {"terminated", "truncated"} and others["done"][1].kind == "b":
            del others["done"]  # it follows from those
        infos = {key: list(others[key][0]) for key in others if key == "done" or key not in _OUTCOMES}
        # Minari gives all its images to Pillow or none. It writes JPEG, but also reads exact PNG.
        # Its versions differ on whether an array of other than 3 channels is an image.
        is_encoded = all(space.shape[2:] in ((), (3,)) for space in nested.values() if _is_image(space))
        facts = {"fps": fps and float(fps), "names": settings.names, "robot_type": settings.robot_type}
        metadata = self._metadata | {
            "dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0",
            "minari_version": "0.5.3" if is_encoded else "0.5.4",  # it refuses a version after its own
            "data_format": "arrow",
            "jpeg_encoding": is_encoded,
            **{f"{root}_space": json.dumps(describe_space(space)) for root, space in self._roots.items()},
            "gymbal_agents": settings.agents,
            "gymbal_infos": infos,
            "gymbal_dtypes": {key: dtype.name for key, (_, dtype) in others.items()},
            **{f"gymbal_{fact}": value for fact, value in facts.items() if value},
        }
        self._choose_encoded(metadata, schema)
        self._folder.begin()
        self._commit(metadata)
        self.schema, self.fps = schema, fps

    def check(self, episode: Episode) -> None:
        if episode.uneven_times is not None:
            raise UsageError(
                "Minari has no timestamps, and the episode's are not evenly spaced: drop that key"
            )
        if "done" in episode.columns and "done" not in self._metadata.get("gymbal_infos", ()):
            frames = (episode.columns[key][: episode.length] for key in ("done", "terminated", "truncated"))
            if (next(frames) != np.logical_or(*frames)).any():
                raise UsageError(
                    "done differs from terminated or truncated, which Minari stores: rename or drop it"
                )

    def add(self, episodes: Sequence[Episode]) -> None:
        metadata, megabytes = dict(self._metadata), self._megabytes
        # Pictures are compressed already, and a reader would have to unpack all of an episode's at once.
        options = self._pa.ipc.IpcWriteOptions(
            compression=None if self._encoded else "zstd", use_threads=False
        )
        self._folder.begin()
        data = self._folder.place("data/metadata.json").parent
        for number, episode in enumerate(episodes, self.episodes):
            folder, spans = f"{data}/{number}", self._split(episode)  # a Path is slow for short episodes
            os.mkdir(folder)
            with open(f"{folder}/part-0.arrow", "wb") as file:
                batches = (self._batch(episode, rows) for rows in spans)
                first = next(batches)
                with self._pa.ipc.new_file(file, first.schema, options=options) as writer:
                    for batch in chain([first], batches):
                        writer.write_batch(batch)
                megabytes += file.tell() / 1e6
            with open(f"{folder}/metadata.json", "wb") as file:
                file.write(json.dumps(self._describe(number, episode)).encode())
            metadata |= {
                "total_episodes": number + 1,
                "total_steps": metadata["total_steps"] + episode.length,
            }
            if episode.length > _MOST_STEPS or len(spans) > 1:
                metadata["minari_version"] = "0.6.0"
        self._commit(metadata | {"dataset_size": round(megabytes, 1)})
        self._megabytes = megabytes

    def end(self) -> None:
        """Nothing is left to write."""

    def _resume(self) -> None:
        path = self._path
        if not path.exists():
            raise UsageError(
                f"{self._folder.path} has no data/metadata.json, so it is no Minari dataset to append to: "
                "give its format"
            )
        self._metadata = metadata = read_object(path)
        if metadata.get("data_format") != "arrow":
            raise UsageError(
                f"{self._folder.path} is not in Arrow storage: `gymbal convert` makes a copy that is"
            )
        metadata |= {name: whole_number(metadata, name, path) for name in ("total_episodes", "total_steps")}
        if self.episodes:
            with reading(first := path.parent / "0/part-0.arrow"), first.open("rb") as file:
                self._types = {field.name: field.type for field in self._pa.ipc.open_file(file).schema}
        if "infos" in self._types and not metadata.get("gymbal_infos"):
            raise UsageError(f"{self._folder.path} has a simulator's infos, which gymbal cannot continue")
        with reading(path, KeyError, TypeError, AttributeError, AssertionError):
            self._roots = {root: build_space(json.loads(metadata[f"{root}_space"])) for root in _ROOTS}
            infos = metadata.get("gymbal_infos", {})
            # Without `gymbal_dtypes`, any infos are those of Record.
            dtypes = _OUTCOMES | {key: "int64" if key == "agent" else "bool" for key in infos}
            if self.episodes:
                dtypes["reward"] = np.dtype(self._types["rewards"].to_pandas_dtype()).name
            dtypes = metadata.get("gymbal_dtypes", dtypes)
            dtypes = ({"done": "bool"} if dtypes.keys() >= {"terminated", "truncated"} else {}) | dtypes
            others = {key: default_space(infos.get(key, ()), np.dtype(name)) for key, name in dtypes.items()}
        self.schema = Schema(flatten_spaces(self._roots) | others)
        self.fps = choose_fps(metadata["gymbal_fps"], None) if "gymbal_fps" in metadata else None
        self._choose_encoded(metadata, self.schema)

    def _choose_encoded(self, metadata: dict[str, Any], schema: Schema) -> None:
        """Note which keys are stored as PNG, and the bytes that a frame of the others takes."""
        images = [key for key, space in flatten_spaces(self._roots).items() if _is_image(space)]
        self._encoded = images if metadata.get("jpeg_encoding", True) else []
        self._raw_bytes = schema.frame_bytes - sum(
            math.prod(schema.spaces[key].shape) for key in self._encoded
        )
        self._block_frames = schema.block_frames
        if self._encoded:
            pillow()

    def _commit(self, metadata: dict[str, Any]) -> None:
        write_object(self._folder.place("data/metadata.json"), metadata)
        try:
            self._folder.publish()
        except BaseException:  # an interrupt may have come just after the last file
            self._metadata = read_object(self._path) if self._path.exists() else self._metadata
            raise
        self._metadata = metadata

    def _describe(self, number: int, episode: Episode) -> dict[str, Any]:
        facts: dict[str, Any] = {"id": number, "total_steps": episode.length}
        facts |= {} if episode.seed is None else {"seed": episode.seed}
        if len(episode.task):
            facts["task"] = episode.task if isinstance(episode.task, str) else episode.task.tolist()
        if not episode.last:
            return facts | {"last_observation": False}
        repeated = [key for key in episode.columns if key not in episode.last and root_of(key) not in _PADDED]
        return facts | ({"repeated": repeated} if repeated else {})

    def _split(self, episode: Episode) -> list[range]:
        """The rows of each of an episode's batches. There is a row for the last observation too."""
        rows = range(episode.length + 1)
        size = len(rows) if len(rows) * self._raw_bytes <= _MOST_BATCH_BYTES else self._block_frames
        return [rows[start : start + size] for start in rows[::size]]

    def _batch(self, episode: Episode, rows: range) -> Table:
        """Some rows of an episode's columns."""
        pa, length = self._pa, len(rows)
        values = {key: self._read_rows(key, episode, rows) for key in episode.columns}
        outcomes = {key: values[key].reshape(length) for key in _OUTCOMES if key in values}
        columns = {f"{root}s": self._nest(root, space, values, length) for root, space in self._roots.items()}
        columns["rewards"] = outcomes["reward"] if "reward" in outcomes else np.zeros(length)
        columns["terminations"], columns["truncations"] = _flags(outcomes, rows, episode.length)
        if infos := {key: values[key] for key in self._metadata.get("gymbal_infos", ())}:
            arrays = [to_column(x.reshape(length, -1) if x.ndim > 1 else x) for x in infos.values()]
            shapes = [
                {"shape": ",".join(map(str, x.shape[1:]))} if x.ndim > 2 else None for x in infos.values()
            ]
            fields = [
                pa.field(key, x.type, metadata=y) for key, x, y in zip(infos, arrays, shapes, strict=True)
            ]
            columns["infos"] = pa.StructArray.from_arrays(arrays, fields=fields)
        for name in ("observations", "actions") if self._types else ():
            columns[name] = columns[name].cast(self._types[name])
        return pa.RecordBatch.from_pydict(columns)

    def _read_rows(self, key: str, episode: Episode, rows: range) -> Any:
        """Some rows of a key: an array, or for pictures a list of PNG files."""
        column, stop = episode.columns[key], min(rows.stop, episode.length)
        after = [_after_last_frame(key, episode)] if rows.stop > stop else []
        if key not in self._encoded:
            return np.concatenate([column[rows.start : stop], *after] if rows.start < stop else after)
        most = self._block_frames
        blocks = (column[start : min(start + most, stop)] for start in range(rows.start, stop, most))
        return [encode_picture(picture) for block in chain(blocks, after) for picture in block]

    def _nest(self, key: str, space: Space, values: dict[str, Any], length: int) -> Column:
        pa = self._pa
        if isinstance(space, spaces.Dict | spaces.Tuple):
            named = dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space))
            fields = [self._nest(f"{key}.{name}", part, values, length) for name, part in named.items()]
            return (
                pa.StructArray.from_arrays(fields, list(map(str, named)))
                if named
                else pa.array([{}] * length)
            )
        if key in self._encoded:
            return pa.array(values[key], pa.large_binary())
        is_flat = isinstance(space, spaces.Discrete | spaces.Text)
        return to_column(values[key] if is_flat else values[key].reshape(length, -1))


def _after_last_frame(key: str, episode: Episode) -> Any:
    """The array `[1, ...]` that ends a column: its last value, or else padding or the last frame again."""
    column = episode.columns[key]
    if key in episode.last:
        return np.array([episode.last[key]], column.dtype)
    if root_of(key) in _PADDED and column.dtype != object:
        return np.zeros((1, *column.shape[1:]), column.dtype)
    return column[episode.length - 1 : episode.length]


def _flags(outcomes: Sample, rows: range, length: int) -> tuple[Array, Array]:
    """Minari's terminations and truncations. It needs both, and an episode ends in one way or the other."""
    terminated, truncated = outcomes.get("terminated"), outcomes.get("truncated")
    if terminated is None or truncated is None:
        is_last = np.arange(rows.start, rows.stop) == length - 1
        if terminated is None:
            terminated = is_last & (outcomes.get("truncated", 0) == 0) & (outcomes.get("done", 0) != 0)
        if truncated is None:
            truncated = is_last & (terminated == 0)
    return terminated, truncated


def _is_image(space: Space) -> bool:
    """Whether any version of Minari takes this space for a picture's."""
    shape = space.shape or ()
    return has_byte_range(space) and len(shape) in (2, 3) and min(shape[:2]) >= LEAST_SIDE


def _nest_spaces(key: str, flat: Spaces, given: Spaces) -> Space:
    """The space of `key`: the one that was given, or else a Dict for each dot, and a Tuple for 0, 1, 2..."""
    below = under(key, flat)
    if not below:
        raise UsageError(
            f"Minari's format needs the key {key}, or keys under it, but there are only {list(flat)}"
        )
    if key in given and flatten_spaces({key: given[key]}).keys() == set(below):
        return given[key]
    if key in flat:
        return flat[key]
    names = list(dict.fromkeys(root_of(each[len(key) + 1 :]) for each in below))
    parts = {name: _nest_spaces(f"{key}.{name}", flat, given) for name in names}
    return (
        spaces.Tuple(parts.values())
        if names == list(map(str, range(len(names))))
        else spaces.Dict([*parts.items()])
    )
