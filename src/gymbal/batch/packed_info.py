"""A quick way to batch the commonest info: the same few plain numbers from every row."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from gymbal.arrays.info import Info

_CODES: dict[type, str] = {float: "d", np.float64: "d", np.float32: "f", int: "q", np.int64: "q"}
_CODES |= {bool: "?", np.bool_: "?"}


def batch_uniform_info(infos: Sequence[dict[str, Any]]) -> Info | None:
    """What `batch_info` gives for one info a row, or None unless all have the same names and number types."""
    names, rows = tuple(infos[0]), len(infos)
    values = list(chain.from_iterable(map(dict.values, infos)))
    types = tuple(map(type, values))
    if types != types[: len(names)] * rows or tuple(chain.from_iterable(infos)) != names * rows:
        return None
    if (row := _row_format(names, types[: len(names)])) is None:
        return None
    codes, dtype = row
    try:
        table = np.frombuffer(struct.pack("=" + codes * rows, *values), dtype)
    except struct.error:  # an int beyond 64 bits
        return None
    info, present = {}, np.frombuffer(b"\1" * rows, bool)
    for name in names:
        info[name] = table[name].copy()
        info["_" + name] = present.copy()
    return info


@lru_cache(64)
def _row_format(names: tuple[Any, ...], types: tuple[type, ...]) -> tuple[str, np.dtype[Any]] | None:
    """The `struct` codes of one row and its dtype, or None if a name or a type is not plain."""
    has_plain_names = all(type(name) is str and name[:1] not in ("", "_") for name in names)
    if not (names and has_plain_names and _CODES.keys() >= set(types)):
        return None
    codes = "".join(_CODES[kind] for kind in types)
    fields = [(name, "i8" if code == "q" else code) for name, code in zip(names, codes, strict=True)]
    return codes, np.dtype(fields)
