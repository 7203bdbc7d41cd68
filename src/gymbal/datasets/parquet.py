"""Parquet files and PyArrow's columns, read as arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError
from gymbal.datasets.arrow import Column, Table, pyarrow
from gymbal.datasets.files import reading, require_file


def read_batches(path: Path, columns: Sequence[str], rows: int) -> Iterator[Table]:
    """Some columns of a Parquet file, in bounded memory however large its row groups are."""
    pa = pyarrow()
    require_file(path)
    with reading(path, pa.ArrowException), path.open("rb") as source:
        file = pa.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
        present = set(file.schema_arrow.names)
        if missing := [name for name in columns if name not in present]:
            raise FormatError(f"{path} lacks the column {missing[0]!r}")
        yield from file.iter_batches(rows, columns=list(columns), use_threads=False)


def to_array(column: Column, shape: tuple[int, ...], what: str) -> Array:
    """The array `[time, *shape]` of a column of numbers, in lists of any depth. A missing one is NaN."""
    pa, rows = pyarrow(), len(column)
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    while isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        if column.null_count:
            column = column.fill_null(_list_of_nulls(column))
        if not isinstance(column, pa.FixedSizeListArray):
            lengths = np.diff(np.asarray(column.offsets))
            if len(lengths) and lengths.min() < lengths.max():
                raise FormatError(f"{what} has lists of {lengths.min()} and of {lengths.max()} entries")
        column = column.flatten()
    kinds = pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null
    if not any(is_kind(column.type) for is_kind in kinds):
        raise FormatError(f"{what} holds {column.type}, not numbers")
    if len(column) != rows * math.prod(shape):
        raise FormatError(f"{what} has {len(column) // rows} numbers a frame, but its shape is {list(shape)}")
    if column.null_count:
        column = column.cast(pa.float64(), safe=False)
    array: Array = column.to_numpy(zero_copy_only=False).reshape(rows, *shape)
    return array


def _list_of_nulls(lists: Column) -> object:
    """A list as long as these, of missing entries."""
    whole = lists.drop_null()
    length = len(whole[0]) if len(whole) else getattr(lists.type, "list_size", 0)
    return pyarrow().scalar([None] * length, lists.type)
