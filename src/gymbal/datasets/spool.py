"""The episodes that are being recorded, in bounded memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array

_HELD_BYTES = 2**25
_MOST_HELD = 1024


@dataclass(frozen=True, slots=True)
class Episode:
    """A finished one. A frame is an observation, the action taken on it, and that action's reward."""

    number: int
    row: int
    length: int
    terminated: bool
    truncated: bool
    pages: list[int]
    tail: bytes
    """The frames after the pages, and one more of which only the observation counts."""


class Spool:
    """Each row has a page of frames in memory. Full ones go to a nameless file, which no kill leaves."""

    def __init__(self, folder: Path, rows: int, frame: np.dtype[Any]) -> None:
        self.frame = frame
        self._size = max(min(_HELD_BYTES // (rows * frame.itemsize), _MOST_HELD), 1)
        self._held = np.zeros((rows, self._size + 1), frame)
        self._counts = np.zeros(rows, np.intp)
        """Of frames in memory. The place after them has the row's latest observation."""
        self._owed = np.zeros(rows, np.float32)
        self._pages: dict[int, list[int]] = {}
        self._free: list[int] = []
        self._claimed = 0
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  the system's may be in memory

    def observe(self, rows: Array, arrays: Mapping[str, Array]) -> None:
        places = rows, self._counts[rows]
        for key, array in arrays.items():
            self._held[key][places] = array[rows]

    def act(self, rows: Array, arrays: Mapping[str, Array]) -> None:
        for row in rows[self._counts[rows] == self._size].tolist():
            self._turn_page(row)
        self.observe(rows, {**arrays, "reward": self._owed})
        self._owed[rows] = 0
        self._counts[rows] += 1

    def pay(self, rows: Array, reward: Array) -> None:
        """It goes to a row's latest action, or else waits for its first."""
        has_acted = self._counts[rows] > 0
        paid, waiting = rows[has_acted], rows[~has_acted]
        self._held["reward"][paid, self._counts[paid] - 1] += reward[paid]
        self._owed[waiting] += reward[waiting]

    def finish(self, row: int, number: int, terminated: bool, truncated: bool) -> Episode | None:
        """None if the row never acted. `drop` must follow."""
        if not (count := int(self._counts[row])):
            return None
        pages, tail = self._pages.pop(row, []), self._held[row, : count + 1].tobytes()
        return Episode(number, row, len(pages) * self._size + count, terminated, truncated, pages, tail)

    def drop(self, is_dropped: Array) -> None:
        self._counts[is_dropped] = self._owed[is_dropped] = 0
        for row in np.flatnonzero(is_dropped).tolist() if self._pages else ():
            self._free += self._pages.pop(row, ())

    def read(self, episode: Episode, with_last: bool = False) -> Iterator[bytes]:
        """Its frames, a page at a time."""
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
        page = self._free.pop()
        self._pages.setdefault(row, []).append(page)
        self._file.seek(page * self._size * self.frame.itemsize)
        self._file.write(self._held[row, :-1].tobytes())
        self._held[row, 0], self._counts[row] = self._held[row, -1], 0
