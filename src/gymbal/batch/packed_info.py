"""The commonest info, the same few plain numbers from every row, as one string of bytes.

It is several times quicker to gather, send and join than columns are.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from gymbal.core.step import Info

Sheet: TypeAlias = tuple[tuple[str, ...], str, bytes]
"""The names, a `struct` code for each, and the rows."""

_CODES: dict[type, str] = {float: "d", np.float64: "d", np.float32: "f", int: "q", np.int64: "q"}
_CODES |= {bool: "?", np.bool_: "?"}


def to_sheet(infos: Sequence[dict[str, Any]]) -> Sheet | None:
    """None if they do not fit one."""
    names = tuple(infos[0])
    values = list(chain.from_iterable(map(dict.values, infos)))
    codes = list(map(_CODES.get, map(type, values)))
    row = codes[: len(names)]
    if None in row or codes != row * len(infos) or tuple(chain.from_iterable(infos)) != names * len(infos):
        return None
    form = "".join(row)  # type: ignore[arg-type]
    try:
        return (names, form, struct.pack("=" + form * len(infos), *values)) if _dtype(names, form) else None
    except struct.error:  # an int beyond 64 bits
        return None


def from_sheet(names: tuple[str, ...], form: str, data: bytes) -> Info:
    """What `batch_info` gives for the same infos."""
    table = np.frombuffer(data, _dtype(names, form))
    present = np.frombuffer(b"\1" * len(table), bool)
    info = {}
    for name in names:
        info[name] = table[name].copy()
        info["_" + name] = present.copy()
    return info


@lru_cache(64)
def _dtype(names: tuple[Any, ...], form: str) -> np.dtype[Any] | None:
    if not names or not all(type(name) is str and name[:1] not in ("", "_") for name in names):
        return None
    return np.dtype([(name, "i8" if code == "q" else code) for name, code in zip(names, form, strict=True)])
