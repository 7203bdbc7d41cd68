"""`FrameCache`: the episodes of a dataset in a form that gives any frame with one read."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets.decoding import as_objects
from gymbal.datasets.scratch import NoRoomError, Scratch
from gymbal.datasets.selection import Selection
from gymbal.datasets.source import OBJECTS, Feature
from gymbal.transforms.samples import Sample

_MOST_INLINE_BYTES = 4096
_EXTENT = np.dtype((np.int64, 2))
"""The offset and size of a frame's bytes."""
_UNCOPIED = 1
"""In place of an offset: the episode is read from the dataset's own files."""


class FrameCache:
    """Copies an episode to a temporary file when it is first read, as one record for each frame.

    Parquet and Arrow give a frame only with thousands of others, and memory would not hold them all. A record
    has the frame's numbers, its place in each video, and the extent of each picture's bytes in the same file.
    An episode for which the file has no room is read from the dataset each time, which is slow.
    """

    def __init__(self, selection: Selection, keys: Collection[str]) -> None:
        self._selection, self._keys = selection, list(keys)
        self._scratch = Scratch(len(selection.numbers))
        """Its slots hold the offset of each episode's records."""
        self._offsets: dict[int, int] = {}
        self._apart = [{key for key in keys if _is_apart(each.features[key])} for each in selection.sources]
        self._dtypes = [
            np.dtype([(key, _EXTENT if key in apart else _stored(source.features[key])) for key in keys])
            for source, apart in zip(selection.sources, self._apart, strict=True)
        ]
        self._owners: list[int] = selection.owners.tolist()
        places = zip(self._owners, selection.positions.tolist(), strict=True)
        self._indices = {place: index for index, place in enumerate(places)}
        self.plain = {key for key in keys if not any(key in apart for apart in self._apart)}
        """The keys whose values are in the records as they are."""
        self.plain -= {
            key for each in selection.sources for key in keys if each.features[key].encoded is not None
        }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_offsets": {}}  # a copy's file may be a new one

    def read(self, index: int, start: int, stop: int) -> Array | Sample:
        """The entries `[time, ...]` of some frames of an episode, by key."""
        dtype = self._dtypes[self._owners[index]]
        offset = self._offsets.get(index) or self._find(index)
        if offset == _UNCOPIED:
            return self._selection.read_encoded(index, self._keys, start, stop)
        data = self._scratch.read(offset + start * dtype.itemsize, (stop - start) * dtype.itemsize)
        return np.frombuffer(data, dtype)

    def decode(self, index: int, key: str, entries: Array) -> Array:
        """The frames `[time, ...]` for a key's entries in some records."""
        owner = self._owners[index]
        feature = self._selection.sources[owner].features[key]
        if key in self._apart[owner] and self._offsets[index] != _UNCOPIED:
            parts = [self._scratch.read(*extent) for extent in entries.tolist()]
            if feature.encoded is None:
                return np.frombuffer(bytearray().join(parts), feature.dtype).reshape(-1, *feature.shape)
            entries = as_objects(parts)
        return entries.copy() if feature.encoded is None else self._selection.decode(index, key, entries)

    def _find(self, index: int) -> int:
        """The offset of an episode's records, which are written now unless some process has done so."""
        source, position = self._selection.locate(index)
        if not self._scratch[index]:
            with suppress(FormatError):
                for neighbour in source.neighbours(position):
                    if (other := self._indices.get((self._owners[index], neighbour))) is not None:
                        self._fill(other)
        if (offset := self._fill(index)) == _UNCOPIED:
            numbers = [key for key in self._keys if source.features[key].encoded is None]
            for _ in self._selection.read_pieces(index, numbers):
                pass  # a NaN anywhere spoils each frame
        self._offsets[index] = offset
        return offset

    def _fill(self, index: int) -> int:
        with self._scratch.locked(index):
            if not self._scratch[index]:
                try:
                    self._scratch[index] = self._write(index)
                except FormatError:  # it is raised again when that episode is read
                    self._scratch[index] = _UNCOPIED
                except NoRoomError:
                    self._scratch[index] = _UNCOPIED
                    warnings.warn(
                        "a Dataset reads some episodes slowly, since the temporary folder is small or in "
                        "memory: set TMPDIR to a folder on a disk with room",
                        stacklevel=1,
                    )
            return self._scratch[index]

    def _write(self, index: int) -> int:
        dtype, apart = self._dtypes[self._owners[index]], self._apart[self._owners[index]]
        start = offset = 0
        for piece in self._selection.read_pieces(index, self._keys):
            if not start:  # a wrong length in the metadata has been found by now
                start = offset = self._scratch.allocate(int(self._selection.lengths[index]) * dtype.itemsize)
            records = np.empty(len(piece[self._keys[0]]), dtype)
            for key, x in piece.items():
                records[key] = self._write_apart(x) if key in apart else x
            self._scratch.write(offset, records.tobytes())
            offset += records.nbytes
        return start

    def _write_apart(self, frames: Array) -> Array:
        """Write each frame's bytes, and return their extents."""
        parts = frames.tolist() if frames.dtype == OBJECTS else [frame.tobytes() for frame in frames]
        sizes = np.array(list(map(len, parts)))
        offset = self._scratch.allocate(int(sizes.sum()))
        self._scratch.write(offset, b"".join(parts))
        return np.stack([offset + sizes.cumsum() - sizes, sizes], axis=1)


def _is_apart(feature: Feature) -> bool:
    """Whether a feature lies outside the records. A chunk reads many records, but one large array."""
    if feature.encoded is not None:
        return feature.encoded == OBJECTS
    return math.prod(feature.shape) * feature.dtype.itemsize > _MOST_INLINE_BYTES


def _stored(feature: Feature) -> np.dtype[Any]:
    return np.dtype((feature.dtype, feature.shape)) if feature.encoded is None else feature.encoded
