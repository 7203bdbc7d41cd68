"""What runs on the nodes of a Ray cluster."""

from __future__ import annotations

import mmap
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from gymbal.engines.backends.serialization import open_request, pack_answer
from gymbal.engines.shard_server import ShardServer

_LARGE = 100 * 1024
"""From this size on, Ray puts a value in its object store."""


class Shard:
    def __init__(self, path: list[str]) -> None:
        """`path` is the caller's `sys.path`, for nodes that share its files."""
        sys.path += [entry for entry in path if entry not in sys.path]
        # Ray tells an actor its share of the cores through OpenMP's variable, which Numba does not read.
        os.environ.setdefault("NUMBA_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
        self._servant = ShardServer()

    def node(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def answer(self, kind: str, parcel: Any) -> Any:
        servant = self._servant
        message = servant.answer(open_request(servant.board, kind, parcel))
        return for_the_store(pack_answer(servant.board, kind, message))

    def close(self, marker: str) -> bytes:
        error = self._servant.close()
        _marker_path(marker).unlink(missing_ok=True)
        return error


def for_the_store(parcel: bytes) -> Any:
    """Ray sends bytes fastest, but reads only an array from its store without a copy."""
    return parcel if len(parcel) < _LARGE else np.frombuffer(parcel, np.uint8)


def map_marker(name: str) -> memoryview:
    """The number of the running world is in a file on the node, which outlives the actor."""
    with _marker_path(name).open("xb+", buffering=0) as file:
        file.write((-1).to_bytes(8, signed=True))
        return memoryview(mmap.mmap(file.fileno(), 8)).cast("q")


def take_marker(name: str) -> int:
    path = _marker_path(name)
    if not path.exists():
        return -1
    running = int.from_bytes(path.read_bytes(), sys.byteorder, signed=True)
    path.unlink(missing_ok=True)
    return running


def gist(error: Exception) -> str:
    """Ray's reason for an actor's death, which it puts on the last line."""
    return (str(error).strip().splitlines() or [""])[-1].strip()[:400]


def _marker_path(name: str) -> Path:
    import ray

    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), name)
