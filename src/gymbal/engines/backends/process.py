"""Workers as processes of this machine, with shared memory for the arrays."""

from __future__ import annotations

import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gymbal._utils.resources import cpu_count
from gymbal.arrays.backend import CACHE_LINE
from gymbal.core.spec import Spec
from gymbal.engines.backends import process_os
from gymbal.engines.backends.base import Backend, WorkerHandle
from gymbal.engines.backends.channel import Channel
from gymbal.engines.buffers import StepBuffers


class _Process(WorkerHandle):
    def __init__(
        self, handles: Sequence[process_os.Handle], map_marker: Callable[[], memoryview], cores: int
    ) -> None:
        super().__init__(map_marker)
        self._running = map_marker()
        self._running[0] = -1
        self._process, self.connection = process_os.launch(handles, cores)
        self._channel = Channel(self.connection)
        self.wait = self._channel.wait

    def send(self, message: bytes) -> None:
        try:  # noqa: SIM105, for `suppress` would show on the hot path
            self._channel.send(message)
        except OSError:
            pass

    def receive(self) -> bytes:
        return self._channel.receive()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def fate(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        code = self._process.returncode
        return "broke its connection" if code is None else process_os.describe_exit(code)

    def running(self) -> int:
        return self._running[0]

    def ask_to_close(self) -> None:
        # It reads the end of its requests. An answer that nobody will read must not hold it up.
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR if self.owes else socket.SHUT_WR)

    def end(self, deadline: float) -> bytes:
        try:
            with suppress(subprocess.TimeoutExpired, EOFError, OSError):
                self._process.wait(deadline - time.monotonic())
                if not self.owes and self.wait(0):
                    return self.receive()
            return b""
        finally:
            if self._process.poll() != 0:
                process_os.kill(self._process)
            self._process.wait()
            self.hang_up()

    def hang_up(self) -> None:
        self._channel.close()
        assert self._process.stdin is not None
        self._process.stdin.close()


class Processes(Backend):
    def __init__(self, count: int) -> None:
        self._count, self._cores = count, cpu_count()
        self._blocks = self._board, self._markers = process_os.new_block(), process_os.new_block()

    def launch(self, index: int) -> WorkerHandle:
        return _Process(self._blocks, partial(_map_marker, self._markers, index, self._count), self._cores)

    def allocate(self, size: int) -> Any:
        return process_os.map_block(self._board, size)

    def connect(self, index: int, board: StepBuffers, spec: Spec, worlds: slice) -> Callable[[], StepBuffers]:
        return partial(_map_board, self._board, spec, worlds)

    def wait_for_any(self, workers: Sequence[Any], milliseconds: float) -> None:
        process_os.watch(*(worker.connection for worker in workers))(milliseconds)

    def release(self) -> None:
        for handle in self._blocks:
            process_os.release_block(handle)


def _map_marker(handle: process_os.Handle, index: int, count: int) -> memoryview:
    block = memoryview(process_os.map_block(handle, count * CACHE_LINE))
    return block[index * CACHE_LINE :][:8].cast("q")


def _map_board(handle: process_os.Handle, spec: Spec, worlds: slice) -> StepBuffers:
    return StepBuffers.lay_out(spec, partial(process_os.map_block, handle)).part(worlds)
