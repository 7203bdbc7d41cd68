"""Array functions that are written in terms of others. NumPy hands each call on to the symbols."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gymbal.arrays.backend import Tensor


def arctan2(y: Tensor, x: Tensor) -> Tensor:
    slope = np.arctan(y / np.where((x == 0) & (y == 0), 1, abs(x)))
    return np.where(x < 0, np.where(np.signbit(y), -math.pi - slope, math.pi - slope), slope)


def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else np.where(x < min, min, x)
    return x if max is None else np.where(x > max, max, x)


def cross(u: Tensor, v: Tensor, axis: int = -1) -> Tensor:
    ahead, behind = [1, 2, 0], [2, 0, 1]
    plus = np.take(u, ahead, axis) * np.take(v, behind, axis)
    return plus - np.take(u, behind, axis) * np.take(v, ahead, axis)


def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return np.transpose(x, order)


def norm(x: Tensor, ord: float | None = None, axis: int | None = None, keepdims: bool = False) -> Tensor:
    if ord not in (None, 2) or not isinstance(axis, int):
        raise TypeError("a norm is exported only as the Euclidean length along one axis")
    return np.sqrt(np.sum(x * x, axis, keepdims=keepdims))


def split(x: Tensor, cuts: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    return [np.take(x, part, axis) for part in np.split(np.arange(x.shape[axis]), cuts)]


def swapaxes(x: Tensor, one: int, other: int) -> Tensor:
    order = list(range(x.ndim))
    order[one], order[other] = order[other], order[one]
    return np.transpose(x, order)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (arctan2, clip, cross, moveaxis, norm, split, swapaxes)},
    "arccos": lambda x: arctan2(np.sqrt((1 - x) * (1 + x)), x),
    "arcsin": lambda x: arctan2(x, np.sqrt((1 - x) * (1 + x))),
    "expand_dims": lambda x, axis: x.reshape(np.expand_dims(np.empty(x.shape, bool), axis).shape),
    "full_like": lambda x, fill_value, dtype=None: (
        np.ones_like(x, dtype or x.dtype) * np.array(fill_value, dtype or x.dtype)
    ),
    "hypot": lambda x, y: np.sqrt(x * x + y * y),
    "isnan": lambda x: x != x,
    "matrix_transpose": lambda x: swapaxes(x, -1, -2),
    "signbit": lambda x: (x < 0) | (1 / x < 0),
    "square": lambda x: x * x,
    "squeeze": lambda x, axis: x.reshape(np.empty(x.shape, bool).squeeze(axis).shape),
    "stack": lambda arrays, axis=0: np.concatenate([np.expand_dims(x, axis) for x in arrays], axis),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "unstack": lambda x, axis=0: tuple(np.take(x, index, axis) for index in range(x.shape[axis])),
    "vecdot": lambda u, v, axis=-1: np.sum(u * v, axis),
}
