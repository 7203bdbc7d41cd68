"""`WorldState`: saved state with an entry for each world, and the ways to index, join and split it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import Array, blank

WorldState: TypeAlias = dict[str, Any]
"""Arrays, or lists of `Encoded`, with one entry for each world or for each row."""

_BLANK = "blank."


def take_worlds(state: WorldState, num_envs: int, index: Array | Sequence[int]) -> WorldState:
    """The state of the worlds in `index`, from that of `num_envs` worlds."""
    worlds = WorldIndex(np.asarray(index, np.intp), num_envs)
    return {key: worlds.take(entries) for key, entries in state.items()}


def join_worlds(states: Sequence[WorldState], sizes: Sequence[int]) -> WorldState:
    """The state of batches of these sizes as that of one.

    Where a batch lacks a key, its worlds get None in a list. In an array they get zeros, marked as blank.
    """
    joined: WorldState = {}
    parts = list(zip(states, sizes, strict=True))
    for key in dict.fromkeys(key for state in states for key in state if not key.startswith(_BLANK)):
        like, own_size = next((state[key], size) for state, size in parts if key in state)
        each = len(like) // own_size
        if isinstance(like, list):
            joined[key] = [entry for state, size in parts for entry in state.get(key, [None] * each * size)]
            continue
        zeros = blank((1, *like.shape[1:]), like.dtype)
        joined[key] = np.concatenate([s[key] if key in s else zeros.repeat(each * n, 0) for s, n in parts])
        if any(key not in state or _BLANK + key in state for state in states):
            marks = [state.get(_BLANK + key, np.full(size, key not in state)) for state, size in parts]
            joined[_BLANK + key] = np.concatenate(marks)
    return joined


def without_blanks(state: WorldState, where: Array) -> WorldState:
    """`state`, less the arrays that `join_worlds` has filled up for any world in `where`."""
    return {
        key: x
        for key, x in state.items()
        if _BLANK + key not in state or not state[_BLANK + key][where].any()
    }


class WorldIndex:
    """A choice among `num_envs` worlds, in any order and with repeats."""

    def __init__(self, worlds: Array, num_envs: int, only: int | None = None) -> None:
        """`only` is the one world that all of `worlds` are, if that is known."""
        self.worlds, self.num_envs, self._count = worlds, num_envs, len(worlds)
        is_uniform = only is None and self._count and (worlds == worlds[0]).all()
        self._only = int(worlds[0]) if is_uniform else only

    @classmethod
    def all_from(cls, world: int, count: int, num_envs: int) -> WorldIndex:
        """One world `count` times, which is a planner's usual choice."""
        return cls(np.ndarray(count, np.intp, np.array(world, np.intp), strides=(0,)), num_envs, world)

    def view(self, entries: Any) -> Any:
        """The chosen worlds' part, to be read only. One world's entry for all is not copied."""
        is_wide = type(entries) is np.ndarray and entries.ndim > 1 and len(entries) == self.num_envs
        if self._only is None or not is_wide:
            return self.take(entries)
        return np.broadcast_to(entries[self._only], (self._count, *entries.shape[1:]))

    def take(self, entries: Any) -> Any:
        """The chosen worlds' part of an array, tensor or list that has entries by world or by row."""
        size, only = len(entries) // self.num_envs, self._only
        if only is not None:  # one repeat of memory does it all
            own = entries if self.num_envs == 1 else entries[only * size : (only + 1) * size]
            if type(own) is np.ndarray and own.size and not own.dtype.hasobject:
                memory = bytearray(own.tobytes()) * self._count
                return np.ndarray((size * self._count, *own.shape[1:]), own.dtype, memory)
            if isinstance(own, list):
                return own * self._count
        rows = self.worlds if size == 1 else (self.worlds[:, None] * size + np.arange(size)).ravel()
        return [entries[row] for row in rows.tolist()] if isinstance(entries, list) else entries[rows.copy()]
