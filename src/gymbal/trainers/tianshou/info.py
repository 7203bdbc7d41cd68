"""The part of an info that Tianshou's buffer can store."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from tianshou.data import Batch

from gymbal.arrays.backend import Array, as_numbers
from gymbal.arrays.info import Info
from gymbal.arrays.tree import map_tree
from gymbal.trainers._common.infos import free_name, set_aside, text_name

Forms: TypeAlias = dict[str, Any]
"""What each entry has been so far: an array for numbers of its shape and dtype, `str`, or more Forms."""

_RESERVED = ("episode", "env_id")
_METHODS = frozenset(dir(Batch) + dir(dict))
"""An entry of one of these names would hide the method."""


class InfoFilter:
    """A filter that keeps each entry of info in its first form, since that fixes its column in a buffer.

    A column of ints would cut off a fraction, so that goes to a column of its own. It fails on another
    shape, and the trainer on NaN and None. A column of objects holds None wherever its entry was absent, so
    only strings are kept, if the first step has them, and "" stands for an absent one.
    """

    def __init__(self) -> None:
        self._forms: Forms = {}
        self._has_stepped = False

    def __call__(self, infos: list[Info], is_reset: bool) -> list[Info]:
        # A reset's info reaches only the policy, beside that of other envs' steps, so it fixes no form.
        forms = map_tree(lambda form: form, self._forms) if is_reset else self._forms
        takes_strings = is_reset or not self._has_stepped
        kept = [_keep(set_aside(info, _RESERVED), forms, takes_strings) for info in infos]
        self._has_stepped |= not is_reset
        return [info if is_reset else _fill_strings(info, forms) for info in kept]


def _keep(info: Mapping[Any, Any], forms: Forms, takes_strings: bool) -> Info:
    kept: Info = {}
    for key, value in info.items():
        name = free_name(key, info) if key in _METHODS else text_name(key, info)
        if isinstance(value, Mapping):
            if isinstance(inner := forms.setdefault(name, {}), dict):
                kept[name] = _keep(value, inner, takes_strings)
        elif isinstance(value, str):
            if (forms.setdefault(name, str) if takes_strings else forms.get(name)) is str:
                kept[name] = value
        elif (numbers := as_numbers(value)) is not None and not np.isnan(numbers).any():
            form = forms.setdefault(name, numbers)
            if isinstance(form, np.ndarray) and not _fits(numbers, form.dtype):
                name = f"{name}_{numbers.dtype}"
                form = forms.setdefault(name, numbers)
            if isinstance(form, np.ndarray) and form.shape == numbers.shape:
                kept[name] = numbers.astype(form.dtype, copy=False)[()]
    return kept


def _fits(numbers: Array, dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return dtype.kind == "f" or np.array_equal(numbers.astype(dtype), numbers)


def _fill_strings(info: Info, forms: Forms) -> Info:
    for name, form in forms.items():
        if form is str:
            info.setdefault(name, "")
        elif isinstance(form, dict) and (inner := _fill_strings(info.get(name, {}), form)):
            info[name] = inner
    return info
