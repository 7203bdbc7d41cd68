"""Threads that share a kernel's tiles. Worlds are independent, so that changes no result."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from itertools import pairwise
from time import perf_counter
from typing import TypeAlias

from gymbal._utils.resources import cpu_count
from gymbal.arrays.backend import Array

SECONDS_PER_THREAD = 150e-6
"""With less work than this, a thread gains no more than it costs to wake it and wait for it."""
OK, NONE_ENDED = 0, -1
"""What a kernel returns, unless it is a fault above 0. With `NONE_ENDED` it has written no second Step."""

Kernel: TypeAlias = Callable[..., int]


def threaded(kernel: Kernel, tiles: int, write_start: Kernel | None = None) -> Kernel:
    """A threaded `kernel(0, tiles, *arrays)`. A kernel's first two arguments are a range of tiles.

    If a world ends in one range, `write_start` gets the same arguments for each range in which none did.
    """
    return partial(kernel, 0, 1) if tiles == 1 else _Threads(kernel, tiles, write_start).run


class _Threads:
    """A kernel whose last two calls' times decide how many threads run it, since simulators differ widely."""

    def __init__(self, kernel: Kernel, tiles: int, write_start: Kernel | None) -> None:
        self._kernel, self._tiles, self._write_start = kernel, tiles, write_start
        self._seconds = self._before = 0.0

    def run(self, *arrays: Array) -> int:
        last, before, self._before = self._seconds, self._before, self._seconds
        if last > SECONDS_PER_THREAD and before > SECONDS_PER_THREAD:
            threads = min(int(min(last, before) / SECONDS_PER_THREAD), self._tiles, most_threads())
            if threads > 1:
                return self._share(threads, arrays)
        began = perf_counter()
        outcome = self._kernel(0, self._tiles, *arrays)
        self._seconds = perf_counter() - began
        return outcome

    def _share(self, threads: int, arrays: tuple[Array, ...]) -> int:
        kernel = self._kernel
        if (
            fault := kernel(0, 0, *arrays)
        ) > OK:  # a scalar kernel checks the actions, before any world moves
            return fault
        parts = list(pairwise(self._tiles * part // threads for part in range(threads + 1)))
        futures = [_start(partial(kernel, *part, *arrays)) for part in parts[1:]]
        try:
            began = perf_counter()
            outcomes = [kernel(*parts[0], *arrays)]
            self._seconds = (perf_counter() - began) * threads
        finally:
            wait(futures)
        for future in futures:  # in order, so that the fault is the one that a single thread would meet
            if outcomes[-1] <= OK:
                outcomes.append(future.result())
        if self._write_start and max(outcomes) == OK:
            for part, outcome in zip(parts, outcomes, strict=True):
                if outcome == NONE_ENDED:
                    self._write_start(*part, *arrays)
        return max(outcomes)


def _start(work: Callable[[], int]) -> Future[int]:
    try:
        return _pool(os.getpid()).submit(work)
    except RuntimeError:  # pools close when the main thread ends, though another may go on training
        future: Future[int] = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return future


@cache
def most_threads() -> int:
    import numba

    return 1 if numba.config.DISABLE_JIT else min(int(numba.config.NUMBA_NUM_THREADS), cpu_count())


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """The pool of one process. A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(most_threads() - 1, "gymbal")
