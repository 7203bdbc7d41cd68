"""Requests and answers as bytes, for workers in other processes.

The usual request and the answer None are empty messages. Plain pickle is used wherever it is enough,
because setting cloudpickle up takes longer than a cheap step.
"""

from __future__ import annotations

import io
import marshal
import pickle
from collections.abc import Iterator
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np

from gymbal.core.errors import SimulatorError, TransferError, as_simulator_error
from gymbal.core.status import evaluating
from gymbal.engines.info_codec import is_numeric
from gymbal.engines.shard_server import MOVES, STEP, STEP_AND_RESET, Request, ShardServer

_ENCODED_STEP = pickle.dumps((False, STEP))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, but code keeps the name of its file, which errors and Numba's cache need."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dump(value: Any, what: str) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    except Exception as error:
        raise TransferError(f"{what} cannot be sent to a worker: {error}") from error


def encode_request(request: Request) -> bytes:
    """The request, along with whether the caller is within `evaluate`."""
    if request is STEP_AND_RESET and not evaluating.get():
        return b""
    if request is STEP and not evaluating.get():
        return _ENCODED_STEP
    if request[0] == "step" or (request[0] in MOVES and request[-1] is None):  # it has no options
        return pickle.dumps((evaluating.get(), request))
    return dump((evaluating.get(), request), "an argument")


def answer_message(server: ShardServer, message: bytes) -> bytes:
    """Carry out an encoded request in a worker, and return the encoded answer."""
    try:
        is_evaluating, request = pickle.loads(message) if message else (False, STEP_AND_RESET)
    except Exception as error:
        return pickle.dumps(as_simulator_error(error, 0, "reading a request in its worker"))
    evaluating.set(is_evaluating)
    answer = server.serve(request)
    if answer is None:
        return b""
    try:
        if request[0] in MOVES and type(answer) is tuple:
            info, start_info, _, _ = answer
            if is_numeric(info) and is_numeric(start_info):
                return pickle.dumps(answer)
        return bytes(cloudpickle.dumps(answer))
    except Exception as error:
        if request[0] == "rpc":
            return pickle.dumps(TransferError(f"the result cannot be sent from a worker: {error}"))
        what, world = "the spaces", 0
        if request[0] in MOVES:
            what, world = "info", next(_unsendable_rows(answer), 0) // len(server.shard.spec.agents)
        return pickle.dumps(SimulatorError(f"{what} cannot be sent from this world's worker: {error}", world))


def decode_answer(message: bytes) -> Any:
    try:
        return pickle.loads(message) if message else None
    except Exception as error:
        return as_simulator_error(error, 0, "reading its worker's answer")


def _unsendable_rows(value: Any) -> Iterator[int]:
    """The rows of the entries of info that cannot be pickled, in the order in which pickling meets them."""
    if isinstance(value, np.ndarray):
        for row, entry in enumerate(value):
            try:
                cloudpickle.dumps(entry)
            except Exception:
                yield row
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _unsendable_rows(part)
