"""A worker's side of an engine, wherever it runs: a message comes, and one goes back."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import cloudpickle
import numpy as np

from gymbal.batch.base import BatchEnv
from gymbal.core.errors import SimulatorError, TransferError, UsageError, as_simulator_error
from gymbal.core.spec import Spec
from gymbal.core.status import evaluating
from gymbal.engines.buffers import StepBuffers
from gymbal.engines.host import Host
from gymbal.engines.info_codec import is_sheet

ADVANCE = (False, "advance")
"""The hot request. It travels as an empty message, and so does the answer None."""


class Recipe(Protocol):
    """How to build the shards of a batch, which consists of copies of a simulator."""

    def probe(self) -> tuple[int, int]:
        """The number of copies, and the worlds in each. It may build copy 0, which `build` then uses."""

    def build(self, copies: range, each: int, running: memoryview) -> BatchEnv:
        """Worlds are counted from the shard's first, in errors and in `running`."""


class ShardServer:
    """A request is (`is_evaluating`, a method, *its arguments). Once there is a Host, it takes them all."""

    board: StepBuffers | None = None
    workers = 0
    """How many the batch has, once it is attached."""
    _shard: BatchEnv | None = None
    _host: Host | None = None

    def answer(self, message: bytes) -> bytes:
        method, answer = "reading a request", None
        try:
            evaluates, method, *args = pickle.loads(message) if message else ADVANCE
            evaluating.set(evaluates)
            answer = getattr(self._host or self, method)(*args)
        except (UsageError, SimulatorError) as error:
            answer = error
        except Exception as error:
            answer = as_simulator_error(error, 0, f"a worker's {method}")
        return b"" if answer is None else _dump(answer, method, self._host)

    def close(self) -> bytes:
        """Returns the pickled error, if there is one."""
        try:
            if self._shard is not None:
                self._shard.close()
        except SimulatorError as error:
            return pickle.dumps(error)
        return b""

    def load(self, recipe: bytes, map_marker: Callable[[], memoryview]) -> None:
        self._running = map_marker()
        self._recipe: Recipe = pickle.loads(recipe)

    def probe(self) -> tuple[int, int]:
        return self._recipe.probe()

    def build(self, copies: range, each: int) -> tuple[Spec, bool]:
        self._shard = shard = self._recipe.build(copies, each, self._running)
        shard.running = self._running
        shard.warm_up()
        return shard.spec, shard.lockstep

    def attach(self, map_board: Callable[[], StepBuffers], spec: Spec, workers: int) -> None:
        assert self._shard is not None
        self.board, self.workers = map_board(), workers
        self._host = Host(self._shard, self.board, spec)


def _dump(answer: Any, method: str, host: Host | None) -> bytes:
    try:
        return pickle.dumps(answer) if _is_plain(answer, method) else bytes(cloudpickle.dumps(answer))
    except Exception as error:
        if method == "ask":
            return pickle.dumps(TransferError(f"the result cannot be sent from a worker: {error}"))
        what, world = "the spaces", 0
        if host is not None:
            what, world = "info", next(_unsendable_rows(answer), 0) // host.agents
        return pickle.dumps(SimulatorError(f"{what} cannot be sent from this world's worker: {error}", world))


def _unsendable_rows(packed: Any) -> Iterator[int]:
    """In the order in which pickling meets them."""
    if isinstance(packed, np.ndarray):
        for row, entry in enumerate(packed):
            try:
                cloudpickle.dumps(entry)
            except Exception:
                yield row
    elif isinstance(packed, dict | list | tuple):
        for part in packed.values() if isinstance(packed, dict) else packed:
            yield from _unsendable_rows(part)


def _is_plain(answer: Any, method: str) -> bool:
    """It is one sheet, or only columns of numbers. Setting cloudpickle up takes longer than pickling that."""
    if method in ("step", "reset", "step_and_reset") and type(answer) is tuple:
        infos = answer if method == "step_and_reset" else [answer]
        return all(info is None or all(info[0].values()) for info in infos)
    return method == "advance" and type(answer) is tuple and is_sheet(answer[0]) and answer[1] is None
