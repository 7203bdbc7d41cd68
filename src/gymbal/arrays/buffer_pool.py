"""Pools of arrays that are reused once nothing refers to them.

glibc hands large freed blocks back to the system, and faulting them in again is slow. A pool counts
references, so it must not be shared among threads.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain
from sys import getrefcount
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import Array, aligned_zeros

LEAST_BYTES = 2**16
_MOST_SPARES = 4

Arrays: TypeAlias = tuple[Array, ...]


def recycler(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Array]:
    """A stand-in for `np.empty(shape, dtype)`, which reuses a large array once nothing refers to it."""
    if dtype.hasobject or math.prod(shape) * dtype.itemsize < LEAST_BYTES:
        return partial(np.empty, shape, dtype)
    # The first is never handed out. It shows the count of an unused array, which varies among Pythons.
    spares = [aligned_zeros((1,), dtype)]

    def new() -> Array:
        unused = getrefcount(spares[0].base)
        for spare in spares[1:]:
            if getrefcount(spare.base) == unused:  # every view and buffer of it counts
                return spare.view()
        if len(spares) > _MOST_SPARES:
            del spares[1]
        spares.append(aligned_zeros(shape, dtype))
        return spares[-1].view()

    return new


def block_recycler(*kinds: tuple[tuple[int, ...], np.dtype[Any]]) -> Callable[[], tuple[Arrays, Arrays]]:
    """A function that gives an unused block of each shape and dtype, and a view of each of their rows."""

    def build() -> tuple[Arrays, Arrays]:
        blocks = tuple(empty_block(shape, dtype) for shape, dtype in kinds)
        return blocks, tuple(chain.from_iterable(blocks))

    return view_recycler(build)


def view_recycler(build: Callable[[], tuple[Arrays, Arrays]]) -> Callable[[], tuple[Arrays, Arrays]]:
    """A stand-in for `build`, which gives new blocks and views of them.

    For a small batch, making a dozen views takes longer than the step. So they are reused with their blocks,
    once nothing else refers to any of them.
    """

    def make() -> tuple[tuple[Arrays, Arrays], Arrays, int]:
        blocks, views = build()
        # A view of a view refers to the array that owns the memory.
        watched = views + tuple(block if block.base is None else block.base for block in blocks)
        return (blocks, views), watched, sum(map(getrefcount, watched))

    slots = deque([make(), make()], _MOST_SPARES)

    def new() -> tuple[Arrays, Arrays]:
        result, watched, unused = slots[0]
        if sum(map(getrefcount, watched)) == unused:
            slots.rotate(-1)
            return result
        slots.append(make())  # past the limit, this drops the oldest
        return slots[-1][0]

    return new


def empty_block(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    is_small = math.prod(shape) * dtype.itemsize < LEAST_BYTES
    return np.empty(shape, dtype) if is_small else aligned_zeros(shape, dtype)


class Recycling:
    """A stand-in for `np.empty`, with a `recycler` for each kind of array that has all `rows`."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._recyclers: dict[Any, Callable[[], Array]] = {}

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        new = self._recyclers.get((shape, dtype))
        if new is None:
            if not shape or shape[0] != self._rows:
                return np.empty(shape, dtype)
            new = self._recyclers[shape, dtype] = recycler(shape, dtype)
        return new()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycling, (self._rows,)
