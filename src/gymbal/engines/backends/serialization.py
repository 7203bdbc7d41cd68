"""A board's arrays as bytes, for a worker that shares no memory with the caller.

A parcel holds the arrays that a kind of request reads or writes, and then the message.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.engines.buffers import StepBuffers

_MOVES = ("step", "advance", "step_and_reset")


def pack_request(board: StepBuffers | None, kind: str, message: bytes) -> bytes:
    return _pack(_inputs(board, kind), message)


def open_request(board: StepBuffers | None, kind: str, parcel: Any) -> bytes:
    return bytes(_fill(_inputs(board, kind), memoryview(parcel)))


def pack_answer(board: StepBuffers | None, kind: str, message: bytes) -> bytes:
    """A second observation differs from the first only in finished worlds, so only those rows travel."""
    arrays = _outputs(board, kind)
    if board is not None and kind in _MOVES[1:]:
        arrays += [leaf[board.flags[3]] for leaf in board.final_observation]
    return _pack(arrays, message)


def open_answer(board: StepBuffers | None, kind: str, parcel: Any) -> bytes:
    rest = _fill(_outputs(board, kind), memoryview(parcel))
    if board is not None and kind in _MOVES[1:]:
        done = board.flags[3].nonzero()[0]
        for final, seen in zip(board.final_observation, board.observation, strict=True):
            final[...] = seen
            if len(done):
                rest = _fill([rows := final[done]], rest)
                final[done] = rows
    return bytes(rest)


def _inputs(board: StepBuffers | None, kind: str) -> list[Array]:
    if board is None or kind not in ("reset", *_MOVES):
        return []
    return [board.where] if kind == "reset" else [board.where, *board.actions]


def _outputs(board: StepBuffers | None, kind: str) -> list[Array]:
    if board is None or kind not in ("reset", *_MOVES):
        return []
    arrays = [*board.observation, board.reward, board.raw_reward, board.flags]
    masks = [] if board.legal is None else [board.legal]
    return arrays + masks + board.spare * (kind == "step_and_reset")


def _pack(arrays: list[Array], message: bytes) -> bytes:
    parts: list[Any] = [np.ascontiguousarray(array) for array in arrays]
    return b"".join([*parts, message])


def _fill(arrays: list[Array], data: memoryview) -> memoryview:
    """Returns the rest of `data`."""
    for array in arrays:
        array[...] = np.ndarray(array.shape, array.dtype, data)
        data = data[array.nbytes :]
    return data
