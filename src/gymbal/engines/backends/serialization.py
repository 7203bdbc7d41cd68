"""A shard's buffers as bytes, for a worker that shares no memory with the caller.

A payload holds the arrays that a request reads or writes, and then the message.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.engines.buffers import StepBuffers
from gymbal.engines.shard_server import MOVES


def pack_request(buffers: StepBuffers, method: str, message: bytes) -> bytes:
    return _pack(_inputs(buffers, method), message)


def unpack_request(buffers: StepBuffers, method: str, payload: Any) -> bytes:
    """Fill the buffers, and return the message."""
    return bytes(_fill(_inputs(buffers, method), memoryview(payload)))


def pack_answer(buffers: StepBuffers, method: str, message: bytes) -> bytes:
    arrays = _outputs(buffers, method)
    if len(rows := _restarted_rows(buffers, method)):
        # The second observation differs from the first only in those rows, so no others travel.
        arrays += [*buffers.start.all_but_observation, *(leaf[rows] for leaf in buffers.start.numbers)]
    return _pack(arrays, message)


def unpack_answer(buffers: StepBuffers, method: str, payload: Any) -> bytes:
    """Fill the buffers, and return the message."""
    rest = _fill(_outputs(buffers, method), memoryview(payload))
    if len(rows := _restarted_rows(buffers, method)):
        rest = _fill(buffers.start.all_but_observation, rest)
        for start, final in zip(buffers.start.numbers, buffers.step.numbers, strict=True):
            restarted = start[rows]
            rest = _fill([restarted], rest)
            start[...] = final
            start[rows] = restarted
    return bytes(rest)


def _inputs(buffers: StepBuffers, method: str) -> list[Array]:
    if method not in MOVES:
        return []
    return [buffers.where] if method == "reset" else [buffers.where, *buffers.actions]


def _outputs(buffers: StepBuffers, method: str) -> list[Array]:
    return [*buffers.step.numbers, *buffers.step.all_but_observation] if method in MOVES else []


def _restarted_rows(buffers: StepBuffers, method: str) -> Array:
    if method != "step_and_reset":
        return np.empty(0, int)
    done = buffers.step.world_done
    return done.repeat(len(buffers.step.valid) // len(done)).nonzero()[0]


def _pack(arrays: list[Array], message: bytes) -> bytes:
    parts: list[Any] = [*arrays, message]
    return b"".join(parts)


def _fill(arrays: list[Array], data: memoryview) -> memoryview:
    """Fill the arrays from the start of `data`, and return the rest."""
    for array in arrays:
        array[...] = np.ndarray(array.shape, array.dtype, data)
        data = data[array.nbytes :]
    return data
