"""`Recording`: a dataset that is being written. It outlives its `Record`, to be closed after it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import GymbalError, UsageError
from gymbal.datasets.spool import Episode, Spool

_WAITING_BYTES = 2**25
"""Finished episodes that take more memory are flushed before their time."""


class Writer(Protocol):
    """The files of one format."""

    @property
    def episodes(self) -> int: ...
    def begin(self) -> None: ...
    def add(self, episodes: Sequence[Episode], spool: Spool) -> None:
        """Add all the episodes to the dataset, or raise and add none."""

    def end(self) -> None: ...


class Recording:
    """The open episodes in a spool, the finished ones that wait for a flush, and their writer."""

    def __init__(self, folder: Path, writer: Writer, spool: Spool, rows: int, flush_seconds: float) -> None:
        self.writer, self.spool = writer, spool
        self.is_open = np.zeros(rows, bool)
        """`[rows]`: the row is in an episode."""
        self.keeps_unfinished = False
        self._folder, self._flush_seconds, self._due = folder, flush_seconds, -math.inf
        self._waiting: list[Episode] = []
        self._waiting_bytes = 0
        self._lock = threading.RLock()  # the end of the program may come while another thread flushes
        self._ids = np.zeros(rows, np.int64)
        self._written: set[int] | None = None
        """The ids and checksums of the episodes since the first snapshot, which a restore may repeat."""

    def open(self, rows: Array, ids: Array) -> None:
        """Begin an episode in `rows`, which are indices. `ids` has a number for the episode of every row."""
        self.is_open[rows], self._ids[rows] = True, ids[rows]

    def note_snapshot(self, _: None = None) -> None:
        """From now on, an episode may be played twice. A snapshot holds nothing of the dataset itself."""
        self._written = self._written or set()

    gymbal_get_state = gymbal_set_state = note_snapshot

    def finish(self, row: int, terminated: bool, truncated: bool) -> None:
        number = self._waiting[-1].number + 1 if self._waiting else self.writer.episodes
        episode = self.spool.finish(row, number, terminated, truncated)
        if episode and self._is_repeat(episode):
            self.spool.release(episode)
        elif episode:
            self._waiting.append(episode)
            self._waiting_bytes += len(episode.tail) + 1024  # its objects count too

    def abandon(self, rows: Array) -> None:
        """End the open episodes of `rows`, which are indices, as a reset does."""
        for row in rows.tolist() if self.keeps_unfinished else ():
            self.finish(row, terminated=False, truncated=False)
        self.clear(rows)

    def clear(self, rows: Array) -> None:
        self.spool.clear(rows)
        self.is_open[rows] = False

    def flush_if_due(self) -> None:
        if self._waiting and (self._waiting_bytes > _WAITING_BYTES or time.monotonic() >= self._due):
            self.flush()

    def flush(self) -> None:
        with self._lock, self.writing():
            # An interrupt may have come after the writer had them, and before they were forgotten here.
            if new := [episode for episode in self._waiting if episode.number >= self.writer.episodes]:
                self.writer.add(new, self.spool)
            written, self._waiting, self._waiting_bytes = self._waiting, [], 0
            for episode in written:
                self.spool.release(episode)
            self._due = time.monotonic() + self._flush_seconds

    def close(self) -> None:
        self.abandon(np.flatnonzero(self.is_open))
        self.flush()
        with self.writing():
            self.writer.end()
        self.spool.close()

    def _is_repeat(self, episode: Episode) -> bool:
        if self._written is None:
            return False
        known = len(self._written)
        self._written.add(int(self._ids[episode.row]) << 32 | self.spool.digest(episode))
        return len(self._written) == known

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Raise a failure to write as a GymbalError that says what the dataset has."""
        try:
            yield
        except (OSError, UsageError) as error:
            dataset = f"{self._folder}, which has {self.writer.episodes:,} episodes"
            raise GymbalError(f"cannot go on recording in {dataset}: {error}") from error
