"""Spaces as JSON, in Minari's form. LeRobot's features hold the same form."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.transforms.spaces import Space, box

_FIELDS = {
    spaces.Box: ("shape", "low", "high"),
    spaces.Discrete: ("n", "start"),
    spaces.MultiDiscrete: ("nvec", "start"),
    spaces.MultiBinary: ("n",),
}


def describe_space(space: Space, is_short: bool = False) -> dict[str, Any]:
    """A space's entry. A short one gives equal bounds once, and infinity as text, since JSON has none."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "subspaces": {str(name): describe_space(x) for name, x in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "subspaces": [*map(describe_space, space)]}
    if isinstance(space, spaces.Text):
        lengths = {"max_length": space.max_length, "min_length": space.min_length}
        return {"type": "Text", **lengths, "charset": space.characters}
    kind = next(kind for kind in _FIELDS if isinstance(space, kind))
    facts = {name: np.asarray(getattr(space, name)) for name in _FIELDS[kind]}
    if is_short and kind is spaces.Box:
        facts |= {"low": _shorten(space.low), "high": _shorten(space.high)}
    return {"type": kind.__name__, "dtype": str(space.dtype)} | {
        name: x.tolist() for name, x in facts.items()
    }


def build_space(entry: dict[str, Any]) -> Space:
    """The space of an entry. A bad one raises KeyError, TypeError, ValueError or AssertionError."""
    kind = entry["type"]
    if kind == "Dict":
        return spaces.Dict([(name, build_space(part)) for name, part in entry["subspaces"].items()])
    if kind == "Tuple":
        return spaces.Tuple(map(build_space, entry["subspaces"]))
    if kind == "Text":
        return spaces.Text(entry["max_length"], min_length=entry["min_length"], charset=entry["charset"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(entry["n"])
    dtype: Any = np.dtype(entry.get("dtype", "int64")).type
    if kind == "Discrete":
        return spaces.Discrete(entry["n"], start=entry.get("start", 0), dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(entry["nvec"], dtype, start=entry.get("start"))
    if kind != "Box":
        raise ValueError(f"there is no space of the type {kind!r}")
    return box(np.array(entry["low"], dtype), np.array(entry["high"], dtype), tuple(entry["shape"]), dtype)


def _shorten(bound: Array) -> Array:
    if (bound == bound.flat[0]).all():
        bound = np.asarray(bound.flat[0])
    return np.where(np.isinf(bound), bound.astype(str), bound.astype(object))
