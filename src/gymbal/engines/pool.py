"""The caller's side of a set of workers: sending requests, waiting for answers, time-outs and losses."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gymbal.batch.faults import WorkerLostError, shift_error
from gymbal.core.errors import SimulatorError, SnapshotError, UsageError
from gymbal.engines.backends.base import Backend, WorkerHandle
from gymbal.engines.shard_server import Builder, Request
from gymbal.engines.shutdown import Workers, close_workers

_SECONDS_TO_BOOT = 120.0
"""The least time that a worker has to start Python and import the simulator."""
_SECONDS_TO_REPORT = 5.0
"""The time that a worker with workers of its own has to report that one of them is late."""
# A dead worker's connection stays open while a forked child of its holds it, so the process is watched too.
_MILLISECONDS_BETWEEN_CHECKS = 100

_STEPS = {"step", "step_and_reset"}
_NEVER_COMPILE = {"rpc", "get_state", "prepare_state", "write_state"}


@dataclass(frozen=True)
class Timeouts:
    """A worker's seconds for a call, and for building simulators and their first reset, step and render."""

    call: float = math.inf
    startup: float = math.inf
    is_nested: bool = False
    """The worker has workers of its own, to which it applies the real limits."""

    def around(self) -> Timeouts:
        """The limits of a worker that applies these. In one call it may wait, launch, build and reset."""
        return Timeouts(self.call + _SECONDS_TO_REPORT, self.call + _SECONDS_TO_BOOT + 3 * self.startup, True)


class Pool:
    """`count` numbered workers of one backend. `get_builder` is called in each of them."""

    def __init__(
        self, get_builder: Callable[[], Builder], backend: Backend, count: int, timeouts: Timeouts
    ) -> None:
        self.backend, self.count = backend, count
        self._get_builder, self._timeouts = get_builder, timeouts
        self._worlds = [range(1)] * count
        self._workers = Workers()
        self._slowest = 0
        self.holds_files = False
        """The workers may be recording, so one that is late is first interrupted and asked to close."""
        self.close = self._workers.closer(self, backend, timeouts.call)
        """Close all workers, and return the first error of their simulators' `close`, if there is one."""

    def launch(self, indices: Iterable[int]) -> None:
        """Start these workers, and have them load the builder."""
        requests = {}
        for index in indices:
            self._workers[index] = worker = self.backend.launch(index)
            worker.worlds = self._worlds[index]
            requests[index] = "load", self._get_builder, worker.map_running
        self.call(requests)

    def probe(self) -> tuple[int, int]:
        """Start all workers, and return the result of `Builder.probe`."""
        self.launch(range(self.count))
        copies, copy_size = self.call({0: ("probe",)})[0]
        return copies, copy_size

    def assign(self, worlds: Sequence[range]) -> None:
        """Give each worker its worlds, by which errors are numbered. Any further workers are ended."""
        for index in range(len(worlds), self.count):
            self.kill(index)
        self.count, self._worlds = len(worlds), list(worlds)
        for index, worker in self._workers.items():
            worker.worlds = worlds[index]

    def missing(self) -> list[int]:
        """The workers that are known to be gone."""
        return [index for index in range(self.count) if index not in self._workers]

    def kill(self, index: int) -> None:
        if worker := self._workers.pop(index, None):
            worker.kill()

    def retire(self, index: int) -> None:
        """End a worker whose shard has failed. It may first close its simulators, which may hold files."""
        if worker := self._workers.pop(index, None):
            close_workers([worker], self._timeouts.call)

    def reap(self) -> None:
        """Wait until all workers are idle. An unnoticed death is raised, unless a loss was known already."""
        self._workers.require_owner()
        for index in list(self._workers):
            self._settle(index)
        was_whole = not self.missing()
        losses = [self._lose(index) for index, worker in list(self._workers.items()) if worker.exit_reason()]
        if losses and was_whole:
            raise losses[0]

    def call(self, requests: Mapping[int, Request]) -> list[Any]:
        """The answers, in the order of the requests. Any error is raised."""
        answers = self.exchange(requests)
        in_order = [answers[index] for index in requests]
        for answer in in_order:
            if isinstance(answer, UsageError):
                raise answer
        return in_order

    def exchange(self, requests: Mapping[int, Request], keeps_errors: bool = False) -> dict[int, Any]:
        """Each worker's answer. A UsageError counts as one, and with `keeps_errors` so does a SimulatorError.

        Otherwise a SimulatorError is raised at once, while other workers may still be busy.
        """
        # Each time that this process wakes, it may take a busy worker's core. So it waits first for the
        # worker that was last before, which is mostly the one that cannot start until this process sleeps.
        order = list(requests)
        if self._slowest and self._slowest in requests:
            order.remove(self._slowest)
            order.insert(0, self._slowest)
        self.send(requests, reversed(order))
        return self._collect(order, keeps_errors)

    def send(self, requests: Mapping[int, Request], order: Iterable[int]) -> None:
        """Send requests without waiting. A worker that is gone shows when its answer is due."""
        workers, encode = self._workers, self.backend.encode
        if workers.is_inherited:
            workers.require_owner()
        messages = dict(zip(requests, map(encode, requests.values()), strict=False))  # all, or none is sent
        for index in order:
            if (worker := workers.get(index)) and (worker.pending or worker.is_interrupted):
                self._settle(index)
                worker = workers.get(index)
            if worker:
                method = requests[index][0]
                worker.seconds = self._timeouts.call if method in worker.warm else self._first_limit(method)
                worker.is_interrupted, worker.pending, worker.sent_at = True, method, time.monotonic()
                worker.send(messages[index])
                worker.is_interrupted = False

    def collect_some(self, awaited: Sequence[int], least: int, keeps_errors: bool) -> dict[int, Any]:
        """All the answers that have come from these workers once `least` have."""
        answers = self._check(awaited, keeps_errors)
        while len(answers) < least and (rest := [index for index in awaited if index not in answers]):
            self.backend.wait_for_any([self._workers[index] for index in rest], _MILLISECONDS_BETWEEN_CHECKS)
            answers |= self._check(rest, keeps_errors)
        return answers

    def _collect(self, awaited: Sequence[int], keeps_errors: bool) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        for index in awaited:
            worker = None if index in answers else self._workers.get(index)
            if worker and answers and self.backend.shares_cores and not worker.wait(0):
                self._slowest = index
            while index not in answers:
                if worker and worker.wait(_MILLISECONDS_BETWEEN_CHECKS):
                    answers[index] = answer = self._receive(index, worker)
                    if answer is not None and not keeps_errors and isinstance(answer, SimulatorError):
                        raise answer
                else:
                    answers |= self._check([other for other in awaited if other not in answers], keeps_errors)
        return answers

    def _check(self, awaited: Sequence[int], keeps_errors: bool) -> dict[int, Any]:
        """The answers that have come, without waiting. That of a worker that died or is late is an error."""
        answers, now = {}, time.monotonic()
        for index in sorted(awaited):
            if (worker := self._workers.get(index)) is None:
                problem = "its worker is gone: a reset of all worlds starts a new one"
                answer: Any = WorkerLostError(problem, self._worlds[index].start)
            elif worker.wait(0):
                answer = self._receive(index, worker)
            elif worker.exit_reason():
                answer = self._lose(index)
            elif now - worker.sent_at > worker.seconds:
                answer = self._lose(index, is_late=True)
            else:
                continue
            if isinstance(answer, SimulatorError) and not keeps_errors:
                raise answer
            answers[index] = answer
        return answers

    def _first_limit(self, method: str) -> float:
        """The seconds for a request that a worker has not answered before, in which it may compile."""
        if method in _NEVER_COMPILE:
            return self._timeouts.call
        return max(self._timeouts.startup, _SECONDS_TO_BOOT) if method == "load" else self._timeouts.startup

    def _receive(self, index: int, worker: WorkerHandle) -> Any:
        worker.is_interrupted = True
        try:
            message = worker.receive()
        except (EOFError, OSError) as error:
            return self._lose(index, is_late=isinstance(error, TimeoutError))
        if (method := worker.pending) == "rebuild":  # a new simulator may compile again
            worker.warm.clear()
        elif method not in worker.warm:
            worker.warm |= _STEPS if method in _STEPS else {method}
        worker.pending, worker.is_interrupted = "", False
        answer = self.backend.decode(message)
        if answer is None:
            return None
        if isinstance(answer, SimulatorError):
            if self._timeouts.is_nested:  # it may have workers to replace
                worker.warm.clear()
            return shift_error(answer, worker.worlds.start)
        if type(answer) is SnapshotError:
            answer.world = worker.worlds.start + (answer.world or 0)
        return answer

    def _settle(self, index: int) -> None:
        """Drop the answer to a request that the caller has given up."""
        worker = self._workers[index]
        if self.backend.is_inline:
            worker.pending, worker.is_interrupted = "", False
        elif worker.is_interrupted:
            self.retire(index)
        elif worker.pending:
            self._collect([index], keeps_errors=True)

    def _lose(self, index: int, is_late: bool = False) -> WorkerLostError:
        """End a worker that has died or is late, and return the error that says so."""
        worker = self._workers[index]
        if is_late:
            fault = "did not start" if worker.pending == "load" else "gave no answer"
            limit = "timeout" if worker.pending in _NEVER_COMPILE | worker.warm else "startup_timeout"
            reason = f"{fault} within the {limit} of {worker.seconds:g} s, and was killed"
        else:
            reason = worker.exit_reason() or "broke its connection"
        worlds, current = worker.worlds, worker.current_world()
        if is_late and self.holds_files:
            self.retire(index)
        self.kill(index)
        which = "its worker" if len(worlds) == 1 else f"the worker of worlds {worlds[0]} to {worlds[-1]}"
        when = "" if current < 0 else " while this world ran"
        return WorkerLostError(f"{which} {reason}{when}", worlds[0] + max(current, 0))
