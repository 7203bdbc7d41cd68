"""The end of workers: at `close`, when their env is dropped, at the program's exit, and in a forked child."""

from __future__ import annotations

import atexit
import os
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial

from gymbal.batch.faults import shift_error
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.engines.backends.base import Backend, WorkerHandle

_LEAST_SECONDS_TO_CLOSE = 30.0
_SECONDS_TO_FINISH_A_CALL = 1.5
_SECONDS_TO_GIVE_UP_A_CALL = 1.0

_CLOSERS: weakref.WeakKeyDictionary[object, tuple[Workers, Callable[[], object]]] = (
    weakref.WeakKeyDictionary()
)
"""For each pool with workers in other processes: those workers, and the function that closes them."""


class Workers(dict[int, WorkerHandle]):
    """A pool's living workers, by number."""

    is_inherited = False
    """This process is a forked child of the one that started them."""

    def closer(self, pool: object, backend: Backend, seconds: float) -> Callable[[], SimulatorError | None]:
        """A function that closes them. For workers in other processes it is also called when `pool` goes."""
        if backend.is_inline:
            return partial(self._close, backend, seconds)
        close = weakref.finalize(pool, self._close, backend, seconds)
        _CLOSERS[pool] = self, close
        # Exit handlers run last to first, and this one must come before Ray's, which kills all actors.
        atexit.unregister(_close_all)
        atexit.register(_close_all)
        return close

    def require_owner(self) -> None:
        if self.is_inherited:
            raise UsageError("a forked child cannot use its parent's workers: make the env in the child")

    def _close(self, backend: Backend, seconds: float) -> SimulatorError | None:
        if self.is_inherited:
            return None
        workers = [self.pop(index) for index in sorted(self)]
        try:
            return close_workers(workers, seconds)
        finally:
            backend.release()


def close_workers(workers: Sequence[WorkerHandle], seconds: float) -> SimulatorError | None:
    """Let the workers close their simulators, within `seconds`, and end them. Returns the first error.

    A simulator may hold a recording or a video, so a busy worker is interrupted before it is killed.
    """
    seconds = max(seconds, _LEAST_SECONDS_TO_CLOSE)
    errors, deadline = [], time.monotonic() + seconds
    try:
        for worker in workers:
            worker.ask_to_close()
        busy = _still_busy(workers, _SECONDS_TO_FINISH_A_CALL)
        for worker in busy:
            worker.interrupt()
        stuck = _still_busy(busy, _SECONDS_TO_GIVE_UP_A_CALL)
        for worker in workers:
            try:
                error = None if worker in stuck else worker.close_error(max(deadline - time.monotonic(), 0))
            except TimeoutError:
                error = SimulatorError(f"its worker did not close within {seconds:g} s, and was killed")
            if error:
                errors.append(shift_error(error, worker.worlds.start))
    finally:
        for worker in workers:
            worker.kill()
    return errors[0] if errors else None


def _still_busy(workers: Sequence[WorkerHandle], seconds: float) -> list[WorkerHandle]:
    """The workers that have not begun to close within `seconds`."""
    deadline = time.monotonic() + seconds
    while (busy := [worker for worker in workers if not worker.is_closing()]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return busy


def _close_all() -> None:
    for _, close in list(_CLOSERS.values()):
        close()


def _disconnect_all() -> None:
    """While a forked child holds a worker's pipes, the worker cannot see that the caller has ended."""
    for workers, _ in _CLOSERS.values():
        workers.is_inherited = True
        for worker in workers.values():
            worker.disconnect()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disconnect_all)
