"""Writing a LeRobot v3.0 dataset."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.batch.layout import Layout
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.datasets.arrow import pyarrow, to_column
from gymbal.datasets.av import describe_video, write_video
from gymbal.datasets.dataset import has_byte_range, write_object
from gymbal.datasets.lerobot.reader import BOOKKEEPING
from gymbal.datasets.spool import Episode, Spool
from gymbal.stats.layouts import in_lerobot_layout
from gymbal.stats.summary import Summary, colour_axis

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_FILES_IN_CHUNK = 1000
_GROUP_BYTES = 2**23
_SAMPLED_SIDE = 48
"""A camera's statistics come from a grid of about so many pixels a side."""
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
    files: int = 0
    episodes: int = 0
    frames: int = 0
    summaries: dict[str, Summary | None] = field(default_factory=dict)
    """None for a column that has held an infinity, or is too wide to list after each flush."""


class LeRobotWriter:
    """Each `add` writes a file of frames, a video for each episode and camera, and a list of its episodes.

    A file appears whole and after all that it refers to, so the dataset opens at any moment. An `add` that
    fails changes nothing here, and the next one writes the same files again.
    """

    def __init__(
        self, folder: Path, spec: Spec, frame: np.dtype[Any], task: str, fps: float | None, video: bool
    ) -> None:
        self._pa = pyarrow()
        if not isinstance(task, str):
            raise UsageError(f"task must be text, not {task!r}")
        if fps is not None and not _is_rate(fps):
            raise UsageError(f"fps must be a number from 0.01 to 10,000, not {fps!r}")
        self._folder, self._agents, self._frame = folder, spec.agents, frame
        self._task = task.encode(errors="backslashreplace").decode()
        rate = next(float(each) for each in (fps, spec.render_fps, 30) if each and _is_rate(each))
        self._fps = Fraction(rate).limit_denominator(1001)
        # A camera's name is that of a folder, and LeRobot nests its statistics at each slash.
        self._names = {key: re.sub(r'[/\\:*?"<>|\0-\x1f]', "_", key) for key in frame.names or ()}
        self._names["reward"] = "next.reward"
        if len(set(self._names.values())) < len(self._names):
            raise UsageError(f"two of {list(self._names)} would get one name in LeRobot: use T.Rename")
        leaves = Layout("observation", spec.observation_space).leaves
        self._cameras = [
            leaf.key
            for leaf in leaves
            if video and has_byte_range(leaf.space) and colour_axis(leaf.shape) is not None
        ]
        self._features = self._describe()
        self._totals = _Totals()

    @property
    def episodes(self) -> int:
        return self._totals.episodes

    def begin(self) -> None:
        tasks = self._pa.table({"task_index": [0], "task": [self._task]})
        self._write_table(
            "meta/tasks.parquet", tasks.replace_schema_metadata({"pandas": json.dumps(_TASKS_BY_TEXT)})
        )
        self._write_info(self._totals)

    def add(self, episodes: Sequence[Episode], spool: Spool) -> None:
        before = self._totals
        summaries = {name: summary and summary.copy() for name, summary in before.summaries.items()}
        for episode in episodes:
            for key in self._cameras:
                self._film(key, episode, spool, summaries)
        edges = before.frames + np.cumsum([0, *(episode.length for episode in episodes)])
        schema = self._table(self._empty_columns()).schema
        with (
            self._draft(f"data/{_name(before.files)}.parquet") as file,
            self._pa.parquet.ParquetWriter(file, schema, compression="zstd") as writer,
        ):
            start = before.frames
            for group in _grouped(page for episode in episodes for page in spool.read(episode)):
                columns = self._columns(group, start, episodes, edges)
                writer.write_table(self._table(columns))
                start += len(columns["index"])
                for name, values in columns.items():
                    _count_in(summaries, name, values)
        self._write_table(f"meta/episodes/{_name(before.files)}.parquet", self._listing(episodes, edges))
        after = _Totals(before.files + 1, before.episodes + len(episodes), int(edges[-1]), summaries)
        self._write_stats(after, with_quantiles=False)  # they take too long to find each time
        self._write_info(after)
        self._totals = after

    def end(self) -> None:
        if self.episodes:
            self._write_stats(self._totals, with_quantiles=True)

    def _columns(
        self, group: bytes, start: int, episodes: Sequence[Episode], edges: Array
    ) -> dict[str, Array]:
        """For some frames of `episodes`, of which the first has the number `start` in the dataset."""
        frames = np.frombuffer(group, self._frame)
        index = start + np.arange(len(frames), dtype=np.int64)
        owners = edges.searchsorted(index, "right") - 1
        facts = np.array(
            [(each.number, each.row, each.terminated, each.truncated) for each in episodes], np.int64
        )
        numbers, rows, terminated, truncated = facts[owners].T
        is_last, times = index == edges[owners + 1] - 1, index - edges[owners]
        columns = {name: frames[key] for key, name in self._names.items() if key not in self._cameras}
        columns["next.done"] = is_last
        columns["next.terminated"] = is_last & (terminated > 0)
        columns["next.truncated"] = is_last & (truncated > 0)
        if len(self._agents) > 1:
            columns["agent"] = rows % len(self._agents)
        kept = (times / float(self._fps)).astype(np.float32), times, numbers, index, np.zeros_like(index)
        return columns | dict(zip(BOOKKEEPING, kept, strict=True))

    def _empty_columns(self) -> dict[str, Array]:
        """Of no frames, for their names, shapes and dtypes."""
        return self._columns(b"", 0, [Episode(0, 0, 0, False, False, [], b"")], np.zeros(2, np.int64))

    def _table(self, columns: dict[str, Array]) -> Any:
        return self._pa.table(
            {name: to_column(x[:, 0] if x.shape[1:] == (1,) else x) for name, x in columns.items()}
        )

    def _film(self, key: str, episode: Episode, spool: Spool, summaries: dict[str, Summary | None]) -> None:
        def pictures() -> Iterator[Array]:
            for page in spool.read(episode):
                block = np.moveaxis(np.frombuffer(page, self._frame)[key], 1 + axis, -1)
                _count_in(summaries, name, block[:, ::down, ::across])
                yield from block

        name, axis = self._names[key], colour_axis(self._frame[key].shape) or 0
        height, width, _ = self._features[name]["shape"]
        down, across = max(height // _SAMPLED_SIDE, 1), max(width // _SAMPLED_SIDE, 1)
        path = self._folder / "videos" / name / f"{_name(episode.number)}.mp4"
        write_video(path, pictures(), height, width, self._fps)

    def _listing(self, episodes: Sequence[Episode], edges: Array) -> Any:
        numbers, lengths = np.array([episode.number for episode in episodes], np.int64), np.diff(edges)
        columns = {"episode_index": numbers, "tasks": [[self._task]] * len(episodes), "length": lengths}
        columns |= {"dataset_from_index": edges[:-1], "dataset_to_index": edges[1:]}
        files = dict.fromkeys(("data", "meta/episodes"), np.full_like(numbers, self._totals.files))
        for place in (f"videos/{self._names[key]}" for key in self._cameras):
            files[place] = numbers
            columns[f"{place}/from_timestamp"] = np.zeros(len(episodes))
            columns[f"{place}/to_timestamp"] = lengths / float(self._fps)
        for place, counts in files.items():
            columns[f"{place}/chunk_index"], columns[f"{place}/file_index"] = divmod(counts, _FILES_IN_CHUNK)
        return self._pa.table(columns)

    def _describe(self) -> dict[str, dict[str, Any]]:
        features: dict[str, dict[str, Any]] = {}
        for key in self._cameras:
            shape = self._frame[key].shape
            height, width = shape[:2] if colour_axis(shape) else shape[1:]
            features[self._names[key]] = {
                "dtype": "video",
                "shape": [height, width, 3],
                "names": ["height", "width", "channels"],
                "info": describe_video(height, width, _plain(self._fps)),
            }
        for name, x in self._empty_columns().items():
            features[name] = {"dtype": x.dtype.name, "shape": list(x.shape[1:] or [1]), "names": None}
            if x.shape[1:] in ((), (1,)) and name not in BOOKKEEPING:
                features[name]["scalar"] = x.ndim == 1
        for key, name in self._names.items():
            if key not in (name, "reward"):
                features[name]["key"] = key
        if len(self._agents) > 1:
            features["agent"]["agents"] = list(map(str, self._agents))
        return features

    def _write_info(self, totals: _Totals) -> None:
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": totals.episodes,
            "total_frames": totals.frames,
            "total_tasks": 1,
            "chunks_size": _FILES_IN_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": _plain(self._fps),
            "splits": {"train": f"0:{totals.episodes}"},
            "data_path": f"data/{_FILE}.parquet",
            "video_path": f"videos/{{video_key}}/{_FILE}.mp4" if self._cameras else None,
            "features": self._features,
        }
        write_object(self._folder / "meta" / "info.json", info)

    def _write_stats(self, totals: _Totals, with_quantiles: bool) -> None:
        stats = {name: each.entry(with_quantiles) for name, each in totals.summaries.items() if each}
        write_object(self._folder / "meta" / "stats.json", in_lerobot_layout(stats))

    def _write_table(self, name: str, table: Any) -> None:
        with self._draft(name) as file:
            self._pa.parquet.write_table(table, file)

    @contextmanager
    def _draft(self, name: str) -> Iterator[Any]:
        """LeRobot reads every Parquet file that it finds, so an unfinished one lies elsewhere."""
        draft, path = self._folder / ".draft", self._folder / name
        try:
            with draft.open("wb") as file:
                yield file
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _is_rate(fps: Any) -> bool:
    return isinstance(fps, Real) and 0.01 <= float(fps) <= 10_000


def _plain(fps: Fraction) -> float:
    return int(fps) if fps.denominator == 1 else float(fps)


def _name(number: int) -> str:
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


def _count_in(summaries: dict[str, Summary | None], name: str, values: Array) -> None:
    if name not in summaries:
        new = Summary(values.shape[1:], values.dtype)
        summaries[name] = new if new.has_quantiles else None
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        summaries[name] = None
    if summary := summaries[name]:
        summary.add(values)
