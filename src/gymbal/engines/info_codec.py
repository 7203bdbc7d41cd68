"""The format in which info goes from shards to their engine.

Columns of numbers travel as bytes, because pickling small arrays would cost more than a cheap step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.info import merge_info
from gymbal.core.step import MOVE_REWARD, Info

Form: TypeAlias = tuple[str, tuple[int, ...]]
"""The dtype of a column of numbers, and the shape of one row."""
PackedInfo: TypeAlias = tuple[dict[str, Form | None], list[Any]]
"""The Form of each column, and its bytes. Any other column has no Form, and travels as it is."""

_NUMERIC = {np.dtype(code): np.dtype(code).str for code in "?bBhHiIlLqQefdFD"}


def pack_info(info: Info) -> PackedInfo | None:
    """The packed info, or None for an empty one."""
    if not info:
        return None
    forms: dict[str, Form | None] = {}
    data: list[Any] = []
    for name, column in info.items():
        if type(column) is np.ndarray and column.size and (dtype := _NUMERIC.get(column.dtype)):
            forms[name] = dtype, column.shape[1:]
            data.append(column.tobytes())
        else:
            forms[name] = None
            data.append(column)
    return forms, data


def is_numeric(packed: PackedInfo | None) -> bool:
    return packed is None or None not in packed[0].values()


def join_infos(parts: Sequence[PackedInfo | None], places: Sequence[slice], rows: int) -> Info:
    """One info of `rows` rows from that of each shard. `places` are the shards' rows."""
    given = [part for part in parts if part]
    if not given:
        return {}
    forms, data = zip(*given, strict=True)
    is_uniform = forms.count(forms[0]) == len(parts) and len(set(map(tuple, forms))) == 1
    if is_uniform and is_numeric(given[0]):
        columns = zip(forms[0].items(), zip(*data, strict=True), strict=True)
        return {name: _numbers(form, chunks) for (name, form), chunks in columns}
    placed = [(part, at) for part, at in zip(parts, places, strict=True) if part]
    return merge_parts([(_unpack(part), slice(0, at.stop - at.start), at) for part, at in placed], rows)


def merge_parts(parts: Sequence[tuple[Info, Array | slice, Array | slice]], rows: int) -> Info:
    """`merge_info` for the parts of one Step. A game's move reward is there for all rows, idle ones too."""
    info = merge_info(parts, rows)
    if f"_{MOVE_REWARD}" in info:
        info[f"_{MOVE_REWARD}"].fill(True)
    return info


def _unpack(packed: PackedInfo) -> Info:
    forms, data = packed
    columns = zip(forms.items(), data, strict=True)
    return {name: _numbers(form, [column]) if form else column for (name, form), column in columns}


def _numbers(form: Form, chunks: Sequence[bytes]) -> Array:
    dtype, shape = form
    flat = np.frombuffer(bytearray().join(chunks), dtype)
    return flat.reshape(-1, *shape) if shape else flat
