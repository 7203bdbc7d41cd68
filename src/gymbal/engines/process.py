"""Workers as processes of this machine, with shared memory for the arrays."""

from __future__ import annotations

import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from gymbal.core.cores import usable_cores
from gymbal.core.records import Spec
from gymbal.engines import system
from gymbal.engines.board import Board
from gymbal.engines.channel import Channel
from gymbal.engines.site import Site, Worker
from gymbal.ops.arrays import CACHE_LINE


class _Process(Worker):
    def __init__(
        self, handles: Sequence[system.Handle], map_marker: Callable[[], memoryview], cores: int
    ) -> None:
        super().__init__(map_marker)
        self._running = map_marker()
        self._running[0] = -1
        self._process, self.connection = system.launch(handles, cores)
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
        return "broke its connection" if code is None else system.describe_exit(code)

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
                system.kill(self._process)
            self._process.wait()
            self.hang_up()

    def hang_up(self) -> None:
        self._channel.close()
        assert self._process.stdin is not None
        self._process.stdin.close()


class Processes(Site):
    def __init__(self, count: int) -> None:
        self._count, self._cores = count, usable_cores()
        self._blocks = self._board, self._markers = system.new_block(), system.new_block()

    def launch(self, index: int) -> Worker:
        return _Process(self._blocks, partial(_map_marker, self._markers, index, self._count), self._cores)

    def allocate(self, size: int) -> Any:
        return system.map_block(self._board, size)

    def connect(self, index: int, board: Board, spec: Spec, worlds: slice) -> Callable[[], Board]:
        return partial(_map_board, self._board, spec, worlds)

    def wait_for_any(self, workers: Sequence[Any], milliseconds: float) -> None:
        system.watch(*(worker.connection for worker in workers))(milliseconds)

    def release(self) -> None:
        for handle in self._blocks:
            system.release_block(handle)


def _map_marker(handle: system.Handle, index: int, count: int) -> memoryview:
    block = memoryview(system.map_block(handle, count * CACHE_LINE))
    return block[index * CACHE_LINE :][:8].cast("q")


def _map_board(handle: system.Handle, spec: Spec, worlds: slice) -> Board:
    return Board.lay_out(spec, partial(system.map_block, handle)).part(worlds)
