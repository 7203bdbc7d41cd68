"""The numbers and arrays in one of MuJoCo's structs, read and written together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import SnapshotError
from gymbal.state.native import Write

_DERIVED = ("signature", "narena", "njmax", "nconmax")
"""Numbers that can be set, but only describe the memory and origin of one model."""
_PATHS: dict[type, tuple[list[str], list[str]]] = {}


class Fields:
    """The writable fields of `struct` and of the structs in it. It holds views, and not the struct."""

    def __init__(self, struct: Any, skip: Callable[[str, Array], bool] = lambda name, array: False) -> None:
        if type(struct) not in _PATHS:
            found = list(_walk(struct, ""))
            numbers = [path for path, value in found if not isinstance(value, np.ndarray)]
            _PATHS[type(struct)] = numbers, [path for path, value in found if isinstance(value, np.ndarray)]
        self._numbers, paths = _PATHS[type(struct)]
        self._read_numbers = attrgetter(*self._numbers)
        self.arrays = arrays_of(struct, paths)
        self._packed = [array for name, array in self.arrays.items() if not skip(name, array)]

    def read(self, struct: Any) -> Array:
        """The bytes of all numbers, and of the arrays that are not skipped."""
        numbers = np.array(self._read_numbers(struct), np.float64)
        return np.frombuffer(b"".join([numbers, *self._packed]), np.uint8)  # type: ignore[list-item]

    def prepare(self, struct: Any, saved: Array) -> Write:
        """Check what `read` gave, and return the function that writes it."""
        if len(saved) != 8 * len(self._numbers) + sum(array.nbytes for array in self._packed):
            raise SnapshotError(f"is an {type(struct).__name__} with other fields than the saved one")
        return partial(self._write, struct, saved)

    def _write(self, struct: Any, saved: Array) -> None:
        if self.read(struct).tobytes() == saved.tobytes():
            return
        end = 8 * len(self._numbers)
        numbers = np.frombuffer(saved[:end].tobytes()).tolist()
        for path, old, new in zip(self._numbers, self._read_numbers(struct), numbers, strict=True):
            if old != new:
                outer, _, name = path.rpartition(".")
                setattr(attrgetter(outer)(struct) if outer else struct, name, type(old)(new))
        for array in self._packed:
            start, end = end, end + array.nbytes
            array.reshape(-1).view(np.uint8)[:] = saved[start:end]


def arrays_of(struct: Any, paths: Collection[str]) -> dict[str, Array]:
    """The arrays at `paths` that are not empty."""
    return {path: array for path in paths if (array := attrgetter(path)(struct)).size}


def _walk(struct: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, field in sorted(vars(type(struct)).items()):
        if isinstance(field, property) and not name.startswith("_") and name not in _DERIVED:
            value = getattr(struct, name)
            if isinstance(value, np.ndarray) or (isinstance(value, int | float) and field.fset):
                yield prefix + name, value
            elif type(value).__module__.startswith("mujoco"):
                yield from _walk(value, f"{prefix}{name}.")
