"""Large nests of plain containers, such as Taxi's `P`, which are recognised without being walked.

Pickle's writer does that at C's speed. Its bytes are only hashed, and never kept or read.
"""

from __future__ import annotations

import hashlib
import io
import pickle
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

_FEWEST_ENTRIES = 16
_NESTS = (list, dict, tuple)


class Fingerprint(NamedTuple):
    """The digest of a table, and the pickler that knows the objects in it."""

    digest: str
    pickler: pickle.Pickler

    def inner_ids(self) -> set[int]:
        """The ids of the table's lists and dicts."""
        return {key for key, (_, obj) in self.pickler.memo.copy().items() if type(obj) in (list, dict)}


class _PlainPickler(pickle.Pickler):
    """A pickler that stops at anything but Python's own containers and numbers, and NumPy's numbers."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.number | np.bool_):
            return str, (obj.dtype.str, obj.tobytes())
        if obj is str:
            return NotImplemented
        raise pickle.PicklingError


def is_large_nest(value: Any) -> bool:
    """Whether a value may be a table, by a look at its first entries."""
    if type(value) not in (list, dict) or len(value) < _FEWEST_ENTRIES:
        return False
    entries = islice(value.values() if type(value) is dict else value, _FEWEST_ENTRIES)
    return all(type(entry) in _NESTS for entry in entries)


def fingerprint(value: Any) -> Fingerprint | None:
    """The fingerprint of a table. Returns None for any other value."""
    if not is_large_nest(value):
        return None
    # In protocol 3, sets and bytearrays go through `reducer_override` too.
    pickler = _PlainPickler(written := io.BytesIO(), protocol=3)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, RecursionError):
        return None
    return Fingerprint(hashlib.sha256(written.getbuffer()).hexdigest(), pickler)
