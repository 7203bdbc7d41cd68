"""The program of a worker process."""

from __future__ import annotations

import pickle
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import cloudpickle
import numpy as np

from gymbal.core.checked import Checked
from gymbal.core.errors import SimulatorError, UsageError, blame
from gymbal.core.records import Spec
from gymbal.engines import system
from gymbal.engines.board import CACHE_LINE, Board
from gymbal.engines.channel import Channel
from gymbal.engines.host import Host
from gymbal.engines.packing import is_sheet

# Waking a sleeping process costs as much as many cheap steps, so a worker looks out for its next request
# for this long before it sleeps.
_POLL_SECONDS = 0.002

ADVANCE = ("advance",)
"""The hot request. It travels as an empty message, and so does the answer None."""


class Recipe(Protocol):
    """How to build the shards of a batch, which consists of copies of a simulator."""

    def probe(self) -> tuple[int, int]:
        """The number of copies, and the worlds in each. It may build copy 0, which `build` then uses."""

    def build(self, copies: range, each: int, running: memoryview) -> Checked:
        """Worlds are counted from the shard's first, in errors and in `running`."""


def map_marker(handle: system.Handle, index: int, count: int) -> memoryview:
    """Where worker `index` of `count` notes its running world. It outlives a crash."""
    block = memoryview(system.map_block(handle, count * CACHE_LINE))
    return block[index * CACHE_LINE :][:8].cast("q")


class _Builder:
    """Takes the requests that come before there is a Host."""

    shard: Checked | None = None
    host: Host | None = None
    poll_seconds = 0.0

    def load(self, recipe: bytes, marker: tuple[system.Handle, int, int]) -> None:
        self._running = map_marker(*marker)
        self._recipe: Recipe = pickle.loads(recipe)

    def probe(self) -> tuple[int, int]:
        return self._recipe.probe()

    def build(self, copies: range, each: int) -> tuple[Spec, bool]:
        self.shard = self._recipe.build(copies, each, self._running)
        self.shard.running = self._running
        return self.shard.spec, self.shard.lockstep

    def attach(self, handle: system.Handle, spec: Spec, worlds: slice, may_poll: bool) -> None:
        assert self.shard is not None
        board = Board.lay_out(spec, partial(system.map_block, handle))
        self.host = Host(self.shard, board.part(worlds), spec)
        self.poll_seconds = _POLL_SECONDS if may_poll else 0.0


def main(descriptor: str) -> None:
    channel = Channel(system.connect(descriptor))
    system.follow_the_caller()
    builder = _Builder()
    with suppress(EOFError, OSError):
        while True:
            deadline = time.perf_counter() + builder.poll_seconds
            while not channel.wait(0) and time.perf_counter() < deadline:
                system.give_way()
            message = channel.receive()
            if message == b"close":
                break
            channel.send(_answer(builder.host or builder, message))
    try:
        if builder.shard is not None:
            builder.shard.close()
    except SimulatorError as error:
        with suppress(OSError):
            channel.send(pickle.dumps(error))


def _answer(target: Host | _Builder, message: bytes) -> bytes:
    method, answer = "reading a request", None
    try:
        method, *args = pickle.loads(message) if message else ADVANCE
        answer = getattr(target, method)(*args)
    except (UsageError, SimulatorError) as error:
        answer = error
    except Exception as error:
        answer = blame(error, 0, f"a worker's {method}")
    return b"" if answer is None else _dump(answer, method, target)


def _dump(answer: Any, method: str, target: Host | _Builder) -> bytes:
    try:
        return pickle.dumps(answer) if _is_plain(answer, method) else bytes(cloudpickle.dumps(answer))
    except Exception as error:
        if method == "ask":
            return pickle.dumps(UsageError(f"the result cannot be sent from a worker: {error}"))
        what, world = "the spaces", 0
        if isinstance(target, Host):
            what, world = "info", next(_unsendable_rows(answer), 0) // target.agents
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
