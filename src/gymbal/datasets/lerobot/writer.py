"""`LeRobotWriter`: the files of a recording in LeRobot's format v3.0."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gymbal._utils.video import choose_fps
from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.datasets.arrow import Column, Table, pyarrow, to_column
from gymbal.datasets.files import write_object
from gymbal.datasets.lerobot.cameras import Cameras
from gymbal.datasets.lerobot.reader import BOOKKEEPING
from gymbal.datasets.lerobot.stats import Statistics
from gymbal.datasets.pictures import encode_png
from gymbal.datasets.spool import Episode, Spool
from gymbal.stats.layouts import in_lerobot_layout

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_FILES_IN_CHUNK = 1000
_GROUP_BYTES = 2**23
_TASKS_BY_TEXT = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}
"""LeRobot takes a task's text from pandas' index, and without this gets its number."""


@dataclass(frozen=True)
class _Totals:
    """What the dataset holds so far."""

    stats: Statistics
    files: int = 0
    episodes: int = 0
    frames: int = 0


class LeRobotWriter:
    """A `Writer` whose `add` writes a file of frames, a list of its episodes, and their videos.

    An `add` that fails changes nothing here, and the next one writes the same files again.
    """

    def __init__(
        self,
        folder: Path,
        spec: Spec,
        frame: np.dtype[np.void],
        marks_unfinished: bool,
        task: str,
        fps: float | None,
        video: bool | Sequence[str],
    ) -> None:
        self._pa = pyarrow()
        if not isinstance(task, str):
            raise UsageError(f"task must be text, not {task!r}")
        self._folder, self._agents, self._frame = folder, spec.agents, frame
        self._flags = ["terminated", "truncated", *(["unfinished"] if marks_unfinished else [])]
        self._task = task.encode(errors="backslashreplace").decode()
        rate = choose_fps(fps, spec.render_fps)
        self._fps = int(rate) if rate.denominator == 1 else float(rate)
        # A camera's name is that of a folder, and LeRobot nests its statistics at each slash.
        self._names = {key: re.sub(r'[/\\:*?"<>|\0-\x1f]', "_", key) for key in frame.names or ()}
        self._names["reward"] = "next.reward"
        if len(set(self._names.values())) < len(self._names):
            raise UsageError(f"two of {list(self._names)} would get one name in LeRobot: use T.Rename")
        self._cameras = Cameras(spec, video, rate)
        self._pictures = {self._names[key]: key for key in self._cameras.axes}
        self._totals = _Totals(Statistics({}, self._pictures))

    @property
    def episodes(self) -> int:
        return self._totals.episodes

    def begin(self) -> None:
        write_object(self._folder / "meta/info.json", self._info(self._totals))
        tasks = self._pa.table({"task_index": [0], "task": [self._task]})
        tasks = tasks.replace_schema_metadata({"pandas": json.dumps(_TASKS_BY_TEXT)})
        self._write_parquet(self._folder / "meta/tasks.parquet", iter([tasks]))

    def add(self, episodes: Sequence[Episode], spool: Spool) -> None:
        before = self._totals
        if not before.episodes:
            self._cameras.look_at(episodes, spool)
        for episode in episodes:
            for key in self._cameras.videos:
                path = self._folder / "videos" / self._names[key] / f"{_file_name(episode.number)}.mp4"
                self._cameras.write_video(key, episode, spool, path)
        edges = before.frames + np.cumsum([0, *(episode.length for episode in episodes)])
        stats = Statistics(before.stats.summaries, self._pictures)
        after = _Totals(stats, before.files + 1, before.episodes + len(episodes), int(edges[-1]))
        # LeRobot reads every Parquet file that it finds, so the drafts lie elsewhere.
        drafts = [self._folder / f".{name}.draft" for name in ("frames", "episodes", "info")]
        frames, listing, info = drafts
        try:
            self._write_parquet(frames, self._frame_tables(episodes, spool, edges, stats))
            self._write_parquet(listing, iter([self._listing(episodes, edges, stats)]))
            write_object(info, self._info(after))
            self._write_stats(stats, with_quantiles=False)  # they take too long to find each time
            self._commit(frames, listing, info, after)
        finally:
            for draft in drafts:
                draft.unlink(missing_ok=True)

    def end(self) -> None:
        if self.episodes:
            self._write_stats(self._totals.stats, with_quantiles=True)

    def _commit(self, frames: Path, listing: Path, info: Path, after: _Totals) -> None:
        """Move the drafts into place with nothing in between, and take them back unless all get there."""
        name = f"{_file_name(self._totals.files)}.parquet"
        moves = {frames: self._folder / "data" / name, listing: self._folder / "meta/episodes" / name}
        for path in moves.values():
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            for draft, path in (moves | {info: self._folder / "meta/info.json"}).items():
                draft.replace(path)
        finally:
            if info.exists():
                for path in moves.values():
                    path.unlink(missing_ok=True)
            else:
                self._totals = after

    def _frame_tables(
        self, episodes: Sequence[Episode], spool: Spool, edges: Array, stats: Statistics
    ) -> Iterator[Table]:
        """The frames, a row group at a time. They are also added to `stats`."""
        start = int(edges[0])
        for group in _grouped(page for episode in episodes for page in spool.read(episode)):
            columns = self._columns(group, start, episodes, edges)
            start += len(columns["index"])
            stats.add(columns)
            for key in self._cameras.videos:
                del columns[self._names[key]]
            yield self._pa.table({name: self._to_column(name, x) for name, x in columns.items()})

    def _columns(
        self, group: bytes, start: int, episodes: Sequence[Episode], edges: Array
    ) -> dict[str, Array]:
        """The arrays of some frames of `episodes`. The first frame has the number `start` in the dataset."""

        def by_frame(name: str, dtype: type) -> Array:
            return np.array([getattr(episode, name) for episode in episodes], dtype)[owners]

        frames = np.frombuffer(group, self._frame)
        index = start + np.arange(len(frames), dtype=np.int64)
        owners = edges.searchsorted(index, "right") - 1
        is_last, times = index == edges[owners + 1] - 1, index - edges[owners]
        columns = {name: self._cameras.pick(key, frames) for key, name in self._names.items()}
        columns["next.done"] = is_last
        columns |= {f"next.{flag}": is_last & by_frame(flag, bool) for flag in self._flags}
        if len(self._agents) > 1:
            columns["agent"] = by_frame("row", np.int64) % len(self._agents)
        return columns | {
            "timestamp": (times / self._fps).astype(np.float32),
            "frame_index": times,
            "episode_index": by_frame("number", np.int64),
            "index": index,
            "task_index": np.zeros_like(index),
        }

    def _to_column(self, name: str, x: Array) -> Column:
        if name in self._pictures:  # as Hugging Face's `datasets` stores an image
            image = self._pa.struct({"bytes": self._pa.binary(), "path": self._pa.string()})
            return self._pa.array([{"bytes": encode_png(picture)} for picture in x], image)
        return to_column(x[:, 0] if x.shape[1:] == (1,) else x)

    def _listing(self, episodes: Sequence[Episode], edges: Array, stats: Statistics) -> Table:
        numbers, lengths = np.array([episode.number for episode in episodes], np.int64), np.diff(edges)
        columns = {"episode_index": numbers, "tasks": [[self._task]] * len(episodes), "length": lengths}
        columns |= {"dataset_from_index": edges[:-1], "dataset_to_index": edges[1:]}
        files = dict.fromkeys(("data", "meta/episodes"), np.full_like(numbers, self._totals.files))
        for place in (f"videos/{self._names[key]}" for key in self._cameras.videos):
            files[place] = numbers
            columns[f"{place}/from_timestamp"] = np.zeros(len(episodes))
            columns[f"{place}/to_timestamp"] = lengths / self._fps
        for place, counts in files.items():
            columns[f"{place}/chunk_index"], columns[f"{place}/file_index"] = divmod(counts, _FILES_IN_CHUNK)
        return self._pa.table(
            columns | {name: to_column(x) for name, x in stats.of_episodes(lengths).items()}
        )

    def _features(self) -> dict[str, dict[str, Any]]:
        features: dict[str, dict[str, Any]] = {}
        for name, x in self._columns(b"", 0, [], np.zeros(1, np.int64)).items():
            features[name] = {"dtype": x.dtype.name, "shape": list(x.shape[1:] or [1]), "names": None}
            if x.shape[1:] in ((), (1,)) and name not in BOOKKEEPING:
                features[name]["scalar"] = x.ndim == 1
        features |= {name: self._cameras.describe(key, self._fps) for name, key in self._pictures.items()}
        for key, name in self._names.items():
            if key not in (name, "reward"):
                features[name]["key"] = key
        if len(self._agents) > 1:
            features["agent"]["agents"] = list(map(str, self._agents))
        return features

    def _info(self, totals: _Totals) -> dict[str, object]:
        return {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": totals.episodes,
            "total_frames": totals.frames,
            "total_tasks": 1,
            "chunks_size": _FILES_IN_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{totals.episodes}"},
            "data_path": f"data/{_FILE}.parquet",
            "video_path": f"videos/{{video_key}}/{_FILE}.mp4" if self._cameras.videos else None,
            "features": self._features(),
        }

    def _write_stats(self, stats: Statistics, with_quantiles: bool) -> None:
        write_object(self._folder / "meta/stats.json", in_lerobot_layout(stats.of_dataset(with_quantiles)))

    def _write_parquet(self, path: Path, tables: Iterator[Table]) -> None:
        first = next(tables)
        with (
            path.open("wb") as file,
            self._pa.parquet.ParquetWriter(file, first.schema, compression="zstd") as writer,
        ):
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def _file_name(number: int) -> str:
    return _FILE.format(chunk_index=number // _FILES_IN_CHUNK, file_index=number % _FILES_IN_CHUNK)


def _grouped(pages: Iterator[bytes]) -> Iterator[bytes]:
    group = bytearray()
    for page in pages:
        group += page
        if len(group) >= _GROUP_BYTES:
            yield bytes(group)
            group.clear()
    if group:
        yield bytes(group)
