"""`ParquetFile`: the rows of a Parquet file, read in batches."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from gymbal.core.errors import FormatError
from gymbal.datasets.arrow import Table, pyarrow
from gymbal.datasets.files import reading, require_file
from gymbal.transforms.samples import Sample

BATCH = 2**19
"""About so many numbers are read at once."""


@dataclass
class _Cursor:
    """The batches of a row group, and the arrays of the latest: the rows from `begin` to `end`."""

    columns: tuple[str, ...]
    group: int
    batches: Iterator[Table]
    begin: int
    end: int
    arrays: Sample


class ParquetFile:
    """An open Parquet file, read in bounded memory however large its row groups are."""

    def __init__(self, path: Path) -> None:
        self.path, self._pa = path, pyarrow()
        self._cursor: _Cursor | None = None
        require_file(path)
        with reading(path, self._pa.ArrowException):
            self._source = path.open("rb")
            try:
                self._file = self._pa.parquet.ParquetFile(self._source, buffer_size=2**20, pre_buffer=False)
                self.names = set(self._file.schema_arrow.names)
            except BaseException:
                self.close()
                raise
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self.edges = [0, *accumulate(group.num_rows for group in groups)]
        """The first row of each row group, and then the number of rows."""

    def group_of(self, row: int) -> int:
        return bisect_right(self.edges, row) - 1

    def read_whole(self, columns: Collection[str]) -> Table:
        self._require(columns)
        with reading(self.path, self._pa.ArrowException):
            return self._file.read(list(columns), use_threads=False)

    def read_batches(
        self, columns: Collection[str], rows: int, groups: list[int] | None = None
    ) -> Iterator[Table]:
        self._require(columns)
        with reading(self.path, self._pa.ArrowException):
            yield from self._file.iter_batches(rows, groups, list(columns), use_threads=False)

    def read_rows(
        self, start: int, stop: int, columns: tuple[str, ...], rows: int, convert: Callable[[Table], Sample]
    ) -> tuple[Sample, int]:
        """The arrays of some rows from `start` on, and the row after them. Reading on from there is cheap.

        Batches of `rows` rows go through `convert`, which must be the same for the same `columns`.
        """
        group, cursor, self._cursor = self.group_of(start), self._cursor, None  # an error leaves none
        if cursor is None or (cursor.columns, cursor.group) != (columns, group) or start < cursor.begin:
            first = self.edges[group]
            cursor = _Cursor(columns, group, self.read_batches(columns, rows, [group]), first, first, {})
        while cursor.end <= start:
            if (batch := next(cursor.batches, None)) is None:
                raise FormatError(f"{self.path} is truncated or damaged: it lacks row {start}")
            cursor.begin, cursor.end = cursor.end, cursor.end + len(batch)
            cursor.arrays = convert(batch) if cursor.end > start else {}
        self._cursor, stop = cursor, min(stop, cursor.end)
        return {
            name: x[start - cursor.begin : stop - cursor.begin] for name, x in cursor.arrays.items()
        }, stop

    def close(self) -> None:
        self._cursor = None
        self._source.close()

    def _require(self, columns: Collection[str]) -> None:
        if missing := [name for name in columns if name not in self.names]:
            raise FormatError(f"{self.path} lacks the column {missing[0]!r}")
