"""A simulator's kernel on MuJoCo's threads, each of which takes the next world that waits."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from gymbal.arrays.backend import Array
from gymbal.arrays.numba_cache import cached_cfunc, cached_njit
from gymbal.compiled.codegen.world import RecordType
from gymbal.compiled.layouts import find_field
from gymbal.compiled.mujoco.library import NativeBatch
from gymbal.compiled.mujoco.machine import (
    ADDRESS,
    call_kernel,
    fetch_add,
    on_stack,
    record_at,
    reraise,
    words_at,
)
from gymbal.compiled.mujoco.physics import APPLIED, JOB, Scratch, mjb_apply
from gymbal.compiled.mujoco.world import PhysicsError
from gymbal.compiled.table import Table
from gymbal.core.errors import SimulatorError

_BYTES = types.uint8[::1]
ARGUMENTS = (types.float64[:, :, ::1], types.int64, _BYTES, types.boolean[::1], *[_BYTES] * 4)
"""What `record_loops.run` takes after its range. The actions pass as bytes, so that one code serves all."""
_TUPLE = types.Tuple(ARGUMENTS)
_NUMBERS = (
    *("next_world", "worlds", "world_bytes", "job_offset", "threads", "failed_thread"),
    *("table", "kernel", "batch", "work", "arguments", "slots"),  # addresses
)
_POOL = RecordType("pool", np.dtype([(name, np.int64) for name in _NUMBERS]))
"""What the threads share."""
_SLOT = RecordType(
    "slot", np.dtype([(name, np.int64) for name in ("job", "failed_world", "code", "exception")])
)
"""One thread's job, and how its latest call ended."""
_SLOT_BYTES = _SLOT.dtype.itemsize


class Threads:
    """The machine code at `kernel` as a function of all worlds, with a thread for each of `scratches`."""

    def __init__(self, kernel: int, table: Table, scratches: list[Scratch]) -> None:
        self._scratches, self._batch = scratches, NativeBatch(len(scratches))
        self._run, work = _compile()
        self._slots, self._pool = np.zeros(len(scratches), _SLOT.dtype), np.zeros((), _POOL.dtype)
        self._slots["job"] = [each.job.ctypes.data for each in scratches]
        pool, self._address = self._pool, self._pool.ctypes.data
        pool["worlds"], pool["world_bytes"] = len(table.array), table.dtype.itemsize
        pool["job_offset"], pool["threads"] = find_field(table.dtype, ["_job"])[1], len(scratches)
        pool["table"], pool["slots"] = table.array.ctypes.data, self._slots.ctypes.data
        pool["kernel"], pool["batch"], pool["work"] = kernel, self._batch.address, work.address

    def __call__(self, table: Array, mode: int, actions: Array, *arrays: Array) -> int:
        if self._batch.process != os.getpid():  # a forked child has none of its parent's threads
            self._batch = NativeBatch(len(self._scratches))
            self._pool["batch"] = self._batch.address
        try:
            return self._run(self._address, table, mode, actions.ravel().view(np.uint8), *arrays)
        except PhysicsError:
            raise SimulatorError(self._scratches[self._pool["failed_thread"]].describe_problem()) from None


def without_threads(kernel: Callable[..., int], table: Table, scratch: Scratch) -> Callable[..., int]:
    """A kernel in plain Python as a function of all worlds, which runs one after another."""

    def run(*arguments: Any) -> int:
        for index, record in enumerate(table.array):
            scratch.job["world"], table.field("_job")[index] = record.ctypes.data, scratch.job.ctypes.data
            try:
                kernel(index, index + 1, *arguments)
            except PhysicsError as error:
                raise SimulatorError(scratch.describe_problem()) from error
            finally:
                table.field("_job")[index] = 0
        return 0

    return run


def _run(
    address: int, table: Any, mode: int, actions: Any, where: Any, a: Any, b: Any, c: Any, d: Any
) -> int:
    pool = record_at(_POOL, address)
    pool.arguments, pool.next_world = on_stack((table, mode, actions, where, a, b, c, d)), 0
    mjb_apply(pool.batch, 0, 0, pool.work, address, 0)
    # Worlds are taken in order, so the first that failed is the one that a single thread would have met.
    first = pool.worlds
    for thread in range(pool.threads):
        slot = record_at(_SLOT, pool.slots + thread * _SLOT_BYTES)
        if slot.code and slot.failed_world < first:
            first, pool.failed_thread = slot.failed_world, thread
    if first < pool.worlds:
        slot = record_at(_SLOT, pool.slots + pool.failed_thread * _SLOT_BYTES)
        reraise(slot.code, slot.exception)
    return 0


def _work(_model: int, _data: int, thread: int, address: int) -> None:
    pool = record_at(_POOL, address)
    slot = record_at(_SLOT, pool.slots + thread * _SLOT_BYTES)
    job, slot.code = record_at(JOB, slot.job), 0
    index = fetch_add(address, 1)  # `next_world` comes first in the pool
    while index < pool.worlds:
        job.world = pool.table + index * pool.world_bytes
        words_at(job.world + pool.job_offset)[0] = slot.job
        _, code, exception = call_kernel(_TUPLE, pool.kernel, index, index + 1, pool.arguments)
        words_at(job.world + pool.job_offset)[0] = 0  # so that no snapshot holds an address
        if code:
            slot.failed_world, slot.code, slot.exception = index, code, exception
            fetch_add(address, pool.worlds)
        index = fetch_add(address, 1)


@cache
def _compile() -> tuple[Callable[..., int], Any]:
    run: Any = cached_njit(_run, nogil=True)
    return run.compile((ADDRESS, *ARGUMENTS)), cached_cfunc(_work, APPLIED)
