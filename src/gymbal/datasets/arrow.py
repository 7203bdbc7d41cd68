"""Conversions between PyArrow's columns and arrays of shape `[time, ...]`."""

from __future__ import annotations

# PyArrow imports this at its first array. That may be in a flush at the exit, when Python refuses the import.
import concurrent.futures.thread  # noqa: F401
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import import_extra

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
