"""The file of a snapshot: safetensors with two tensors, a JSON tree and its arrays.

docs/reference/files.md has the format.
"""

from __future__ import annotations

import ast
import hashlib
import json
import math
import operator
import os
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.lib import format as npy
from numpy.typing import NDArray

from gymbal._utils.files import MOST_TENSOR_BYTES, as_path, read_tensors, require_version, write_whole
from gymbal._utils.resources import pause_collector
from gymbal.core.errors import FormatError, SnapshotError
from gymbal.state.damage import DAMAGE
from gymbal.state.native import Encoded

FORMAT, VERSION = "gymbal.snapshot", 1

_ARRAY, _TEXT, _ALIGNMENT = "$array", "text", 16


@pause_collector()
def write_file(path: str | os.PathLike[str], tree: Encoded) -> None:
    """Write a tree so that, whatever happens, the path holds the old file or the new one."""
    text, memory = pack(tree)
    metadata = {"format": FORMAT, "format_version": str(VERSION), "sha256": _checksum(text, memory)}
    write_whole(as_path(path), safetensors.numpy.save({"tree": text, "arrays": memory}, metadata))


@pause_collector()
def read_file(given: str | os.PathLike[str]) -> Encoded:
    """The tree in a file. Its arrays are read-only."""
    path = as_path(given)
    tensors, metadata = read_tensors(path)
    if (found := metadata.get("format")) != FORMAT:
        hint = ", but a pipeline: use Pipeline.load" if found == "gymbal.pipeline" else ""
        raise FormatError(f"{path} is not a gymbal snapshot{hint}")
    require_version(path, metadata, VERSION)
    text, memory = tensors.get("tree"), tensors.get("arrays")
    if text is None or memory is None or _checksum(text, memory) != metadata.get("sha256"):
        raise FormatError(f"{path} is damaged: its content does not match its checksum")
    try:
        return unpack(text, memory)
    except FormatError as error:
        raise FormatError(f"{path} is damaged: {error}") from error


def pack(tree: Encoded) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """A tree as compressed JSON, and the bytes of its arrays. Equal arrays are stored once."""
    memory, offsets = bytearray(), dict[bytes, int]()

    def place(array: Any) -> Any:
        if isinstance(array, np.number | np.bool_):
            return array.item()
        if isinstance(array, np.ndarray) and array.dtype == object and set(map(type, array.flat)) <= {str}:
            return {_ARRAY: [_TEXT, array.shape, array.ravel().tolist()]}
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise SnapshotError(f"a snapshot holds JSON values and arrays, not {type(array).__name__}")
        if (content := array.tobytes()) not in offsets:
            memory.extend(bytes(-len(memory) % _ALIGNMENT))
            offsets[content] = len(memory)
            memory.extend(content)
        return {_ARRAY: [_dtype_text(array.dtype), array.shape, offsets[content]]}

    text = json.dumps(tree, default=place, separators=(",", ":"), check_circular=False)
    if len(text) > MOST_TENSOR_BYTES:  # `unpack` would not read it
        raise SnapshotError(f"the snapshot's JSON would pass the limit of {MOST_TENSOR_BYTES // 2**20:,} MiB")
    return np.frombuffer(zlib.compress(text.encode(), 1), np.uint8), np.frombuffer(memory, np.uint8)


def unpack(text: NDArray[np.uint8], memory: NDArray[np.uint8]) -> Encoded:
    """The tree that `pack` was given. Its arrays are read-only views of `memory`."""
    memory = memory.view()
    memory.flags.writeable = False

    def resolve(entries: dict[str, Any]) -> Any:
        if _ARRAY not in entries:
            return entries
        name, shape, offset = entries[_ARRAY]
        if name == _TEXT:  # the strings stand in place of an offset
            return np.array(list(map(str, offset)), object).reshape(shape)
        size = math.prod(map(operator.index, shape))
        return np.frombuffer(memory, _dtype_from(name), size, offset).reshape(shape)

    try:
        return json.loads(zlib.decompressobj().decompress(text.data, MOST_TENSOR_BYTES), object_hook=resolve)
    except (*DAMAGE, SyntaxError) as error:
        raise FormatError(f"its tree cannot be read ({error})") from error


@lru_cache(maxsize=256)
def _dtype_text(dtype: np.dtype[Any]) -> str:
    return dtype.str if dtype.names is None else repr(npy.dtype_to_descr(dtype))


@lru_cache(maxsize=256)
def _dtype_from(text: str) -> np.dtype[Any]:
    return npy.descr_to_dtype(ast.literal_eval(text)) if text.startswith("[") else np.dtype(text)


def _checksum(*tensors: NDArray[Any]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.data)
    return digest.hexdigest()
