"""Conversions between PyArrow's columns and arrays of shape `[time, ...]`."""

from __future__ import annotations

# PyArrow imports this at its first array. That may be in a flush at the exit, when Python refuses the import.
import concurrent.futures.thread  # noqa: F401
import math
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError, import_extra
from gymbal.datasets.decoding import as_objects

# PyArrow is optional, and has no types.
Table: TypeAlias = Any
Column: TypeAlias = Any


@cache
def pyarrow() -> ModuleType:
    import_extra("pyarrow.parquet", "datasets")
    return import_extra("pyarrow", "datasets")


def to_column(array: Array) -> Column:
    """A column of numbers for `[time]`, of fixed-size lists for `[time, n]`, or of nested lists for more."""
    pa = pyarrow()
    column = pa.array(array.ravel())
    if array.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(column, array.shape[1])
    for side in array.shape[:0:-1]:
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, side, dtype=np.int32), column)
    return column


def to_bytes(column: Column, what: str) -> Array:
    """The bytes `[time]` of a column of texts or of files. A missing one is empty."""
    pa = pyarrow()
    try:
        column = column.field("bytes") if pa.types.is_struct(column.type) else column
        return as_objects([each or b"" for each in column.cast(pa.large_binary()).to_pylist()])
    except (KeyError, pa.ArrowException) as error:
        raise FormatError(f"{what} holds {column.type}, not texts or pictures") from error


def to_integers(column: Column, what: str) -> Array:
    numbers = to_array(column, (), what)
    if not np.isfinite(numbers).all():
        raise FormatError(f"{what} has a missing value")
    return numbers.astype(np.int64)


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
