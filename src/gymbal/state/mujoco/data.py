"""Snapshots of an `MjData`, as copies of its memory.

MuJoCo's own state lacks the derived fields, such as `xpos` and the contacts. A task may read them before it
steps, and they cannot be computed again, since after a step they belong to the state before it.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import mujoco
import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import SnapshotError
from gymbal.state.mujoco.fields import arrays_of
from gymbal.state.mujoco.layout import layout_of
from gymbal.state.native import Encoded, Native, Write

_NOT_STATE = {
    "narena",
    "nbuffer",
    "nplugin",
    "pstack",
    "pbase",
    "threadpool",
    "threadlock",
    "solver",
    "timer",
}
"""The fields before the pointers that belong to one process, or are only a profile."""


class _Layout:
    """The places of things in the struct `mjData`: numbers, then pointers into its buffer and its arena."""

    def __init__(self) -> None:
        self.dtype = layout_of("mjData")
        fields: Any = self.dtype.fields
        names = list(fields)
        buffer, contact = names.index("buffer"), names.index("contact")
        spans = [fields[name] for name in names[:buffer] if name not in _NOT_STATE]
        self.numbers = np.concatenate([np.arange(at, at + dtype.itemsize) for dtype, at in spans])
        self.in_buffer = names[buffer + 2 : contact]
        in_arena = [fields[name][1] for name in names[contact:] if name != "signature"]
        self.pointers = slice(in_arena[0], in_arena[-1] + 8)


class _Memory:
    """Views of the memory of one `MjData`, which are valid only while it lives."""

    def __init__(self, data: Any) -> None:
        layout = _layout()
        self.struct = _view(data._address, layout.dtype.itemsize)
        fields = self.struct.view(layout.dtype)[0]
        self.arrays = arrays_of(data, layout.in_buffer)
        if any(fields[name] != array.ctypes.data for name, array in self.arrays.items()):
            raise _unfit("its arrays are not where its headers say")
        self.buffer = _view(int(fields["buffer"]), data.nbuffer)
        self.arena_start = int(fields["arena"])
        self.arena = _view(self.arena_start, data.narena)
        self.pointers = self.struct[layout.pointers].view(np.int64)


DATA: WeakKeyDictionary[Any, _Memory | None] = WeakKeyDictionary()
"""Each `MjData` that has been seen, with its memory once that is needed."""


class DataNative(Native):
    """The Native of an `MjData`."""

    is_resource = True

    def parts(self, obj: Any) -> list[Any]:
        DATA.setdefault(obj)
        return [getattr(obj, "model", None)]  # MuJoCo 2 lacks it, and is refused only at a snapshot

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return live if live is not None and live.model is parts[0] else mujoco.MjData(parts[0])

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        memory = _memory_of(obj)
        return {
            "numbers": memory.struct[_layout().numbers],
            "buffer": memory.buffer.copy(),
            "arena": memory.arena[: obj.parena].copy(),
            "offsets": np.where(memory.pointers, memory.pointers - memory.arena_start, -1),
        }

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        memory, numbers = _memory_of(obj), _layout().numbers
        arena, offsets = state["arena"], state["offsets"]
        saved = len(state["numbers"]), len(state["buffer"]), len(offsets)
        if saved != (len(numbers), len(memory.buffer), len(memory.pointers)):
            raise SnapshotError("is an MjData of another model or MuJoCo version than the saved one")
        if max(len(arena), offsets.max()) > len(memory.arena):
            raise SnapshotError("is an MjData with less `memory` than the saved contacts need")

        def write() -> None:
            plugins = obj.plugin_data.copy()  # addresses in this process
            memory.struct[numbers] = state["numbers"]
            memory.buffer[:] = state["buffer"]
            memory.arena[: len(arena)] = arena
            memory.pointers[:] = np.where(offsets < 0, 0, offsets + memory.arena_start)
            obj.plugin_data[:] = plugins

        return write

    def arrays(self, obj: Any) -> dict[str, Array]:
        return _memory_of(obj).arrays


def _memory_of(data: Any) -> _Memory:
    DATA[data] = memory = DATA.get(data) or _Memory(data)
    return memory


@cache
def _layout() -> _Layout:
    try:
        return _Layout()
    except (ImportError, KeyError, ValueError) as error:
        raise _unfit(repr(error)) from None


def _unfit(problem: str) -> SnapshotError:
    version = f"MuJoCo {mujoco.__version__}"
    return SnapshotError(f"is an MjData of {version}, and gymbal can read those of 3.3 to 4.2 ({problem})")


def _view(address: int, size: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
