"""Snapshots of an `MjModel`.

Its parameters (masses, frictions, `opt` and so on) are always saved, in a few kB: a constructor may have
drawn them at random, and nothing tells. Its assets (textures, meshes and the like) are nearly all of its
size, and are saved only if they have changed since the simulator was built.
"""

from __future__ import annotations

import zlib
from functools import cached_property, lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import mujoco
import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import SnapshotError
from gymbal.state.mujoco.fields import Fields
from gymbal.state.native import Encoded, Native, Write

_ASSETS = ("tex_data", "mesh_", "skin_", "bvh_", "oct_", "hfield_data")
_LEAST_ASSET_BYTES = 2**14
_SIZES = [
    name
    for name, field in sorted(vars(mujoco.MjModel).items())
    if name[0] == "n" and getattr(field, "fset", True) is None and name not in ("npaths", "nbuffer", "paths")
]
"""The sizes and names, which tell one model from another. The paths of its files may differ."""


class _Original:
    """A copy of the assets that all models of one kind had when they were built."""

    def __init__(self, assets: dict[str, Array]) -> None:
        self.assets = {name: array.tobytes() for name, array in assets.items()}

    def has(self, name: str, array: Array) -> bool:
        return name in self.assets and self.assets[name].startswith(array.data)  # compared without a copy

    @cached_property
    def checksums(self) -> dict[str, int]:
        return {name: zlib.crc32(data) for name, data in self.assets.items()}


class _Parts:
    """The kind of one model, and views of its parameters and assets."""

    def __init__(self, model: Any) -> None:
        self.kind = zlib.crc32(repr([mujoco.mj_version(), *(getattr(model, n) for n in _SIZES)]).encode())
        is_drawn = np.any(getattr(model, "hfield_pathadr", -1) < 0)  # a terrain that no file holds

        def is_asset(name: str, array: Array) -> bool:
            is_large = array.nbytes >= _LEAST_ASSET_BYTES and name.startswith(_ASSETS)
            return is_large and not (is_drawn and name == "hfield_data")

        self.fields = Fields(model, lambda name, array: is_asset(name, array) or name.endswith("_pathadr"))
        self.assets = {name: array for name, array in self.fields.arrays.items() if is_asset(name, array)}
        self.original: _Original | None = None


MODELS: WeakKeyDictionary[Any, _Parts] = WeakKeyDictionary()
_ORIGINALS: WeakValueDictionary[int, _Original] = WeakValueDictionary()


class ModelNative(Native):
    """The Native of an `MjModel`. One that the simulator has compiled since it was built is saved whole."""

    is_resource = True

    def note_built(self, obj: Any) -> None:
        parts = _parts_of(obj)
        if parts.original is None:
            parts.original = original = _ORIGINALS.get(parts.kind) or _Original(parts.assets)
            _ORIGINALS[parts.kind] = original
            for name, array in parts.assets.items():
                if not original.has(name, array):  # it differs among the worlds, so it must be saved
                    original.assets.pop(name, None)

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        parts = _parts_of(obj)
        if parts.original is None:
            binary = np.zeros(mujoco.mj_sizeModel(obj), np.uint8)
            mujoco.mj_saveModel(obj, None, binary)
            return {"kind": parts.kind, "binary": binary}
        assets = {
            name: parts.original.checksums[name] if parts.original.has(name, array) else array.copy()
            for name, array in parts.assets.items()
        }
        parameters = _compress(parts.fields.read(obj).tobytes())
        return {"kind": parts.kind, "parameters": parameters, "assets": assets}

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        if live is not None and _parts_of(live).kind == state["kind"]:
            return live
        if "binary" in state:
            return _load(state["binary"])
        raise SnapshotError(
            "is not the saved MuJoCo model: its sizes or names differ, or MuJoCo's version. Make the env as "
            "the saved one was made"
        )

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        parts = _parts_of(obj)
        if "binary" in state:
            whole = _Parts(model := _load(state["binary"]))
            parameters, assets = whole.fields.read(model), whole.assets
        else:
            parameters, assets = _decompress(state["parameters"].tobytes()), state["assets"]
        write_parameters = parts.fields.prepare(obj, parameters)
        changes = [(array, _asset(parts, name, assets[name])) for name, array in parts.assets.items()]

        def write() -> None:
            write_parameters()
            for array, values in changes:
                if values is not None:
                    array[...] = values

        return write

    def arrays(self, obj: Any) -> dict[str, Array]:
        return _parts_of(obj).fields.arrays


def _parts_of(model: Any) -> _Parts:
    if model not in MODELS:
        MODELS[model] = _Parts(model)
    return MODELS[model]


def _asset(parts: _Parts, name: str, saved: Array | int) -> Array | None:
    """The values of a saved asset, or None if the model has them. An unchanged one is only a checksum."""
    array, original = parts.assets[name], parts.original
    if not isinstance(saved, int):
        return saved.reshape(array.shape)
    if original and name in original.assets and original.checksums[name] == saved:
        values = np.frombuffer(original.assets[name], array.dtype).reshape(array.shape)
        return None if original.has(name, array) else values
    if zlib.crc32(array.data) != saved:
        raise SnapshotError(
            f"is a MuJoCo model that was built with another {name} than the saved one, and a snapshot holds "
            "only assets that have changed since. Build it the same each time, or draw it in `reset`"
        )
    return None


# Most worlds have the parameters of the one before them.
@lru_cache(1)
def _compress(parameters: bytes) -> Array:
    return np.frombuffer(zlib.compress(parameters, 1), np.uint8)


@lru_cache(1)
def _decompress(saved: bytes) -> Array:
    return np.frombuffer(zlib.decompress(saved), np.uint8)


def _load(binary: Array) -> Any:
    try:
        return mujoco.MjModel.from_binary_path("saved.mjb", {"saved.mjb": binary.tobytes()})
    except ValueError as error:
        raise SnapshotError(f"was a model that MuJoCo {mujoco.__version__} cannot load: {error}") from None
