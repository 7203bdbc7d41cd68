"""The process backend: workers as processes of this machine, with shared memory for the arrays."""

from __future__ import annotations

import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gymbal._utils.resources import cpu_count
from gymbal.arrays.backend import CACHE_LINE
from gymbal.core.errors import SimulatorError
from gymbal.core.spec import Spec
from gymbal.engines.backends import process_os
from gymbal.engines.backends.base import Backend, WorkerHandle
from gymbal.engines.backends.channel import Channel
from gymbal.engines.backends.messages import decode_answer
from gymbal.engines.buffers import StepBuffers
from gymbal.engines.shard_server import CLOSING

_SECONDS_TO_EXIT = 5.0


class _Process(WorkerHandle):
    """One worker process, and the socket that leads to it."""

    def __init__(
        self, handles: Sequence[process_os.Handle], map_running: Callable[[], memoryview], cores: int
    ) -> None:
        super().__init__(map_running)
        self._running = map_running()
        self._running[0] = -1
        self._process, self.connection = process_os.launch(handles, cores)
        self._channel = Channel(self.connection)
        self.wait = self._channel.wait

    def send(self, message: bytes) -> None:
        try:  # noqa: SIM105, for `suppress` would show on the hot path
            self._channel.send(message, self.seconds)
        except OSError:
            pass

    def receive(self) -> bytes:
        try:
            return self._channel.receive(self.seconds)
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):  # its exit status follows the end of its socket
                self._process.wait(_SECONDS_TO_EXIT)
            raise

    def exit_reason(self) -> str | None:
        code = self._process.poll()
        return None if code is None else process_os.describe_exit(code)

    def current_world(self) -> int:
        return self._running[0]

    def ask_to_close(self) -> None:
        # It reads the end of its requests. An answer that nobody will read must not hold it up.
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR if self.pending else socket.SHUT_WR)

    def is_closing(self) -> bool:
        return not self.pending or self._running[0] == CLOSING or self._process.poll() is not None

    def interrupt(self) -> None:
        if sys.platform != "win32":
            self._process.send_signal(signal.SIGHUP)

    def close_error(self, seconds: float) -> SimulatorError | None:
        try:
            self._process.wait(seconds if seconds < 2**21 else None)
        except subprocess.TimeoutExpired:
            raise TimeoutError from None
        with suppress(EOFError, OSError):
            if not self.pending and self.wait(0):
                error: SimulatorError | None = decode_answer(self._channel.receive())
                return error
        return None

    def kill(self) -> None:
        if self._process.poll() != 0:
            process_os.kill(self._process)
        self._process.wait()
        self.disconnect()

    def disconnect(self) -> None:
        self._channel.close()
        assert self._process.stdin is not None
        self._process.stdin.close()


class Processes(Backend):
    """Up to `count` worker processes."""

    shares_cores = True

    def __init__(self, count: int) -> None:
        self._count, self._cores = count, cpu_count()
        self._blocks = self._buffers, self._markers = process_os.new_block(), process_os.new_block()

    def launch(self, index: int) -> WorkerHandle:
        return _Process(self._blocks, partial(_map_running, self._markers, index, self._count), self._cores)

    def allocate(self, size: int) -> Any:
        return process_os.map_block(self._buffers, size)

    def connect(self, index: int, spec: Spec, worlds: range, part: StepBuffers) -> Callable[[], StepBuffers]:
        return partial(_map_buffers, self._buffers, spec, worlds)

    def wait_for_any(self, workers: Sequence[Any], milliseconds: float) -> None:
        process_os.watch(*(worker.connection for worker in workers))(milliseconds)

    def release(self) -> None:
        for handle in self._blocks:
            process_os.release_block(handle)


def _map_running(handle: process_os.Handle, index: int, count: int) -> memoryview:
    block = memoryview(process_os.map_block(handle, count * CACHE_LINE))
    return block[index * CACHE_LINE :][:8].cast("q")


def _map_buffers(handle: process_os.Handle, spec: Spec, worlds: range) -> StepBuffers:
    return StepBuffers.view(spec, process_os.map_block(handle, StepBuffers.size(spec)), worlds)
