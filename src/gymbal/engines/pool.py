"""The caller's side of worker processes: starting them, talking to them, and seeing them end."""

from __future__ import annotations

import os
import pickle
import subprocess
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import cloudpickle

from gymbal.core.errors import SimulatorError, UsageError, blame
from gymbal.engines import system
from gymbal.engines.channel import Channel
from gymbal.engines.engine import Requests
from gymbal.engines.worker import ADVANCE, map_marker

_SECONDS_TO_CLOSE = 30.0
_SECONDS_TO_CLOSE_IF_BUSY = 2.0
# A dead worker's connection stays open while a forked child of its holds it, so the process is watched too.
_MILLISECONDS_BETWEEN_LOOKS = 100


class _Worker:
    def __init__(self, handles: Iterable[system.Handle], running: memoryview) -> None:
        running[0] = -1
        self.running = running
        self.process, connection = system.launch(list(handles))
        self.channel = Channel(connection)
        self.owes = False
        """It has a request, and we do not have the answer."""
        self.is_torn = False
        """A message is part of the way through the connection."""

    def end(self, deadline: float) -> bytes:
        """Returns what it said unasked: the error of its simulators' `close`, if any."""
        try:
            with suppress(subprocess.TimeoutExpired, EOFError, OSError):
                self.process.wait(deadline - time.monotonic())
                if not self.owes and self.channel.wait(0):
                    return self.channel.receive()
            return b""
        finally:
            self.process.kill()
            self.process.wait()
            self.hang_up()

    def hang_up(self) -> None:
        self.channel.close()
        assert self.process.stdin is not None
        self.process.stdin.close()


class Pool:
    """`worlds[i]` are the worlds of worker `i`, by which errors are numbered."""

    def __init__(self, count: int) -> None:
        self.board, self.markers = system.new_block(), system.new_block()
        self.count = count
        self.worlds = [range(1)] * count
        self._workers: dict[int, _Worker] = {}
        self._is_settled = True
        self._slowest = 0
        self._owner = os.getpid()
        self.close = weakref.finalize(self, _close, self._owner, self._workers, (self.board, self.markers))
        _POOLS.add(self)

    def start(self, index: int) -> None:
        marker = map_marker(self.markers, index, self.count)
        self._workers[index] = _Worker((self.board, self.markers), marker)

    def kill(self, index: int) -> None:
        if worker := self._workers.pop(index, None):
            worker.end(0)

    def missing(self, count: int, timeout: float) -> list[int]:
        """Which of the first `count` workers are gone, once all are idle. The first loss is an error."""
        self._settle(timeout)
        for index, worker in list(self._workers.items()):
            if worker.process.poll() is not None:
                if len(self._workers) == count:
                    raise self._lose(index)
                self.kill(index)
        return [index for index in range(count) if index not in self._workers]

    def tell_all(self, request: tuple[Any, ...], timeout: float) -> None:
        self._settle(timeout)
        self.exchange(dict.fromkeys(self._workers, request), timeout)

    def disown(self) -> None:
        """For a forked child. While it holds a worker's pipes, the worker cannot see the caller's end."""
        self._is_settled = False  # so that `_settle` refuses every call
        for worker in self._workers.values():
            worker.hang_up()

    def exchange(self, requests: Requests, timeout: float) -> list[Any]:
        """See `Engine._exchange`. The first failure is raised at once, while other workers may be busy."""
        if not self._is_settled:
            self._settle(timeout)
        messages = {index: _message(ask) for index, ask in requests.items()}
        self._is_settled = False
        # Each time that this process wakes, it may take a busy worker's core. So it waits first for the
        # worker that was last before, which is mostly the one that cannot start until this process sleeps.
        order = sorted(requests, key=self._slowest.__ne__)
        for index in reversed(order):
            self._send(index, messages[index])
        answers = self._collect(order, timeout)
        self._is_settled = True
        return list(map(answers.__getitem__, requests))

    def _send(self, index: int, message: bytes) -> None:
        worker = self._workers.get(index)
        if worker is None:
            raise SimulatorError(
                "its worker is gone: a reset of all worlds starts a new one", self.worlds[index][0]
            )
        worker.owes = worker.is_torn = True
        try:
            worker.channel.send(message)
        except OSError:
            raise self._lose(index) from None
        worker.is_torn = False

    def _collect(self, order: list[int], timeout: float) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        began = time.monotonic()
        for index in order:
            wait = self._workers[index].channel.wait
            if answers and index not in answers and not wait(0):
                self._slowest = index
            while index not in answers:
                if wait(_MILLISECONDS_BETWEEN_LOOKS):
                    answers[index] = self._receive(index)
                else:
                    answers |= self._look([other for other in order if other not in answers], began, timeout)
        return answers

    def _look(self, awaited: list[int], began: float, timeout: float) -> dict[int, Any]:
        """The answers that have come. A worker that has died or is late is an error."""
        answers, is_late = {}, time.monotonic() - began > timeout
        for index in sorted(awaited):
            worker = self._workers[index]
            if worker.channel.wait(0):
                answers[index] = self._receive(index)
            elif worker.process.poll() is not None:
                raise self._lose(index)
            elif is_late:
                raise self._lose(index, f"gave no answer within the timeout of {timeout:g} s, and was killed")
        return answers

    def _receive(self, index: int) -> Any:
        worker = self._workers[index]
        worker.is_torn = True
        try:
            message = worker.channel.receive()
        except (EOFError, OSError):
            raise self._lose(index) from None
        worker.owes = worker.is_torn = False
        if not message:
            return None
        try:
            answer = pickle.loads(message)
        except Exception as error:
            answer = blame(error, 0, "reading its worker's answer")
        if isinstance(answer, SimulatorError):
            raise blame(answer, self.worlds[index][0], "")
        return answer

    def _settle(self, timeout: float) -> None:
        """Drop the answers to a call that was given up."""
        if os.getpid() != self._owner:
            raise UsageError("a forked child cannot use its parent's workers: make the env in the child")
        for index in [index for index, worker in self._workers.items() if worker.is_torn]:
            self.kill(index)
        while busy := [index for index, worker in self._workers.items() if worker.owes]:
            with suppress(SimulatorError):
                self._collect(busy, timeout)
        self._is_settled = True

    def _lose(self, index: int, fate: str | None = None) -> SimulatorError:
        worker, worlds = self._workers[index], self.worlds[index]
        if fate is None:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(0.5)
            code = worker.process.returncode
            fate = "broke its connection" if code is None else system.describe_exit(code)
        running = worker.running[0]
        self.kill(index)
        which = "its worker" if len(worlds) == 1 else f"the worker of worlds {worlds[0]} to {worlds[-1]}"
        when = "" if running < 0 else " while this world ran"
        return SimulatorError(f"{which} {fate}{when}", worlds[0] + max(running, 0))


def _disown_all() -> None:
    for pool in _POOLS:
        pool.disown()


_POOLS: weakref.WeakSet[Pool] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def _message(request: tuple[Any, ...]) -> bytes:
    if request == ADVANCE:
        return b""
    is_bare = all(argument is None for argument in request[1:])  # cloudpickle is slow to set up
    return pickle.dumps(request) if is_bare else dump(request, "an argument")


def dump(value: Any, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UsageError(f"{what} cannot be sent to a worker: {error}") from error


def _close(owner: int, workers: dict[int, _Worker], blocks: Iterable[system.Handle]) -> dict[int, bytes]:
    """Returns the pickled error of each worker whose simulators failed to close."""
    if os.getpid() != owner:  # a forked child has the objects, but the workers are not its own
        return {}
    for worker in workers.values():
        with suppress(OSError):
            if not worker.is_torn:
                worker.channel.send(b"close")
    began = time.monotonic()
    errors = {}
    for index, worker in workers.items():
        if error := worker.end(began + (_SECONDS_TO_CLOSE_IF_BUSY if worker.owes else _SECONDS_TO_CLOSE)):
            errors[index] = error
    workers.clear()
    for handle in blocks:
        system.release_block(handle)
    return errors
