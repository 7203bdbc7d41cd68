"""`Worker`: the thread in which a policy runs."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeAlias

_Job: TypeAlias = tuple[Future[Any], Callable[[], Any]]
_SECONDS_TO_STOP = 1


class Worker:
    """A daemon thread that runs jobs in their order. In a pool, a hung job would block Python's exit."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = Thread(target=_serve, args=(self._jobs,), name="gymbal policy", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._jobs.put, None)

    def submit(self, future: Future[Any], function: Callable[[], Any]) -> None:
        """Have `fulfil` called in the thread."""
        self._jobs.put((future, function))

    def close(self) -> None:
        """End the thread. A job that takes long is left to end by itself."""
        self._stop()
        self._thread.join(_SECONDS_TO_STOP)


def fulfil(future: Future[Any], function: Callable[[], Any]) -> None:
    """Put what `function` returns or raises into `future`, unless that was cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    while job := jobs.get():
        fulfil(*job)
        del job  # it may hold the worker, which could then never be collected
