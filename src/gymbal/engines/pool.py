"""The caller's side of workers, wherever they run: asking them, waiting for them, and seeing them end."""

from __future__ import annotations

import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import cloudpickle

from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error
from gymbal.core.status import evaluating
from gymbal.engines.backends.base import Backend, WorkerHandle
from gymbal.engines.engine import Requests
from gymbal.engines.shard_server import ADVANCE

_SECONDS_TO_BOOT = 120.0
"""The least time that a worker has to start Python and import the simulator."""
_SECONDS_TO_CLOSE = 30.0
_SECONDS_TO_CLOSE_IF_BUSY = 2.0
# A dead worker's connection stays open while a forked child of its holds it, so the process is watched too.
_MILLISECONDS_BETWEEN_LOOKS = 100

_KINDS = {"advance": "step", "step_and_reset": "step"}
"""The requests that run the same code of the simulator's as another."""


class Pool:
    """`worlds[i]` are the worlds of worker `i`, by which errors are numbered.

    A worker has `timeout` seconds for a call, but `startup_timeout` to build simulators, and for their first
    reset, step and render, in which they may compile.
    """

    def __init__(self, site: Backend, count: int, timeout: float, startup_timeout: float) -> None:
        self.worlds = [range(1)] * count
        self._site, self._timeout, self._startup_timeout = site, timeout, startup_timeout
        self._workers: dict[int, WorkerHandle] = {}
        self._slowest = 0
        self._is_disowned = False
        self.close = weakref.finalize(self, _close, os.getpid(), self._workers, site)
        _POOLS.add(self)

    def start(self, index: int) -> Callable[[], memoryview]:
        """Returns its `map_marker`."""
        self._workers[index] = worker = self._site.launch(index)
        return worker.map_marker

    def kill(self, index: int) -> None:
        if worker := self._workers.pop(index, None):
            worker.end(0)

    def missing(self, count: int) -> list[int]:
        """Which of the first `count` workers are known to be gone."""
        return [index for index in range(count) if index not in self._workers]

    def take_stock(self, count: int) -> list[SimulatorError]:
        """Let all workers come to rest. Those that have died unnoticed are errors, unless another was."""
        self._require_own()
        for index in list(self._workers):
            self._settle(index)
        was_whole = not self.missing(count)
        losses = [self._lose(index) for index, worker in list(self._workers.items()) if worker.has_ended()]
        return losses if was_whole else []

    def disown(self) -> None:
        """For a forked child. While it holds a worker's pipes, the worker cannot see the caller's end."""
        self._is_disowned = True
        for worker in self._workers.values():
            worker.hang_up()

    def exchange(self, requests: Requests, keeps_errors: bool = False) -> list[Any]:
        """See `Engine._exchange`. An error that is raised is raised at once, while others may be busy."""
        # Each time that this process wakes, it may take a busy worker's core. So it waits first for the
        # worker that was last before, which is mostly the one that cannot start until this process sleeps.
        order = sorted(requests, key=self._slowest.__ne__)
        self.send(requests, reversed(order))
        return list(map(self.collect(order, keeps_errors).__getitem__, requests))

    def send(self, requests: Requests, order: Iterable[int]) -> None:
        """If a worker is gone, that shows when its answer is due."""
        if self._is_disowned:
            self._require_own()
        messages = {index: _message(ask) for index, ask in requests.items()}
        for index in order:
            if (worker := self._workers.get(index)) and worker.owes:
                self._settle(index)
                worker = self._workers.get(index)
            if worker:
                worker.owes, worker.since, worker.is_torn = requests[index][0], time.monotonic(), True
                worker.send(messages[index])
                worker.is_torn = False

    def collect(self, awaited: Sequence[int], keeps_errors: bool) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        for index in awaited:
            worker = None if index in answers else self._workers.get(index)
            if worker and answers and not worker.wait(0):
                self._slowest = index
            while index not in answers:
                if worker and worker.wait(_MILLISECONDS_BETWEEN_LOOKS):
                    answers[index] = answer = self._receive(index)
                    if answer is not None and not keeps_errors and isinstance(answer, SimulatorError):
                        raise answer
                else:
                    answers |= self._look([other for other in awaited if other not in answers], keeps_errors)
        return answers

    def collect_some(self, awaited: Sequence[int], least: int, keeps_errors: bool) -> dict[int, Any]:
        """All the answers that have come once `least` have."""
        answers = self._look(awaited, keeps_errors)
        while len(answers) < least and (rest := [index for index in awaited if index not in answers]):
            self._site.wait_for_any([self._workers[index] for index in rest], _MILLISECONDS_BETWEEN_LOOKS)
            answers |= self._look(rest, keeps_errors)
        return answers

    def _look(self, awaited: Sequence[int], keeps_errors: bool) -> dict[int, Any]:
        """The answers that have come. For a worker that has died or is late, that is an error."""
        answers, now = {}, time.monotonic()
        for index in sorted(awaited):
            if (worker := self._workers.get(index)) is None:
                problem = "its worker is gone: a reset of all worlds starts a new one"
                answer: Any = SimulatorError(problem, self.worlds[index][0])
            elif worker.wait(0):
                answer = self._receive(index)
            elif worker.has_ended():
                answer = self._lose(index)
            elif now - worker.since > (limit := self._limit(worker))[1]:
                fault = "did not start" if worker.owes == "load" else "gave no answer"
                fate = f"{fault} within the {limit[0]} of {limit[1]:g} s, and was killed"
                answer = self._lose(index, fate)
            else:
                continue
            if isinstance(answer, SimulatorError) and not keeps_errors:
                raise answer
            answers[index] = answer
        return answers

    def _limit(self, worker: WorkerHandle) -> tuple[str, float]:
        kind = _KINDS.get(worker.owes, worker.owes)
        if kind == "ask" or kind in {_KINDS.get(each, each) for each in worker.has_done} - {"mend"}:
            return "timeout", self._timeout
        return "startup_timeout", max(self._startup_timeout, _SECONDS_TO_BOOT * (kind == "load"))

    def _receive(self, index: int) -> Any:
        worker = self._workers[index]
        worker.is_torn = True
        try:
            message = worker.receive()
        except (EOFError, OSError):
            return self._lose(index)
        if worker.owes == "mend":  # a new simulator may compile again
            worker.has_done.clear()
        worker.has_done.add(worker.owes)
        worker.owes, worker.is_torn = "", False
        if not message:
            return None
        try:
            answer = pickle.loads(message)
        except Exception as error:
            answer = as_simulator_error(error, 0, "reading its worker's answer")
        return (
            as_simulator_error(answer, self.worlds[index][0], "")
            if isinstance(answer, SimulatorError)
            else answer
        )

    def _settle(self, index: int) -> None:
        """Drop the answer to a call that was given up."""
        if self._workers[index].is_torn:
            self.kill(index)
        elif self._workers[index].owes:
            self.collect([index], keeps_errors=True)

    def _lose(self, index: int, fate: str | None = None) -> SimulatorError:
        worker, worlds = self._workers[index], self.worlds[index]
        fate, running = fate or worker.fate(), worker.running()
        self.kill(index)
        which = "its worker" if len(worlds) == 1 else f"the worker of worlds {worlds[0]} to {worlds[-1]}"
        when = "" if running < 0 else " while this world ran"
        return SimulatorError(f"{which} {fate}{when}", worlds[0] + max(running, 0))

    def _require_own(self) -> None:
        if self._is_disowned:
            raise UsageError("a forked child cannot use its parent's workers: make the env in the child")


def _disown_all() -> None:
    for pool in _POOLS:
        pool.disown()


_POOLS: weakref.WeakSet[Pool] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def _message(request: tuple[Any, ...]) -> bytes:
    told = (evaluating.get(), *request)
    if told == ADVANCE:
        return b""
    is_bare = all(argument is None for argument in request[1:])  # cloudpickle is slow to set up
    return pickle.dumps(told) if is_bare else dump(told, "an argument")


def dump(value: Any, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UsageError(f"{what} cannot be sent to a worker: {error}") from error


def _close(owner: int, workers: dict[int, WorkerHandle], site: Backend) -> dict[int, bytes]:
    """Returns the pickled error of each worker whose simulators failed to close."""
    if os.getpid() != owner:  # a forked child has the objects, but the workers are not its own
        return {}
    for worker in workers.values():
        if not worker.is_torn:
            worker.ask_to_close()
    began = time.monotonic()
    errors = {}
    for index, worker in workers.items():
        if error := worker.end(began + (_SECONDS_TO_CLOSE_IF_BUSY if worker.owes else _SECONDS_TO_CLOSE)):
            errors[index] = error
    workers.clear()
    site.release()
    return errors
