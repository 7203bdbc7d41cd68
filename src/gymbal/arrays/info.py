"""Info as columns: name -> `[rows, ...]` array or a dict of the same kind, and `"_name"` for presence.

No value is lost. Numbers of one shape share the dtype that holds them all, and anything else makes an
array of objects. Absent entries are 0, or None among objects.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import chain
from operator import or_
from typing import Any, TypeAlias

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array, Tensor, copy, is_numpy, namespace, to_device_of, to_host
from gymbal.arrays.masks import may_have_any, select
from gymbal.arrays.tree import map_tree
from gymbal.core.errors import SimulatorError

Info: TypeAlias = dict[str, Any]

_NUMBERS = (int, float, np.number, np.bool_)
_FLOATS = {float, np.float32, np.float64}
_EXACT_IN_FLOAT64 = 2**53


def batch_info(infos: Sequence[Mapping[str, Any]], at: Sequence[int], rows: int) -> Info:
    """Columns of `rows` rows, from one plain dict for each of the ascending rows `at`."""
    batched: Info = {}
    names = dict.fromkeys(chain.from_iterable(infos))
    given = _mask(at, rows)
    for name in names:
        try:
            values, present = [info[name] for info in infos], at
        except KeyError:
            values = [info[name] for info in infos if name in info]
            present = [row for row, info in zip(at, infos, strict=True) if name in info]
        if f"_{name}" in names:
            problem = f"info has both {name!r} and '_{name}', which is the name of its presence mask"
            raise SimulatorError(problem, present[0])
        batched[name] = _column(values, present, rows)
        batched[f"_{name}"] = given.copy() if present is at else _mask(present, rows)
    return batched


def merge_info(parts: Sequence[tuple[Info, Array | slice, Array | slice]], rows: int) -> Info:
    """Merge batched infos into one of `rows` rows.

    Each part is `(info, its rows to take, the rows they go to)`, and later parts win. The result is what
    `batch_info` would have given for the same values.
    """
    columns: dict[str, list[tuple[Any, Array, Array]]] = {}
    for info, take, put in parts:
        targets = np.arange(rows)[put]
        sources = np.arange(take.start, take.stop) if isinstance(take, slice) else take
        for name, column in info_columns(info):
            present = np.asarray(info[f"_{name}"])[sources] if f"_{name}" in info else slice(None)
            if len(targets[present]):
                columns.setdefault(name, []).append((column, sources[present], targets[present]))
    merged: Info = {}
    for name, pieces in columns.items():
        merged[name] = _merge_column(pieces, rows)
        merged[f"_{name}"] = mask = np.zeros(rows, bool)
        for _, _, targets in pieces:
            mask[targets] = True
    return merged


def overlay_info(earlier: Info, later: Info, rows: Array) -> Info:
    """The info `later` in the mask `rows`, and `earlier` elsewhere. `later` must have no other rows."""
    return merge_masked_info([(earlier, ~rows), (later, rows)]) if earlier else later


def merge_masked_info(parts: Sequence[tuple[Mapping[str, Any], Tensor]]) -> Info:
    """Merge infos of one batch, each in the rows of its mask, in any array library. Later parts win.

    Of an entry without rows, as a user's Env may give, the last is kept.
    """
    columns: dict[str, list[tuple[Any, Tensor]]] = {}
    for info, rows in parts:
        for name, column in info_columns(info):
            present = rows & to_device_of(info[f"_{name}"], rows) if f"_{name}" in info else copy(rows)
            if may_have_any(present):
                columns.setdefault(name, []).append((column, present))
    merged: Info = {}
    for name, pieces in columns.items():
        latest, present = pieces[-1]
        if has_rows(latest, len(present)):
            merged[name], merged[f"_{name}"] = (
                _merge_masked_column(pieces),
                reduce(or_, (mask for _, mask in pieces)),
            )
        else:
            merged[name] = latest
    return merged


def has_rows(entry: Any, rows: int) -> bool:
    """Whether an entry of info is an array `[rows, ...]`, or a dict of such."""
    if isinstance(entry, Mapping):
        return all(has_rows(part, rows) for part in entry.values())
    return tuple(getattr(entry, "shape", ())[:1]) == (rows,)


def _merge_masked_column(pieces: list[tuple[Any, Tensor]]) -> Any:
    columns = [column for column, _ in pieces]
    if all(isinstance(column, Mapping) for column in columns):
        return merge_masked_info(pieces)
    if not any(isinstance(column, Mapping) for column in columns):
        merged = columns[0]
        # NumPy has objects for values that no dtype holds. On a device, the library promotes.
        forms = {(x.shape, x.dtype if is_numpy(x) else None) for x in columns}
        if len(forms) == 1 and not (is_numpy(merged) and merged.dtype.kind not in "biuf"):
            merged = namespace(merged).zeros_like(merged)
            for column, rows in pieces:
                merged = select(rows, column, merged)
            return merged
    on_host = [
        (map_tree(to_host, column), at := np.flatnonzero(to_host(rows)), at) for column, rows in pieces
    ]
    return _merge_column(on_host, len(pieces[0][1]))


def split_info(info: Info, rows: int) -> list[dict[str, Any]]:
    """One new plain dict for each row: the inverse of `batch_info`."""
    split: list[dict[str, Any]] = [{} for _ in range(rows)]
    for name, column in info_columns(info):
        values = split_info(dict(column), rows) if isinstance(column, Mapping) else column
        for row in np.flatnonzero(info[f"_{name}"]).tolist() if f"_{name}" in info else range(rows):
            split[row][name] = values[row]
    return split


def info_columns(info: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The names and columns of `info`, without the presence masks."""
    masks = {f"_{name}" for name in info}
    return [(name, column) for name, column in info.items() if name not in masks]


def _merge_column(pieces: list[tuple[Any, Array, Array]], rows: int) -> Any:
    if all(isinstance(column, Mapping) for column, _, _ in pieces):
        return merge_info(pieces, rows)
    if not any(isinstance(column, Mapping) for column, _, _ in pieces):
        arrays = [np.asarray(column) for column, _, _ in pieces]
        if len({(array.dtype, array.shape[1:]) for array in arrays}) == 1:
            merged = _spread(arrays[0][:0], [], rows)
            for array, (_, sources, targets) in zip(arrays, pieces, strict=True):
                merged[targets] = array[sources]
            return merged
    by_row = {
        target: _entry(column, source)
        for column, sources, targets in pieces
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True)
    }
    present = sorted(by_row)
    return _column([by_row[row] for row in present], present, rows)


def _entry(column: Any, row: int) -> Any:
    if not isinstance(column, Mapping):
        return column[row]
    return {
        name: _entry(part, row)
        for name, part in info_columns(column)
        if f"_{name}" not in column or column[f"_{name}"][row]
    }


def _column(values: list[Any], at: Sequence[int], rows: int) -> Any:
    kinds = set(map(type, values))
    if kinds <= _FLOATS:  # the common case, and the quick one
        return _spread(np.array(values), at, rows)
    if all(issubclass(kind, Mapping) for kind in kinds):
        return batch_info(values, at, rows)
    if all(issubclass(kind, (*_NUMBERS, np.ndarray, list, tuple)) for kind in kinds):
        array = _numbers(values, kinds)
        if array is not None:
            return _spread(array, at, rows)
    objects = np.full(rows, None, object)
    for row, value in zip(at, values, strict=True):
        # A list of numbers becomes an array here too, or its type would depend on the other rows.
        alone = _numbers([value], {type(value)}) if isinstance(value, list | tuple) else None
        objects[row] = copy_containers(value) if alone is None else alone[0]
    return objects


def _numbers(values: list[Any], kinds: set[type]) -> Array | None:
    """One numeric array that holds every value exactly, if there is one."""
    try:
        array = np.array(values)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype.kind not in "biufc" or (not array.size and kinds != {np.ndarray}):  # [] may await words
        return None
    if int in kinds and array.dtype == int:  # under NumPy 1 on Windows, that is int32
        return array.astype(np.int64, copy=False)
    may_round = array.dtype.kind in "fc" and not all(issubclass(kind, float | np.floating) for kind in kinds)
    if may_round and np.count_nonzero(large := np.abs(array) >= _EXACT_IN_FLOAT64):
        exact = np.array(values, object)[large]
        if any(isinstance(x, int | np.integer) and int(x) != float(x) for x in exact):
            return None
    return array


def _mask(at: Sequence[int], rows: int) -> Array:
    return _spread(np.array([True] * len(at), bool), at, rows)


def _spread(array: Array, at: Sequence[int], rows: int) -> Array:
    if len(at) == rows:
        return array
    spread = np.full((rows, *array.shape[1:]), None if array.dtype == object else 0, array.dtype)
    spread[list(at)] = array
    return spread
