"""`Spool`: the episodes that are being recorded, in bounded memory."""

from __future__ import annotations

import tempfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gymbal.arrays.backend import Array

_HELD_BYTES = 2**25
_MOST_HELD = 1024


@dataclass(frozen=True, slots=True)
class Episode:
    """An ended episode. A frame is an observation, the action taken on it, and that action's reward."""

    number: int
    row: int
    length: int
    terminated: bool
    truncated: bool
    unfinished: bool
    """A reset or `close` ended it, and not the simulator."""
    pages: list[int]
    tail: bytes
    """The frames after the pages, and one more of which only the observation counts."""


class Spool:
    """A page of frames in memory for each row. Full pages go to a nameless file, which no kill leaves.

    A frame counts once its outcome is stored, so a row has a whole episode wherever an interrupt comes.
    """

    def __init__(self, folder: Path, rows: int, frame: np.dtype[np.void]) -> None:
        self.frame = frame
        self._size = max(min(_HELD_BYTES // (rows * frame.itemsize), _MOST_HELD), 1)
        self._held = np.zeros((rows, self._size + 1), frame)
        self._counts = np.zeros(rows, np.intp)
        """Each row's whole frames in memory. The place after them has its latest observation."""
        self._has_acted = np.zeros(rows, bool)
        """That place has an action too, which waits for its outcome."""
        self._pages: dict[int, list[int]] = {}
        self._free: list[int] = []
        self._claimed = 0
        # The system's folder may be in memory. A buffer could not be used again by a signal's handler.
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115

    def store(self, rows: Array, arrays: Mapping[str, Array]) -> None:
        """Put values beside the latest observation of each of `rows`, which are indices."""
        places = rows, self._counts[rows]
        for key, array in arrays.items():
            self._held[key][places] = array[rows]

    def act(self, rows: Array, actions: Mapping[str, Array]) -> None:
        for row in rows[self._counts[rows] == self._size].tolist():
            self._turn_page(row)
        self.store(rows, actions)
        self._held["reward"][rows, self._counts[rows] + 1] = 0
        self._has_acted[rows] = True

    def observe(self, rows: Array, observations: Mapping[str, Array], reward: Array) -> None:
        """Store a valid step. Its reward goes to the row's latest action, or else to its first."""
        counts = self._counts[rows] + self._has_acted[rows]
        self._held["reward"][rows, np.maximum(counts - 1, 0)] += reward[rows]
        for key, array in observations.items():
            self._held[key][rows, counts] = array[rows]
        self._counts[rows], self._has_acted[rows] = counts, False

    def finish(self, row: int, number: int, terminated: bool, truncated: bool) -> Episode | None:
        """Take a row's episode, if it has a frame. Without either flag, it is unfinished and truncated."""
        count, pages = int(self._counts[row]), self._pages.get(row, [])
        if not (length := len(pages) * self._size + count):
            return None
        tail, unfinished = self._held[row, : count + 1].tobytes(), not (terminated or truncated)
        self._counts[row], self._pages[row] = 0, []
        return Episode(number, row, length, terminated, truncated or unfinished, unfinished, pages, tail)

    def clear(self, rows: Array) -> None:
        """Empty some rows for their next episodes."""
        self._counts[rows], self._has_acted[rows], self._held["reward"][rows, 0] = 0, False, 0
        for row in rows.tolist():
            self._free += self._pages.pop(row, ())

    def first_frames(self, rows: Array) -> Array:
        """The bytes `[rows, frame]` of all that some rows hold before their first action."""
        return self._held.view(np.uint8)[rows, : self.frame.itemsize]

    def set_first_frames(self, rows: Array, frames: Array) -> None:
        self._held.view(np.uint8)[rows, : self.frame.itemsize] = frames

    def digest(self, episode: Episode) -> int:
        """A checksum of an episode's observations, actions and rewards."""
        checksum = 0
        for page in self.read(episode):
            frames = np.frombuffer(page, self.frame)
            for name in self.frame.names or ():  # the bytes between them hold anything
                checksum = zlib.crc32(frames[name].tobytes(), checksum)
        return checksum

    def read(self, episode: Episode, with_last: bool = False) -> Iterator[bytes]:
        """An episode's frames, a page at a time."""
        for page in episode.pages:
            self._file.seek(page * self._size * self.frame.itemsize)
            yield self._file.read(self._size * self.frame.itemsize)
        yield episode.tail if with_last else episode.tail[: -self.frame.itemsize]

    def release(self, episode: Episode) -> None:
        self._free += episode.pages

    def close(self) -> None:
        self._file.close()

    def _turn_page(self, row: int) -> None:
        if not self._free:
            self._free.append(self._claimed)
            self._claimed += 1
        page, held = self._free.pop(), self._held[row]
        self._file.seek(page * self._size * self.frame.itemsize)
        rest = memoryview(held[:-1].tobytes())
        while rest:  # a disk that fills up takes a part first
            rest = rest[self._file.write(rest) :]
        self._pages[row], self._counts[row], held[0] = [*self._pages.get(row, ()), page], 0, held[-1]
