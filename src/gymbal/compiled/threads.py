"""Threads that share a kernel's tiles. Worlds are independent, so that changes no result."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from itertools import pairwise
from time import perf_counter

from gymbal._utils.resources import cpu_count
from gymbal.arrays.backend import Array

SECONDS_PER_THREAD = 150e-6
"""With less work than this, a thread gains no more than it costs to wake it and wait for it."""


def threaded(kernel: Callable[..., int], tiles: int) -> Callable[..., int]:
    """A threaded `kernel(0, tiles, *arrays)`. A kernel takes a range of tiles, and gives 0 or a fault."""
    return partial(kernel, 0, 1) if tiles == 1 else _Threads(kernel, tiles).run


class _Threads:
    """A kernel whose last two calls' times decide how many threads run it, since simulators differ widely."""

    def __init__(self, kernel: Callable[..., int], tiles: int) -> None:
        self._kernel, self._tiles = kernel, tiles
        self._seconds = self._before = 0.0

    def run(self, *arrays: Array) -> int:
        kernel, tiles = self._kernel, self._tiles
        threads = int(min(self._seconds, self._before) / SECONDS_PER_THREAD)
        self._before, began = self._seconds, perf_counter()
        if threads < 2 or (threads := min(threads, tiles, most_threads())) < 2:
            fault = kernel(0, tiles, *arrays)
            self._seconds = perf_counter() - began
            return fault
        if fault := kernel(0, 0, *arrays):  # a scalar kernel checks the actions, before any world moves
            return fault
        own, *others = pairwise(tiles * part // threads for part in range(threads + 1))
        futures = [_start(partial(kernel, *part, *arrays)) for part in others]
        try:
            began = perf_counter()
            fault = kernel(*own, *arrays)
            self._seconds = (perf_counter() - began) * threads
        finally:
            wait(futures)
        for future in futures:  # in order, so that the fault is the one that a single thread would meet
            fault = fault or future.result()
        return fault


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
