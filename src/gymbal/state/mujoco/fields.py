"""The numbers and arrays in one of MuJoCo's structs, read and written together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from itertools import groupby, repeat
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gymbal.arrays.backend import Array
from gymbal.core.errors import SnapshotError
from gymbal.state.native import Write

_DERIVED = ("signature", "narena", "njmax", "nconmax")
"""Numbers that can be set, but only describe the memory and origin of one model."""
_ALIGNMENT = 64
"""MuJoCo begins each array at a multiple of this, so a smaller gap holds no other."""
_PATHS: dict[type, tuple[list[str], list[str]]] = {}


class Fields:
    """The writable fields of `struct` and of the structs in it. It holds views, and not the struct."""

    def __init__(self, struct: Any, skip: Callable[[str, Array], bool] = lambda name, array: False) -> None:
        if type(struct) not in _PATHS:
            found = list(_walk(struct, ""))
            numbers = [path for path, value in found if not isinstance(value, np.ndarray)]
            _PATHS[type(struct)] = numbers, [path for path, value in found if isinstance(value, np.ndarray)]
        self._numbers, paths = _PATHS[type(struct)]
        self._groups = _by_struct(tuple(self._numbers))
        self.arrays = arrays_of(struct, paths)
        self._spans = _spans({name: array for name, array in self.arrays.items() if not skip(name, array)})

    def read(self, struct: Any) -> Array:
        """The bytes of all numbers, and of the arrays that are not skipped."""
        numbers = np.array(self._read_numbers(struct), np.float64)
        return np.concatenate([numbers.view(np.uint8), *self._spans])

    def prepare(self, struct: Any, saved: Array) -> Write:
        """Check what `read` gave, and return the function that writes it."""
        if len(saved) != 8 * len(self._numbers) + sum(map(len, self._spans)):
            raise SnapshotError(f"is an {type(struct).__name__} with other fields than the saved one")
        return partial(self._write, struct, saved)

    def _read_numbers(self, struct: Any) -> list[Any]:
        numbers: list[Any] = []
        for outer, names in self._groups:
            numbers += map(getattr, repeat(_inner(struct, outer)), names)
        return numbers

    def _write(self, struct: Any, saved: Array) -> None:
        if self.read(struct).tobytes() == saved.tobytes():
            return
        end = 8 * len(self._numbers)
        numbers = np.frombuffer(saved[:end].tobytes()).tolist()
        for path, old, new in zip(self._numbers, self._read_numbers(struct), numbers, strict=True):
            if old != new:
                outer, _, name = path.rpartition(".")
                setattr(_inner(struct, outer), name, type(old)(new))
        for span in self._spans:
            start, end = end, end + len(span)
            span[:] = saved[start:end]


def arrays_of(struct: Any, paths: Collection[str]) -> dict[str, Array]:
    """The arrays at `paths` that are not empty."""
    return {path: array for path in paths if (array := attrgetter(path)(struct)).size}


@cache
def _by_struct(paths: tuple[str, ...]) -> list[tuple[str, list[str]]]:
    """The paths in their order, as each inner struct's path with the names in it. To fetch one is slow."""
    groups = groupby((path.rpartition(".") for path in paths), key=itemgetter(0))
    return [(outer, [name for _, _, name in group]) for outer, group in groups]


def _inner(struct: Any, path: str) -> Any:
    return attrgetter(path)(struct) if path else struct


def _spans(arrays: dict[str, Array]) -> list[Array]:
    """The bytes of `arrays`, with neighbours in memory joined: a model has hundreds of tiny ones."""
    sizes: dict[str, int] = {}
    first, start, end = "", 0, 0
    for address, name in sorted((array.ctypes.data, name) for name, array in arrays.items()):
        if address - end >= _ALIGNMENT:
            first, start = name, address
        end = address + arrays[name].nbytes
        sizes[first] = end - start
    # By name, since a model's buffer may lie before or after its struct.
    return [as_strided(arrays[name].reshape(-1).view(np.uint8), (sizes[name],)) for name in sorted(sizes)]


def _walk(struct: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, field in sorted(vars(type(struct)).items()):
        if isinstance(field, property) and not name.startswith("_") and name not in _DERIVED:
            value = getattr(struct, name)
            if isinstance(value, np.ndarray) or (isinstance(value, int | float) and field.fset):
                yield prefix + name, value
            elif type(value).__module__.startswith("mujoco"):
                yield from _walk(value, f"{prefix}{name}.")
