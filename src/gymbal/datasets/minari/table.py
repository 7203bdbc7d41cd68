"""`EpisodeTable`: the Arrow or Parquet file of one Minari episode, read a batch of rows at a time."""

from __future__ import annotations

import mmap
import sys
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeAlias

from gymbal.core.errors import FormatError
from gymbal.datasets.arrow import Column, Table, pyarrow
from gymbal.datasets.files import reading, require_file

Place: TypeAlias = tuple[str | int, ...]
"""The path of a key in a stored episode. A number is a place in a Tuple."""


class EpisodeTable(ABC):
    """An episode's file. Only the latest batch of each column is in memory, so read it from start to end."""

    rows: int

    def __init__(self, path: Path) -> None:
        self.path, self._pa = path, pyarrow()
        require_file(path)
        with reading(path, self._pa.ArrowException):
            self._open()

    def column(self, place: Place, start: int, stop: int, batch_rows: int) -> Column:
        """A copy of one or more rows of a key. `batch_rows` are read at once, if the format allows."""
        parts = []
        while start < stop:
            with reading(self.path, self._pa.ArrowException, StopIteration):
                first, batch = self._find_batch(place, start, batch_rows)
            try:
                part = batch[place[0]][start - first : stop - first]
                for name in place[1:]:
                    part = part.field(str(name))
            except (KeyError, AttributeError) as error:
                raise self._lacks(place) from error
            parts.append(self._pa.concat_arrays([part]))  # a slice would keep its whole batch alive
            if not len(part):
                raise FormatError(f"{self.path} is truncated or damaged: it lacks row {start}")
            start += len(part)
        return parts[0] if len(parts) == 1 else self._pa.concat_arrays(parts)

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _open(self) -> None:
        """Open the file, and set `rows`."""

    @abstractmethod
    def _find_batch(self, place: Place, row: int, batch_rows: int) -> tuple[int, Table]:
        """The number of the first row of the batch that has this row of a key, and that batch."""

    def _lacks(self, place: Place) -> FormatError:
        return FormatError(f"{self.path}: {_dotted(place)} is missing")


class ParquetTable(EpisodeTable):
    """An episode in Parquet, which gives each key alone, but only from its start on."""

    def close(self) -> None:
        self._cursors.clear()
        self._source.close()

    def _open(self) -> None:
        self._cursors: dict[Place, tuple[Iterator[Table], int, Table]] = {}
        """For each key, its later batches, the first row of its latest batch, and that batch."""
        self._source = self.path.open("rb")
        try:
            self._metadata = self._pa.parquet.read_metadata(self._source)
        except BaseException:
            self.close()
            raise
        self.rows = self._metadata.num_rows

    def _find_batch(self, place: Place, row: int, batch_rows: int) -> tuple[int, Table]:
        cursor = self._cursors.pop(place, None)  # an error leaves none
        if cursor is None or row < cursor[1]:
            # Each key has its own reader, since all of a reader's iterators share one size of batch.
            file = self._pa.parquet.ParquetFile(
                self._source, metadata=self._metadata, buffer_size=2**20, pre_buffer=False
            )
            cursor = file.iter_batches(batch_rows, columns=[_dotted(place)], use_threads=False), 0, ()
        batches, first, batch = cursor
        while first + len(batch) <= row:
            first, batch = first + len(batch), next(batches)
            batch.validate(full=True)
        self._cursors[place] = batches, first, batch
        return first, batch


class ArrowTable(EpisodeTable):
    """An episode in Arrow, which is mapped into memory. A compressed batch is unpacked whole."""

    def column(self, place: Place, start: int, stop: int, batch_rows: int) -> Column:
        column = super().column(place, start, stop, batch_rows)
        if sys.platform != "win32":  # the pages that were read would count as this process's memory
            self._mapped.madvise(mmap.MADV_DONTNEED)
        return column

    def close(self) -> None:
        """The map is closed with the last array that points into it."""

    def _open(self) -> None:
        with self.path.open("rb") as file:
            self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        reader = self._open_reader([])
        self._names: list[str] = reader.schema.names
        self._latest: dict[str | int, tuple[int, Table]] = {}
        """For each column, the number of its latest batch, and that batch."""
        if reader.num_record_batches == 1:
            batches = [reader.get_batch(0)]
            batches[0].validate(full=True)
            self._latest = dict.fromkeys(self._names, (0, batches[0]))
        else:  # a batch is counted by unpacking it, so a small column is taken
            reader = self._open_reader([self._find_field(("rewards",))])
            batches = [reader.get_batch(number) for number in range(reader.num_record_batches)]
        self._edges = [0, *accumulate(map(len, batches))]
        self.rows = self._edges[-1]

    def _find_batch(self, place: Place, row: int, batch_rows: int) -> tuple[int, Table]:
        number = bisect_right(self._edges, row) - 1
        held, batch = self._latest.get(place[0], (None, None))
        if held != number:
            batch = self._open_reader([self._find_field(place)]).get_batch(number)
            batch.validate(full=True)
            self._latest[place[0]] = number, batch
        return self._edges[number], batch

    def _find_field(self, place: Place) -> int:
        if place[0] not in self._names:
            raise self._lacks(place)
        return self._names.index(str(place[0]))

    def _open_reader(self, fields: list[int]) -> Any:
        """A reader of the columns with these numbers, or of all for none."""
        options = self._pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
        return self._pa.ipc.open_file(self._pa.py_buffer(self._mapped), options=options)


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))
