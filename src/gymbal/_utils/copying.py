"""Copies of what passes between a caller and a simulator, either of which may change it later."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

_CONTAINERS = (dict, list, tuple, np.ndarray, set, deque, bytearray)


def copy_containers(value: Any) -> Any:
    """A copy of the containers in `value`, which a simulator may reuse. Other objects are passed on."""
    return _copy(value, {}) if isinstance(value, _CONTAINERS) else value


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Copy one container. `copies` are those made so far, by id, since a container may hold itself."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, tuple):
        parts = [_copy(part, copies) if isinstance(part, _CONTAINERS) else part for part in value]
        return tuple(parts) if type(value) is tuple else getattr(value, "_make", lambda _: value)(parts)
    copies[id(value)] = fresh = copy.copy(value)
    entries: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        entries = value.items()
    elif isinstance(value, list | deque):
        entries = enumerate(value)
    elif isinstance(value, np.ndarray) and value.dtype == object:
        entries = np.ndenumerate(value)
    for place, part in entries:
        if isinstance(part, _CONTAINERS):
            with suppress(TypeError):  # a frozen dict
                fresh[place] = _copy(part, copies)
    return fresh
