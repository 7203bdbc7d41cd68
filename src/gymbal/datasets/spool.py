"""`Spool`: the episodes that are being recorded, in bounded memory."""

from __future__ import annotations

import tempfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array

_HELD_BYTES = 2**25
_MOST_HELD = 1024
_READ_BYTES = 2**22


@dataclass(slots=True)
class Frames:
    """The frames of an ended episode, and one more of which only the observation counts."""

    length: int
    pages: list[int]
    tail: Array
    """The frames after the pages."""
    texts: list[str]
    """The texts for which the frames hold numbers."""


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
        self._texts: dict[int, dict[str, int]] = defaultdict(dict)
        """The number that stands for each text of a row's episode."""
        self._free: list[int] = []
        self._claimed = 0
        # The system's folder may be in memory. A buffer could not be used again by a signal's handler.
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115

    def store(self, rows: Array, arrays: Mapping[str, Array]) -> None:
        """Put values beside the latest observation of each of `rows`, which are indices."""
        places = rows, self._counts[rows]
        for key, array in arrays.items():
            self._held[key][places] = self._pick(array, rows)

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
            self._held[key][rows, counts] = self._pick(array, rows)
        self._counts[rows], self._has_acted[rows] = counts, False

    def finish(self, row: int) -> Frames | None:
        """Take a row's episode, if it has a frame."""
        count, pages = int(self._counts[row]), self._pages.get(row, [])
        if not (length := len(pages) * self._size + count):
            return None
        tail = np.frombuffer(self._held[row, : count + 1].tobytes(), self.frame)
        self._counts[row], self._pages[row] = 0, []
        return Frames(length, pages, tail, list(self._texts.get(row, ())))

    def clear(self, rows: Array) -> None:
        """Empty some rows for their next episodes."""
        self._counts[rows], self._has_acted[rows], self._held["reward"][rows, 0] = 0, False, 0
        for row in rows.tolist():
            self._free += self._pages.pop(row, ())
            self._texts.pop(row, None)

    def first_frames(self, rows: Array) -> Array:
        """The bytes `[rows, frame]` of all that some rows hold before their first action."""
        return self._held.view(np.uint8)[rows, : self.frame.itemsize]

    def set_first_frames(self, rows: Array, frames: Array) -> None:
        self._held.view(np.uint8)[rows, : self.frame.itemsize] = frames

    def digest(self, frames: Frames) -> int:
        """A checksum of an episode's observations, actions and rewards."""
        checksum = zlib.crc32(repr(frames.texts).encode())
        for start in range(0, frames.length, self._size):
            page = self.read(frames, start, min(start + self._size, frames.length))
            for name in self.frame.names or ():  # the bytes between them hold anything
                checksum = zlib.crc32(page[name].tobytes(), checksum)
        return checksum

    def column(self, frames: Frames, key: str, length: int) -> Any:
        """The first `length` values of a key: an array, or for a long episode a view of the file."""
        return _Paged(self, frames, key, length) if frames.pages else frames.tail[key][:length]

    def read(self, frames: Frames, start: int, stop: int) -> Array:
        """Some of an episode's frames."""
        found = np.empty(stop - start, self.frame)
        for place in range(start // self._size, -(-stop // self._size)):
            begin, end = max(start, place * self._size), min(stop, (place + 1) * self._size)
            if place < len(frames.pages):
                self._file.seek((frames.pages[place] * self._size + begin % self._size) * self.frame.itemsize)
                self._file.readinto(found[begin - start : end - start].view(np.uint8).data)
            else:
                paged = len(frames.pages) * self._size
                found[begin - start : end - start] = frames.tail[begin - paged : end - paged]
        return found

    def release(self, frames: Frames) -> None:
        self._free += frames.pages

    def close(self) -> None:
        self._file.close()

    def _pick(self, array: Array, rows: Array) -> Array:
        if array.dtype != object:
            return array[rows]
        tables = map(self._texts.__getitem__, rows.tolist())
        return np.array(
            [table.setdefault(text, len(table)) for table, text in zip(tables, array[rows], strict=True)]
        )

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


class _Paged:
    """One key of an episode that is partly in the spool's file. A slice of it is an array."""

    def __init__(self, spool: Spool, frames: Frames, key: str, length: int) -> None:
        self._spool, self._frames, self._key = spool, frames, key
        self.shape, self.dtype = (length, *spool.frame[key].shape), spool.frame[key].base

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, times: slice) -> Array:
        start, stop, _ = times.indices(len(self))
        values = np.empty((stop - start, *self.shape[1:]), self.dtype)
        most = max(_READ_BYTES // self._spool.frame.itemsize, 1)  # the other keys are read too
        for at in range(0, len(values), most):
            frames = self._spool.read(self._frames, start + at, min(start + at + most, stop))
            values[at : at + most] = frames[self._key]
        return values
