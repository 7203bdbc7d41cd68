"""`world` and the `primitives` in plain Python, for NUMBA_DISABLE_JIT=1."""

from __future__ import annotations

import math
import reprlib
from functools import reduce
from numbers import Integral, Real
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.batch.layout import Leaf
from gymbal.compiled.codegen.primitives import OUTCOME, demand_nothing, demand_numbers, nan_in
from gymbal.compiled.codegen.world import cannot_hold, cannot_replace
from gymbal.compiled.generator import GENERATOR, METHODS, PlainGenerator
from gymbal.compiled.layouts import WHOLE, leaf_paths
from gymbal.compiled.outputs import column_starts, columns_of
from gymbal.core.errors import SimulatorError, unknown


class _SmallIntegers(np.ndarray[Any, Any]):
    """An array whose elements are read as ints, so that their sums do not wrap."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return part.item() if isinstance(part, np.generic) and _is_small_integer(part) else part

    def __array_wrap__(self, array: Any, *_: Any) -> Any:
        return array.view(type(self)) if array.ndim else array[()]


class _Action(tuple[Any, ...]):
    """A tuple of numbers, which is an array in arithmetic with one number."""

    def __neg__(self) -> Array:
        return -np.array(self)


def _with_number(name: str) -> Any:
    def operate(self: _Action, other: Any) -> Any:
        if isinstance(other, Real | np.bool_) and not ("mul" in name and isinstance(other, Integral)):
            return getattr(np.array(self), name)(other)
        if isinstance(other, np.ndarray) or not hasattr(tuple, name):
            return NotImplemented
        return getattr(tuple, name)(self, other)

    return operate


for _name in (f"__{side}{op}__" for side in ("", "r") for op in ("add", "sub", "mul", "truediv", "pow")):
    setattr(_Action, _name, _with_number(_name))


class PlainRecord:
    """The fields of a structured array of shape (), as attributes. `title` is what errors call it."""

    _title: str
    _record: Array

    def __init__(self, title: str, record: Array) -> None:
        vars(self).update(_title=title, _record=record)

    def __dir__(self) -> list[str]:
        return [name for name in self._record.dtype.names or () if name[0] != "_"]

    def __repr__(self) -> str:
        return f"{self._title}({', '.join(f'{name}={getattr(self, name)!r}' for name in dir(self))})"

    def __getattr__(self, name: str) -> Any:
        field = self._field(name)
        if field.dtype.names is not None:
            return PlainRecord("out" if name == "observation" else f"{self._title}.{name}", field)
        if not field.ndim:
            return field.item()
        return field.view(_SmallIntegers) if _is_small_integer(field) else field

    def __setattr__(self, name: str, value: Any) -> None:
        field, title = self._field(name), f"{self._title}.{name}"
        if not field.ndim and field.dtype.names is None:
            _put_number(field, value, title)
        elif getattr(value, "__array_interface__", None) != field.__array_interface__:  # as it is after `+=`
            raise TypeError(cannot_replace(title))

    def _field(self, name: str) -> Array:
        if name not in (self._record.dtype.names or ()):
            raise AttributeError(str(unknown(f"attribute of {self._title}", name, dir(self))))
        return self._record[name]


class PlainWorld(PlainRecord):
    """A world whose memory is `words`."""

    _bytes: Array
    _generator: PlainGenerator

    def __init__(self, words: Array, dtype: np.dtype[Any]) -> None:
        super().__init__("world", np.ndarray((), dtype, words))
        generator = PlainGenerator(words.view(np.uint64)[: len(GENERATOR)])
        vars(self).update(_bytes=words.view(np.uint8), _generator=generator)

    def __getattr__(self, name: str) -> Any:
        is_draw = name in METHODS and name not in (self._record.dtype.names or ())
        return getattr(self._generator, name) if is_draw else super().__getattr__(name)


def pointer(array: Array) -> Array:
    return array.reshape(-1)


def world_at(kind: Any, table: Array, tile: int, lane: int) -> PlainWorld:
    words = kind.dtype.itemsize // 8
    return PlainWorld(table[tile * words : (tile + 1) * words], kind.dtype)


def row_at(world: PlainWorld, index: int) -> PlainRecord:
    return PlainRecord("row", world._record["_rows"][index, ...])


def action_at(kind: Any, actions: Array, row: int) -> Any:
    is_tuple, number = hasattr(kind, "count"), float if actions.dtype.kind == "f" else int
    return _Action(map(number, actions.reshape(-1, kind.count)[row])) if is_tuple else number(actions[row])


def put_obs(observation: PlainRecord, given: Any) -> None:
    cells = observation._record[WHOLE].reshape(-1)
    for index, value in enumerate(_numbers(given, len(cells), demand_numbers(len(cells)))):
        _put_number(cells[index, ...], value, "the observation")


def put_outcome(world: PlainWorld, outcome: Any) -> None:
    reward, terminated = _numbers(outcome, 2, OUTCOME)
    if isinstance(reward, bool | np.bool_) and isinstance(terminated, float | np.floating):
        raise TypeError(f"{OUTCOME}, not {outcome}: swap them")
    world._reward[0], world._terminated[0] = reward, terminated


def require_none(result: Any, role: str) -> None:
    if result is not None:
        raise TypeError(f"{demand_nothing(role)}, not {reprlib.repr(result)}")


def require_no_nan(observation: PlainRecord) -> None:
    for path in leaf_paths(observation._record.dtype):
        if np.isnan(reduce(lambda record, name: record[name], path, observation._record)).any():
            raise SimulatorError(nan_in(path))


def clear(record: PlainRecord) -> None:
    record._record[...] = np.zeros((), record._record.dtype)


def copy_record(target: PlainRecord, source: PlainRecord) -> None:
    target._record[...] = source._record


def copy_info(info: PlainRecord, world: PlainWorld, agent: int) -> None:
    for name in info._record.dtype.names or ():
        target, source = info._record[name], world._record[name]
        target[...] = source if source.shape == target.shape else source[agent]


def publish(world: PlainWorld, index: int, num_envs: int, *blocks: Array) -> None:
    for block, columns in zip(blocks, columns_of(world._record.dtype)[:2], strict=True):
        for (dtype, offset, count, stride), start in zip(
            columns, column_starts(columns, num_envs), strict=False
        ):
            for entry in range(count):
                target = block[start + (index * count + entry) * dtype.itemsize :]
                target[: dtype.itemsize] = world._bytes[offset + entry * stride :][: dtype.itemsize]


def _is_small_integer(values: Any) -> bool:
    return bool(values.dtype.kind in "iu" and values.itemsize < 8)


def _is_number(value: Any) -> bool:
    return isinstance(value[()] if isinstance(value, np.ndarray) else value, Real | np.bool_)


def _numbers(given: Any, count: int, demand: str) -> tuple[Any, ...]:
    values = given if isinstance(given, tuple) else (given,)
    if len(values) != count or not all(map(_is_number, values)):
        raise TypeError(f"{demand}, not {reprlib.repr(given)}")
    return values


def _put_number(cell: Array, value: Any, name: str) -> None:
    if not _is_number(value):
        raise TypeError(f"{name} holds one number, not {reprlib.repr(value)}")
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    low, high = Leaf(name, (), None, (), cell.dtype).limits
    fits = (
        not high < abs(value) < math.inf
        if cell.dtype.kind == "f"
        else low <= value <= high and value % 1 == 0
    )
    if not fits:
        raise ValueError(f"{cannot_hold(name, cell.dtype)}: {value}")
    cell[...] = value
