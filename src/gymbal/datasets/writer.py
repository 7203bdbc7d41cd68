"""`DatasetWriter`: whole episodes, written to a LeRobot or Minari dataset."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from numbers import Real
from typing import Any, Protocol, Self

import gymnasium

from gymbal._utils.files import as_path
from gymbal._utils.finalizer import Finalizer
from gymbal._utils.video import choose_fps
from gymbal.core.errors import GymbalError, UsageError, unknown
from gymbal.datasets.episode import TOLERANCE, Episode, parse_episode
from gymbal.datasets.folder import Folder
from gymbal.datasets.lerobot.writer import LeRobotWriter
from gymbal.datasets.minari.writer import MinariWriter
from gymbal.datasets.schema import Schema, Settings, check_settings, default_space

_WAITING_BYTES = 2**25
"""Episodes that take more memory are flushed before their time."""


class Format(Protocol):
    """The files of one format. It is made from a folder that is empty, or has a dataset to continue."""

    schema: Schema | None
    """None until `begin`, in an empty folder."""
    fps: Fraction | None

    @property
    def episodes(self) -> int: ...
    def begin(self, schema: Schema, fps: Fraction | None) -> None:
        """Write a dataset that has no episodes."""

    def check(self, episode: Episode) -> None:
        """Raise UsageError if the format cannot hold an episode that has the right keys."""

    def add(self, episodes: Sequence[Episode]) -> None:
        """Add all the episodes to the dataset, or raise and add none."""

    def end(self) -> None: ...


FORMATS: dict[str, Callable[[Folder, Settings], Format]] = {"lerobot": LeRobotWriter, "minari": MinariWriter}


class DatasetWriter:
    """Writes whole episodes to a dataset, in LeRobot's or Minari's format.

    The first episode fixes the keys, shapes and dtypes. It is flushed at once, later ones by the first `add`
    after `flush_seconds`, and all by `close` or the end of the program. A writer that is killed leaves what
    it had flushed.

    Args:
        folder: A new or empty folder, or with `append` one that has a dataset.
        format: "lerobot" (v3.0) or "minari".
        fps: The frame rate. By default it is that of the first episode's `timestamp`, or 30.
        append: Whether to add to the dataset in `folder`, if it has one.
        video: The keys or nests of the pictures that LeRobot's format compresses as video, which is lossy.
            True is all that are plainly cameras, and False is none. The others are stored exactly.
        spaces: The Gymnasium space of some keys or nests. The others are unbounded.
        names: The names of the dimensions of some keys, such as a robot's joints.
        robot_type: The robot's name, for the metadata.
        agents: The names for which the values of the key `agent` stand.
        flush_seconds: The time between two writes of the waiting episodes.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        format: str = "lerobot",
        fps: float | None = None,
        append: bool = False,
        video: bool | Sequence[str] = True,
        spaces: Mapping[str, gymnasium.Space[Any]] | None = None,
        names: Mapping[str, Any] | None = None,
        robot_type: str | None = None,
        agents: Sequence[str] = (),
        flush_seconds: float = 5.0,
    ) -> None:
        if not isinstance(format, str) or format not in FORMATS:
            raise unknown("format", str(format), FORMATS)
        if not isinstance(flush_seconds, Real) or not float(flush_seconds) >= 0:
            raise UsageError(f"flush_seconds must be a number of at least 0, not {flush_seconds!r}")
        self._settings: Settings = check_settings(fps, video, spaces, names, robot_type, agents)
        path = as_path(folder).absolute()
        try:
            held = Folder(path, append)
        except OSError as error:
            raise UsageError(f"cannot record in {path}: {error.strerror}") from error
        try:
            self._format: Format = FORMATS[format](held, self._settings)
            self._require_settings()
        except BaseException:
            held.close()
            raise
        self._queue: _Queue = _Queue(held, self._format, float(flush_seconds))
        self._finalizer: Finalizer = Finalizer(self, self._queue.close)

    @property
    def episodes(self) -> int:
        """The number of episodes in the dataset: those that have been flushed, and any that it had before."""
        return self._format.episodes

    @property
    def waiting(self) -> int:
        """The number of episodes that have been added, and not yet flushed."""
        return self._queue.total - self.episodes

    @property
    def keys(self) -> list[str]:
        """The dataset's keys, or none while it has yet to be given its first episode."""
        return list(self._format.schema.spaces) if self._format.schema else []

    def add(self, episode: Mapping[str, Any], task: str | None = None, *, seed: int | None = None) -> None:
        """Check an episode, and take a copy of it for the next flush.

        Args:
            episode: A dict of arrays `[time, ...]`. Its observations may have one entry more than its
                actions: the last observation. An array may be anything that has `shape` and `dtype` and can
                be sliced, such as an HDF5 dataset, and a large one is then never in memory whole.
            task: The text of its task. By default it is the episode's key "task".
            seed: The seed from which it began, for `Dataset.seeds`.

        Raises:
            UsageError: If the episode does not fit the dataset, which then stays as it was.
        """
        self._finalizer.claim()
        parsed = parse_episode(episode, task, seed)
        if not parsed.length:
            raise UsageError("the episode has no frames")
        self._queue.add(parsed, self._fit(parsed).frame_bytes)

    def declare(self, episode: Mapping[str, Any]) -> None:
        """Fix the dataset's keys by an episode, or check it against them, without adding it."""
        self._fit(parse_episode(episode, None, None))

    def flush(self, only_if_due: bool = False) -> None:
        """Write the waiting episodes now. If that fails, they wait for the next time.

        With `only_if_due`, it does nothing until `flush_seconds` have passed since the last flush.
        """
        if self._finalizer.is_open and (not only_if_due or self._queue.is_due):
            self._queue.flush()

    def close(self) -> None:
        """Write the waiting episodes and the statistics, and unlock the folder."""
        self._finalizer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_settings(self) -> None:
        """Refuse arguments that contradict the dataset to append to."""
        ours, theirs = self._settings.fps, self._format.fps
        if ours and theirs and ours != theirs:
            raise UsageError(f"fps is {float(ours):g}, but the dataset has {float(theirs):g}")
        if self._format.schema:
            self._format.schema.require_spaces(self._settings.spaces)

    def _fit(self, episode: Episode) -> Schema:
        """Check an episode, and give it the dtypes of the dataset, whose schema is returned."""
        format, settings = self._format, self._settings
        if (schema := format.schema) is None:
            for key in (*settings.spaces, *settings.names):
                if key not in episode.columns:
                    raise unknown("key in `spaces` or `names`", key, episode.columns)
            found = {key: default_space(x.shape[1:], x.dtype) for key, x in episode.columns.items()}
            schema = Schema(found | settings.spaces)
        schema.conform(episode, settings.spaces)
        if format.schema is None:
            format.begin(schema, settings.fps or (choose_fps(None, episode.fps) if episode.fps else None))
        format.check(episode)
        if episode.fps and format.fps and episode.uneven_times is None:
            ratio = float(format.fps) / episode.fps
            if abs(ratio - 1) > 1e-3 + 2 * TOLERANCE * float(format.fps) / (episode.length - 1):
                rates = f"{episode.fps:g} frames a second, but the dataset has {float(format.fps):g}"
                raise UsageError(f"the episode's timestamps have {rates}: correct them, or drop that key")
        return schema


class _Queue:
    """The episodes that wait for a flush. It outlives its `DatasetWriter`, to be closed after it."""

    def __init__(self, folder: Folder, format: Format, flush_seconds: float) -> None:
        self._folder, self._format, self._flush_seconds = folder, format, flush_seconds
        self._waiting: dict[int, Episode] = {}
        """By their numbers in the dataset."""
        self._bytes, self._due = 0, -math.inf
        self._lock = threading.RLock()  # the end of the program may come while another thread flushes

    @property
    def is_due(self) -> bool:
        return bool(self._waiting) and (self._bytes > _WAITING_BYTES or time.monotonic() >= self._due)

    @property
    def total(self) -> int:
        """The number of episodes that the dataset will have after the next flush."""
        return max(next(reversed(self._waiting), -1) + 1, self._format.episodes)

    def add(self, episode: Episode, frame_bytes: int) -> None:
        size = (episode.length + 1) * frame_bytes + 2048  # its objects count too
        with self._lock:
            if size > _WAITING_BYTES:  # too large to copy, so it is written while the caller still holds it
                self.flush(episode)
                return
            episode.detach()
            self._waiting[self.total] = episode
            self._bytes += size
            if self.is_due:
                self.flush()

    def flush(self, *more: Episode) -> None:
        with self._lock, self._writing():
            # An interrupt may have come after the format had some, and before they were forgotten here.
            new = [episode for number, episode in self._waiting.items() if number >= self._format.episodes]
            if episodes := [*new, *more]:
                self._format.add(episodes)
            self._waiting, self._bytes, self._due = {}, 0, time.monotonic() + self._flush_seconds

    def close(self) -> None:
        self.flush()
        with self._writing():
            self._format.end()
        self._folder.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UsageError) as error:
            raise cannot_write(self._folder.path, self._format.episodes, error) from error


def cannot_write(folder: object, episodes: int, error: Exception) -> GymbalError:
    """The error for a failure to write, which says what the dataset has."""
    return GymbalError(f"cannot go on recording in {folder}, which has {episodes:,} episodes: {error}")
