"""Info on its way from the shards to the engine. Pickling small arrays would cost more than a cheap step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gymbal.batch.packed_info import Sheet, from_sheet
from gymbal.core.info import merge_info
from gymbal.core.step import Info

Packed: TypeAlias = tuple[dict[str, Any], list[Any]]
"""The form of each column, and its data: bytes for numbers, else the column itself."""


def pack_info(info: Info) -> Packed | None:
    if not info:
        return None
    forms: dict[str, Any] = {}
    data: list[Any] = []
    for name, column in info.items():
        is_numbers = type(column) is np.ndarray and column.dtype.kind in "biufc" and column.size > 0
        forms[name] = (column.dtype.str, (-1, *column.shape[1:])) if is_numbers else None
        data.append(column.tobytes() if is_numbers else column)
    return forms, data


def join_sheets(parts: Sequence[Any]) -> Sheet | None:
    """One sheet, if each shard gave one of the same form."""
    head = parts[0]
    for part in parts:
        if not (is_sheet(part) and part[:2] == head[:2]):
            return None
    return head[0], head[1], b"".join([part[2] for part in parts])


def join_infos(given: Sequence[Any], places: Sequence[slice], rows: int) -> Info:
    """One info from each shard's Packed, Sheet or None. `places` are the shards' rows."""
    if not any(given):
        return {}
    parts = [pack_info(from_sheet(*part)) if is_sheet(part) else part for part in given]
    held = [(part, place) for part, place in zip(parts, places, strict=True) if part]
    forms = list(held[0][0][0].items())
    if all(form for _, form in forms) and all(part and list(part[0].items()) == forms for part in parts):
        columns = zip(*(data for (_, data), _ in held), strict=True)
        return {name: _numbers(form, chunks) for (name, form), chunks in zip(forms, columns, strict=True)}
    return merge_info([(_unpack(*part), slice(0, at.stop - at.start), at) for part, at in held], rows)


def is_sheet(part: Any) -> bool:
    return part is not None and type(part[0]) is tuple


def _unpack(forms: Mapping[str, Any], data: list[Any]) -> Info:
    columns = zip(forms.items(), data, strict=True)
    return {name: _numbers(form, [column]) if form else column for (name, form), column in columns}


def _numbers(form: tuple[str, tuple[int, ...]], chunks: Sequence[bytes]) -> Any:
    dtype, shape = form
    flat = np.frombuffer(bytearray().join(chunks), dtype)
    return flat if len(shape) == 1 else flat.reshape(shape)
