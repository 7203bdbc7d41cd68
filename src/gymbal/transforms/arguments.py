"""The arguments that a transform was built with: by name, in print, and compared."""

from __future__ import annotations

import inspect
from collections.abc import Callable, KeysView, Mapping
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from gymbal.arrays.backend import to_host


def as_plain(argument: object) -> object:
    """A list in place of a range or of the keys of a dict, which no file could hold."""
    return list(argument) if isinstance(argument, KeysView | range) else argument


def by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, each under the name of its parameter."""
    signature = inspect.signature(function)
    named = dict(signature.bind(*args, **kwargs).arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= named.pop(name, {})
    return named


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The default of each parameter that has one."""
    return {
        name: p.default
        for name, p in inspect.signature(function).parameters.items()
        if p.default is not p.empty
    }


def brief(value: Any) -> str:
    """An argument in print, with large arrays and dicts left out."""
    if isinstance(value, Mapping) and not all(isinstance(part, str) for part in value.values()):
        return "{...}"
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 4 else f"<array {value.shape}>"
    if isinstance(value, np.dtype | type):
        return value.__name__ if isinstance(value, type) else value.name
    return f"{value:.6g}" if isinstance(value, float | np.floating) else repr(value)


def are_equal(one: Any, other: Any) -> bool:
    """Whether two trees of arguments hold the same values, be they in arrays, lists or tuples."""
    one, other = (
        to_host(x).tolist() if is_array_api_obj(x) and not isinstance(x, type) else x for x in (one, other)
    )
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(are_equal(part, other[name]) for name, part in one.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(are_equal, one, other))
    return bool(one == other)
