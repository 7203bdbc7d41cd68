"""Snapshots of MuJoCo's objects, in any simulator that holds them."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, ref

import mujoco

from gymbal.core.errors import SnapshotError
from gymbal.state.mujoco.data import DATA, DataNative
from gymbal.state.mujoco.fields import Fields
from gymbal.state.mujoco.model import MODELS, ModelNative
from gymbal.state.native import LEFT_OUT, Encoded, Native, Write

_SMALL_STRUCTS = ("MjOption", "MjVisual", "MjStatistic", "MjvCamera", "MjvOption", "MjvPerturb")
_NO_STATE = ("Renderer", "GLContext", "Handle", "Mjr", "Mjv", "_MjContactList")
_NAMED_VIEW = re.compile(r"_Mj(Model|Data)(\w+)Views")
_OWNERS: WeakKeyDictionary[Any, ref[Any]] = WeakKeyDictionary()
"""The model or data of each named view that has been saved."""


def find_native(cls: type) -> Native | None:
    if issubclass(cls, mujoco.MjModel):
        return ModelNative()
    if issubclass(cls, mujoco.MjData):
        return DataNative()
    names = [base.__name__ for base in cls.__mro__ if base.__module__.partition(".")[0] == "mujoco"]
    if names[0] == "MjSpec":
        return _SpecNative()
    if names[0] in _SMALL_STRUCTS:
        return _StructNative()
    if names[0].startswith("mjt"):
        return _EnumNative()
    if view := _NAMED_VIEW.fullmatch(names[0]):
        return _ViewNative(MODELS if view[1] == "Model" else DATA, view[2].lower())
    return LEFT_OUT if names[0].startswith(_NO_STATE) else None


class _ViewNative(Native):
    """The Native of what `data.body("torso")` and the like give. A task may pick another in each episode."""

    is_immutable = True

    def __init__(self, owners: Iterable[Any], method: str) -> None:
        self._owners, self._method = owners, method

    def parts(self, obj: Any) -> list[Any]:
        if obj not in _OWNERS:  # a view does not say whose it is
            for owner in self._owners:
                with suppress(IndexError):
                    if getattr(owner, self._method)(obj.id) is obj:
                        _OWNERS[obj] = ref(owner)
                        break
        return [owner] if obj in _OWNERS and (owner := _OWNERS[obj]()) is not None else []

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if not self.parts(obj):
            raise SnapshotError("is a view of a MuJoCo model or data that its simulator does not hold")
        return obj.id

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return getattr(parts[0], self._method)(state)


class _StructNative(Native):
    """The Native of a struct of numbers, such as a camera."""

    is_resource = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return Fields(obj).read(obj)

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        return Fields(obj).prepare(obj, state)

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return cls() if live is None else live


class _EnumNative(Native):
    """The Native of a constant such as `mjtObj.mjOBJ_BODY`."""

    is_immutable = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return int(obj)

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return cls(state)


class _SpecNative(Native):
    """The Native of an `MjSpec`, which cannot be written, and so must be the same."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return zlib.crc32(obj.copy().to_xml().encode())  # `to_xml` compiles it, and so may change it

    def prepare_state(self, obj: Any, state: Encoded) -> None:
        if state != self.get_state(obj, True):
            raise SnapshotError("is an MjSpec that differs from the saved one, and gymbal cannot edit it")
