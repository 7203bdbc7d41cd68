"""The code of the Ray backend that runs on the cluster's nodes."""

from __future__ import annotations

import mmap
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from gymbal.core.errors import SimulatorError
from gymbal.engines.backends.messages import answer_message
from gymbal.engines.backends.serialization import pack_answer, unpack_request
from gymbal.engines.shard_server import ShardServer

_LARGE = 100 * 1024
"""From this size on, Ray puts a value in its object store."""


class ShardActor:
    """A `ShardServer` as a Ray actor. `path` is the caller's `sys.path`, for nodes that share its files."""

    def __init__(self, path: list[str]) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        # Ray tells an actor its share of the cores through OpenMP's variable, which Numba does not read.
        os.environ.setdefault("NUMBA_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
        self._server = ShardServer()

    def node(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def answer(self, method: str, payload: Any) -> Any:
        server = self._server
        message = answer_message(server, unpack_request(server.buffers, method, payload))
        return for_the_store(pack_answer(server.buffers, method, message))

    def close(self, marker: str) -> list[SimulatorError]:
        """The error of the simulators' `close`, if there is one."""
        error = self._server.close()
        _marker_path(marker).unlink(missing_ok=True)
        return [error] if error else []


def for_the_store(payload: bytes) -> Any:
    """The payload in its best form. Ray sends bytes fastest, but reads only a buffer without a copy.

    An array would do too, but Flatland patches msgpack, through which it would arrive as a dict.
    """
    return payload if len(payload) < _LARGE else pickle.PickleBuffer(payload)


def map_running(name: str) -> memoryview:
    """Memory for the number of the current world. It is a file on the node, which outlives the actor."""
    with _marker_path(name).open("xb+", buffering=0) as file:
        file.write((-1).to_bytes(8, signed=True))
        return memoryview(mmap.mmap(file.fileno(), 8)).cast("q")


def take_marker(name: str) -> int:
    """The current world in the marker file of `map_running`, which is then removed."""
    path = _marker_path(name)
    if not path.exists():
        return -1
    running = int.from_bytes(path.read_bytes(), sys.byteorder, signed=True)
    path.unlink(missing_ok=True)
    return running


def last_line(error: Exception) -> str:
    """Ray's reason for an actor's death, which it puts on the last line."""
    return (str(error).strip().splitlines() or [""])[-1].strip()[:400]


def _marker_path(name: str) -> Path:
    import ray

    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), name)
