"""The search for arrays by row or world that a layer has not declared, which a branch would leave behind."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from numbers import Integral
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space

from gymbal.core.errors import SnapshotError

_DEPTH = 4


def find_lengths(
    attributes: Mapping[str, Any], declared: Collection[Any], sizes: set[int]
) -> dict[str, bool]:
    """Whether each array or list in `attributes` has one of `sizes`, by its path. `declared` are skipped."""
    seen = set(map(id, declared))
    found = (pair for name, value in attributes.items() for pair in _lengths(value, name, seen, _DEPTH))
    return {path: length in sizes for path, length in found}


def require_declared(layer: str, saved: dict[str, bool], live: dict[str, bool]) -> None:
    """Refuse an array that is as long as its batch in the snapshot and here alike, or wherever it exists."""
    for path in sorted(saved.keys() | live.keys()):
        if saved.get(path, True) and live.get(path, True):
            attribute = path.replace("[", ".").partition(".")[0]
            raise SnapshotError(
                f"{layer}.{path} has an entry for each row or world, which a branch would leave behind: keep "
                f"it in `row_state` or `world_state`. If all worlds share it, list {attribute!r} in the "
                "class's `shared_attributes`"
            )


def length_of(value: Any) -> int:
    """The length of a list, array or tensor, and 0 for anything else."""
    is_array = hasattr(value, "dtype") and np.ndim(value) > 0
    return len(value) if is_array or isinstance(value, list) else 0


def _lengths(value: Any, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, int]]:
    if id(value) in seen or not depth or isinstance(value, ModuleType | Space) or callable(value):
        return
    seen.add(id(value))
    if length_of(value):
        yield path, len(value)
        if isinstance(value, list) and length_of(value[0]):  # a history of batches
            yield f"{path}[0]", len(value[0])
        elif getattr(value, "ndim", 0) > 1:
            yield f"{path}[0]", value.shape[1]
    elif isinstance(value, dict) and value and all(isinstance(key, Integral) for key in value):
        yield path, int(max(value)) + 1  # by the numbers of rows
    elif isinstance(value, dict | tuple | deque):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _lengths(part, f"{path}[{key!r}]", seen, depth - 1)
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())]
        for name in dict.fromkeys(names):
            yield from _lengths(getattr(value, name, None), f"{path}.{name}", seen, depth - 1)
