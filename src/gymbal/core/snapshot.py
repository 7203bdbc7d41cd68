"""`Snapshot`: the saved state of a stack of layers, and its file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError, SnapshotError
from gymbal.core.step import Step, step_fields
from gymbal.state import Encoded, decode, encode
from gymbal.state.file import read_file, write_file

WorldState: TypeAlias = dict[str, Any]
"""Arrays, or lists of `Encoded`, with one entry for each world or for each row."""

_BLANK = "blank."


@dataclass(frozen=True, eq=False)
class Layer:
    """The saved state of a simulator's batch, of one wrapper, or of a trainer's adapter."""

    name: str
    by_world: WorldState = field(default_factory=dict)
    shared: Encoded = None
    declared: Encoded = None
    """The `row_state` and `world_state` of a wrapper or of a plain Env."""
    settings: dict[str, str] = field(default_factory=dict)
    """What must be equal in the layer that it is restored into, such as the spaces."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Snapshot:
    """The state of an Env and all of its wrappers, from `Env.snapshot`. It can be restored many times.

    >>> import gymbal
    >>> from gymbal.testing import Nim
    >>> with gymbal.Monitor(Nim(2)) as env:
    ...     step = env.reset(seed=0)
    ...     saved = env.snapshot()
    >>> saved
    Snapshot(Monitor(Nim), 2 worlds)
    """

    layers: tuple[Layer, ...]
    """The innermost comes first."""
    num_envs: int
    episodes: bool
    """It holds the open episodes, and not only what outlives them."""
    step: Step | None
    """The latest Step, if this layer gave it to the caller."""
    versions: dict[str, str]
    """The versions of the simulator's packages."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. After a kill or a power cut, `path` is the old file or the new one."""
        write_file(path, self.to_tree())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Snapshot:
        """Read what `save` wrote. Nothing is unpickled or imported."""
        tree = read_file(path)
        try:
            return cls.from_tree(tree)
        except (TypeError, KeyError, SnapshotError) as error:
            raise FormatError(f"{os.fspath(path)} is not a whole snapshot: {error}") from error

    def to_tree(self) -> Encoded:
        """The snapshot as JSON values and arrays, which another snapshot may hold."""
        step = None if self.step is None else encode(step_fields(self.step), "step")
        layers = [vars(each) | {"by_world": _pack_repeats(each.by_world)} for each in self.layers]
        return vars(self) | {"layers": layers, "step": step}

    @classmethod
    def from_tree(cls, tree: Encoded) -> Snapshot:
        layers = tuple(
            Layer(**each | {"by_world": _unpack_repeats(each["by_world"])}) for each in tree["layers"]
        )
        step = None if tree["step"] is None else Step(**decode(tree["step"]))
        return cls(**tree | {"layers": layers, "step": step})

    def with_layer(self, layer: Layer) -> Snapshot:
        """This snapshot with one more layer around it."""
        return replace(self, layers=(*self.layers, layer))

    def pop_layer(self, name: str) -> tuple[Snapshot, Layer]:
        """The snapshot without its outermost layer, and that layer, which must be called `name`."""
        *inner, outermost = self.layers
        if outermost.name != name:
            raise SnapshotError(f"the snapshot is of {self.stack}, and not of {name} around it")
        return replace(self, layers=tuple(inner)), outermost

    @property
    def stack(self) -> str:
        """The names of the layers, as in `Monitor(Nim)`."""
        return name_stack([layer.name for layer in self.layers])

    def __repr__(self) -> str:
        worlds = "1 world" if self.num_envs == 1 else f"{self.num_envs} worlds"
        return f"Snapshot({self.stack}, {worlds}{'' if self.episodes else ', episodes=False'})"


def _pack_repeats(state: WorldState) -> Encoded:
    """`state`, with each dict once that several worlds share. A file would have it for each of them."""
    packed = dict(state)
    for key, entries in state.items():
        if isinstance(entries, list) and any(isinstance(entry, dict) for entry in entries):
            distinct = {id(entry): entry for entry in entries}
            if len(distinct) < len(entries):
                places = {name: place for place, name in enumerate(distinct)}
                packed[key] = {"entries": [*distinct.values()], "places": [places[id(x)] for x in entries]}
    return packed


def _unpack_repeats(packed: Encoded) -> WorldState:
    return {
        key: [value["entries"][place] for place in value["places"]] if isinstance(value, dict) else value
        for key, value in packed.items()
    }


def name_stack(names: Sequence[str]) -> str:
    return "(".join(reversed(names)) + ")" * (len(names) - 1)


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
        blank = np.zeros((1, *like.shape[1:]), like.dtype)
        joined[key] = np.concatenate([s[key] if key in s else blank.repeat(each * n, 0) for s, n in parts])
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

    def __init__(self, worlds: Array, num_envs: int) -> None:
        self.worlds, self.num_envs = worlds, num_envs
        self._only = int(worlds[0]) if len(worlds) and (worlds == worlds[0]).all() else None

    def view(self, entries: Any) -> Any:
        """As `take`, for a reader. Where all worlds become one, its entry of an array is not copied."""
        if (
            self._only is None
            or type(entries) is not np.ndarray
            or entries.ndim < 2
            or len(entries) != self.num_envs
        ):
            return self.take(entries)
        return np.broadcast_to(entries[self._only], (len(self.worlds), *entries.shape[1:]))

    def take(self, entries: Any) -> Any:
        """The chosen worlds' part of an array, tensor or list that has entries by world or by row."""
        size = len(entries) // self.num_envs
        if self._only is not None:  # a planner's usual case, in which one copy of memory does it all
            own = entries[self._only * size : (self._only + 1) * size]
            if isinstance(own, list):
                return own * len(self.worlds)
            if type(own) is np.ndarray and own.size and not own.dtype.hasobject:
                memory = bytearray(own.tobytes()) * len(self.worlds)
                return np.ndarray((size * len(self.worlds), *own.shape[1:]), own.dtype, memory)
        rows = self.worlds if size == 1 else (self.worlds[:, None] * size + np.arange(size)).ravel()
        return [entries[row] for row in rows.tolist()] if isinstance(entries, list) else entries[rows]
