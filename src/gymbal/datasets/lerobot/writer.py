"""`LeRobotWriter`: the files of a dataset in LeRobot's format v3.0."""

from __future__ import annotations

import io
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from typing import Any

import numpy as np

from gymbal._utils.files import write_whole
from gymbal._utils.video import VideoEncoder, choose_fps
from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError
from gymbal.datasets.arrow import Table, pyarrow, to_column
from gymbal.datasets.episode import Episode
from gymbal.datasets.files import read_object, reading, write_object
from gymbal.datasets.folder import Folder
from gymbal.datasets.lerobot import extras
from gymbal.datasets.lerobot.columns import Columns, codec_of
from gymbal.datasets.lerobot.contents import (
    DATA_PATH,
    EXTRAS_BYTES,
    FILE,
    LISTING_BYTES,
    VIDEO_PATH,
    Contents,
    read_contents,
    to_grow,
)
from gymbal.datasets.lerobot.stats import Statistics
from gymbal.datasets.schema import Schema, Settings
from gymbal.stats.entries import Stats
from gymbal.stats.layouts import in_lerobot_layout
from gymbal.transforms.samples import Sample

_FILES_IN_CHUNK = 1000
_TASKS_BY_TEXT = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}
"""LeRobot takes a task's text from pandas' index, and without this gets its number."""


class LeRobotWriter:
    """A `Format` whose `add` writes a file of frames, a video for each episode and camera, and the lists.

    An `add` that fails changes nothing here, and the next one writes the same files again.
    """

    def __init__(self, folder: Folder, settings: Settings) -> None:
        self._pa, self._folder, self._settings = pyarrow(), folder, settings
        self.schema: Schema | None = None
        self.fps: Fraction | None = None
        self._stored_stats: Stats = {}
        self._contents = self._opened = Contents(Statistics({}, {}))
        if not folder.was_empty:
            self._resume()

    @property
    def episodes(self) -> int:
        return self._contents.episodes

    def begin(self, schema: Schema, fps: Fraction | None) -> None:
        fps = fps or choose_fps(None, None)
        rate = int(fps) if fps.denominator == 1 else float(fps)
        self._columns = Columns.create(schema, self._settings, rate)
        self._info: dict[str, Any] = {
            "codebase_version": "v3.0",
            "robot_type": self._settings.robot_type,
            "chunks_size": _FILES_IN_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": rate,
            "data_path": DATA_PATH,
        }
        self._folder.begin()
        self._write_counts(self._contents)
        self._folder.publish()
        self.schema, self.fps = schema, fps

    def check(self, episode: Episode) -> None:
        if episode.uneven_times is not None and self._columns.videos:
            raise UsageError(
                "the episode's timestamps are not evenly spaced, as a video's frames are: store its pictures "
                "without video, or drop the key timestamp"
            )

    def add(self, episodes: Sequence[Episode]) -> None:
        before = self._contents
        if not before.episodes and self._settings.video is True:
            self._columns = self._columns.without_dim_videos(episodes)
        tasks = dict(before.tasks)
        for task in chain.from_iterable(map(_tasks_of, episodes)):
            tasks.setdefault(task, len(tasks))
        lengths = np.array([episode.length for episode in episodes], np.int64)
        stats = Statistics(before.stats.summaries, self._columns.pictures)
        after = replace(before, stats=stats, tasks=tasks, episodes=before.episodes + len(episodes))
        self._folder.begin()
        path = self._folder.place(self._file_name("data") + ".parquet")
        with closing(self._frame_tables(episodes, lengths, after)) as tables, path.open("wb") as file:
            self._write_parquet(file, tables, use_dictionary=self._columns.has_narrow_integers)
        after = self._write_lists(
            episodes, lengths, replace(after, frames=before.frames + int(lengths.sum()))
        )
        self._write_counts(after)
        self._write_stats(stats, with_quantiles=False)  # they take too long to find each time
        try:
            self._folder.publish()
        except BaseException:  # an interrupt may have come just after the last file
            if read_object(self._folder.path / "meta/info.json")["total_episodes"] == after.episodes:
                self._contents = after
            raise
        self._contents = after

    def end(self) -> None:
        if self._contents is not self._opened:
            self._folder.begin()
            self._write_stats(self._contents.stats, with_quantiles=True)
            self._folder.publish()

    def _resume(self) -> None:
        folder = self._folder.path
        path, stats = folder / "meta/info.json", folder / "meta/stats.json"
        if not path.exists():
            raise UsageError(
                f"{folder} has no meta/info.json, so it is no LeRobot dataset to append to: give its format"
            )
        self._info = read_object(path)
        with reading(path, KeyError, TypeError, AttributeError):
            self._columns, self.fps = Columns(self._info["features"]), choose_fps(self._info["fps"], None)
        if self._settings.video is False and self._columns.videos:
            raise UsageError(
                f"{folder} stores {self._columns.videos[0]} as video, so an append cannot be without"
            )
        self.schema = self._columns.schema(path)
        self._contents = self._opened = read_contents(folder, self._info, self._columns)
        with reading(stats, TypeError, AttributeError):
            for name, entry in (read_object(stats) if self.episodes and stats.exists() else {}).items():
                self._stored_stats[name] = {statistic: np.array(x, float) for statistic, x in entry.items()}

    def _file_name(self, place: str, later: int = 0) -> str:
        """The name, less its suffix, of the next file under `place`, or of one so many `later`."""
        chunk, file = divmod(self._contents.files.get(place, 0) + later, self._info["chunks_size"])
        return f"{place}/{FILE.format(chunk_index=chunk, file_index=file)}"

    def _frame_tables(
        self, episodes: Sequence[Episode], lengths: Array, after: Contents
    ) -> Generator[Table, None, None]:
        """The frames, a row group at a time. They also go to their videos, and into `after.stats`."""
        columns, encoders, stop = self._columns, dict[str, VideoEncoder](), 0
        numbers = self._number_frames(episodes, lengths, after.tasks)
        all_owners = numbers["episode_index"] - self._contents.episodes
        assert self.schema is not None
        try:
            for size, frames in _grouped(episodes, self.schema.block_frames):
                start, stop = stop, stop + size
                named = columns.rename(frames) | {name: x[start:stop] for name, x in numbers.items()}
                named, owners = {name: named[name] for name in columns.features}, all_owners[start:stop]
                is_last = numbers["frame_index"][start:stop] == lengths[owners] - 1
                after.stats.add({name: x for name, x in named.items() if x.dtype != object}, is_last)
                for name in columns.videos:
                    for picture, owner, is_end in zip(named.pop(name), owners, is_last, strict=True):
                        encoders[name] = encoders.get(name) or self._open_video(name, int(owner), picture)
                        encoders[name].add(picture)
                        if is_end:
                            encoders.pop(name).close()
                yield self._pa.table({name: columns.to_arrow(name, x) for name, x in named.items()})
        finally:
            with ExitStack() as unfinished:
                for encoder in encoders.values():
                    unfinished.callback(encoder.close)

    def _number_frames(self, episodes: Sequence[Episode], lengths: Array, tasks: dict[str, int]) -> Sample:
        """The columns that LeRobot adds to every frame."""
        before, starts = self._contents, np.cumsum(lengths) - lengths
        index, owners = np.arange(lengths.sum()), np.arange(len(episodes)).repeat(lengths)
        frame_index = index - starts[owners]
        times, task_index = (frame_index / self._info["fps"]).astype(np.float32), np.empty_like(index)
        for episode, start in zip(episodes, starts.tolist(), strict=True):
            frames, task = slice(start, start + episode.length), episode.task
            task_index[frames] = tasks[task] if isinstance(task, str) else [tasks[text] for text in task]
            if episode.uneven_times is not None:
                times[frames] = episode.uneven_times
        numbers = {"timestamp": times, "frame_index": frame_index, "task_index": task_index}
        return numbers | {"episode_index": before.episodes + owners, "index": before.frames + index}

    def _open_video(self, name: str, later: int, picture: Array) -> VideoEncoder:
        path = self._folder.place(self._file_name(f"videos/{name}", later) + ".mp4")
        fps, codec = choose_fps(self._info["fps"], None), codec_of(self._columns.features[name])
        # A key frame every second frame, as LeRobot has it, since training reads frames at random.
        return VideoEncoder(path, picture.shape[0], picture.shape[1], fps, codec, crf="18", g="2")

    def _write_lists(self, episodes: Sequence[Episode], lengths: Array, after: Contents) -> Contents:
        """Write the list of episodes and their extras. Returns `after`, with the state of those files."""
        before, rows = self._contents, self._listing(episodes, lengths, after.stats)
        more = extras.extras_table(rows, [each.seed for each in episodes], [each.last for each in episodes])
        listing, more = _continued(before.listing, rows), _continued(before.extras, more)
        self._write_meta(self._file_name("meta/episodes"), listing)
        self._write_meta(f"{extras.FOLDER}/episode-{after.episodes - len(more):09d}", more)
        steps = {f"videos/{name}": len(episodes) for name in self._columns.videos}
        listing, more = to_grow(listing, LISTING_BYTES), to_grow(more, EXTRAS_BYTES)
        steps |= {"data": 1, "meta/episodes": int(not len(listing))}
        files = {place: before.files.get(place, 0) + step for place, step in steps.items()}
        return replace(after, files=files, listing=listing, extras=more)

    def _listing(self, episodes: Sequence[Episode], lengths: Array, stats: Statistics) -> Table:
        before, pa, places = self._contents, self._pa, np.arange(len(episodes), dtype=np.int64)
        edges = before.frames + np.cumsum([0, *lengths])
        columns = {"episode_index": before.episodes + places, "tasks": list(map(_tasks_of, episodes))}
        columns |= {"length": lengths, "dataset_from_index": edges[:-1], "dataset_to_index": edges[1:]}
        files = dict.fromkeys(("data", "meta/episodes"), 0 * places)
        for place in (f"videos/{name}" for name in self._columns.videos):
            files[place] = places
            columns[f"{place}/from_timestamp"] = np.zeros(len(episodes))
            columns[f"{place}/to_timestamp"] = lengths / self._info["fps"]
        for place, later in files.items():
            numbers = divmod(before.files.get(place, 0) + later, self._info["chunks_size"])
            columns[f"{place}/chunk_index"], columns[f"{place}/file_index"] = numbers
        table = pa.table(columns | {name: to_column(x) for name, x in stats.of_episodes(lengths).items()})
        if before.listing is None:
            return table
        # LeRobot reads all files of episodes as one table, so they need the same columns.
        schema, names = before.listing.schema, set(table.column_names)
        parts = [table[name] if name in names else pa.nulls(len(table)) for name in schema.names]
        return pa.table(parts, names=schema.names).cast(schema, safe=False)

    def _write_counts(self, contents: Contents) -> None:
        """Write `info.json` and the tasks."""
        info, videos = self._info, self._columns.videos
        totals = {"episodes": contents.episodes, "frames": contents.frames, "tasks": len(contents.tasks)}
        if info.get("splits", {}) in ({}, {"train": f"0:{info.get('total_episodes')}"}):
            info = info | {"splits": {"train": f"0:{contents.episodes}"}}
        info = info | {f"total_{name}": total for name, total in totals.items()}
        info |= {"video_path": VIDEO_PATH if videos else None, "features": self._columns.features}
        write_object(self._folder.place("meta/info.json"), info)
        if len(contents.tasks) > len(self._contents.tasks) or not contents.episodes:
            texts = self._pa.array(list(contents.tasks), self._pa.string())
            tasks = self._pa.table({"task_index": np.arange(len(texts), dtype=np.int64), "task": texts})
            self._write_meta(
                "meta/tasks", tasks.replace_schema_metadata({"pandas": json.dumps(_TASKS_BY_TEXT)})
            )

    def _write_stats(self, stats: Statistics, with_quantiles: bool) -> None:
        found = stats.of_dataset(with_quantiles, self._stored_stats)
        write_object(self._folder.place("meta/stats.json"), in_lerobot_layout(found))

    def _write_meta(self, name: str, table: Table) -> None:
        """Write a table and sync it, since it may replace one that had earlier episodes."""
        self._write_parquet(file := io.BytesIO(), iter([table]), use_dictionary=False)
        write_whole(self._folder.place(f"{name}.parquet"), file.getvalue())

    def _write_parquet(self, file: Any, tables: Iterator[Table], use_dictionary: bool) -> None:
        first, options = next(tables), {"compression": "zstd", "use_dictionary": use_dictionary}
        with self._pa.parquet.ParquetWriter(file, first.schema, **options) as writer:
            for table in chain([first], tables):
                writer.write_table(table)


def _tasks_of(episode: Episode) -> list[str]:
    return [episode.task] if isinstance(episode.task, str) else list(dict.fromkeys(episode.task))


def _continued(earlier: Table, rows: Table) -> Table:
    return rows if earlier is None else pyarrow().concat_tables([earlier, rows]).combine_chunks()


def _grouped(episodes: Sequence[Episode], most: int) -> Iterator[tuple[int, Sample]]:
    """The episodes' frames in blocks of about `most`, each with its number of frames."""
    group, size = list[Sample](), 0
    for episode in episodes:
        for start in range(0, episode.length, most):
            group.append(episode.read(start, start + most))
            size += min(most, episode.length - start)
            if size >= most or (episode is episodes[-1] and start + most >= episode.length):
                yield size, {key: np.concatenate([each[key] for each in group]) for key in episode.columns}
                group, size = [], 0
