"""The format in which info goes from shards to their engine.

Columns of numbers travel as bytes, because pickling small arrays would cost more than a cheap step.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias, cast

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.batch.steps import merge_parts

Form: TypeAlias = tuple[np.dtype[Any], tuple[int, ...]] | None
"""The dtype of a column of numbers and the shape of one row, or None for any other column."""
PackedInfo: TypeAlias = tuple[tuple[str, ...], bytes, list[Any]]
"""The names, their pickled Forms, and the columns: bytes for numbers, and any other as it is."""


def pack_info(info: Info) -> PackedInfo | None:
    """The packed info, or None for an empty one."""
    if not info:
        return None
    columns = info.values()
    kinds = tuple(
        [(column.dtype, column.shape) if type(column) is np.ndarray else None for column in columns]
    )
    header, forms = _describe(kinds)
    data = [column.tobytes() if form else column for form, column in zip(forms, columns, strict=False)]
    return tuple(info), header, data


def is_numeric(packed: PackedInfo | None) -> bool:
    """Whether all of its columns are bytes, so that plain pickle can send it."""
    return packed is None or None not in _forms(packed[1])


def join_infos(parts: Sequence[PackedInfo | None], places: Sequence[slice], rows: int) -> Info:
    """One info of `rows` rows from that of each shard. `places` are the shards' rows."""
    if None not in parts:
        names, headers, data = zip(*cast("Sequence[PackedInfo]", parts), strict=False)
        is_uniform = names.count(names[0]) == headers.count(headers[0]) == len(parts)
        if is_uniform and None not in (forms := _forms(headers[0])):
            chunks = map(bytearray().join, zip(*data, strict=False))
            return dict(zip(names[0], map(_numbers, forms, chunks), strict=False))
    placed = [(part, at) for part, at in zip(parts, places, strict=True) if part]
    return merge_parts([(_unpack(*part), slice(0, at.stop - at.start), at) for part, at in placed], rows)


@lru_cache(256)
def _describe(kinds: tuple[Form, ...]) -> tuple[bytes, list[Form]]:
    """The pickled Forms of columns with these dtypes and whole shapes, and the Forms themselves."""
    forms: list[Form] = [None] * len(kinds)
    for index, kind in enumerate(kinds):
        if kind is not None and kind[0].kind in "biufc" and 0 not in kind[1]:
            dtype, shape = kind
            forms[index] = dtype, shape[1:]
    return pickle.dumps(forms), forms


@lru_cache(256)
def _forms(header: bytes) -> list[Form]:
    forms: list[Form] = pickle.loads(header)
    return forms


def _unpack(names: tuple[str, ...], header: bytes, data: list[Any]) -> Info:
    columns = zip(names, _forms(header), data, strict=True)
    return {name: _numbers(form, bytearray(column)) if form else column for name, form, column in columns}


def _numbers(form: Any, data: bytearray) -> Array:
    dtype, shape = form
    flat = np.frombuffer(data, dtype)
    return flat.reshape(-1, *shape) if shape else flat
