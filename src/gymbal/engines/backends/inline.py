"""The inline backend: shards that run in the caller's own process, one after another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gymbal.batch.base import new_marker
from gymbal.core.errors import SimulatorError
from gymbal.core.spec import Spec
from gymbal.engines.backends.base import Backend, WorkerHandle
from gymbal.engines.buffers import StepBuffers
from gymbal.engines.shard_server import Request, ShardServer


class InlineWorker(WorkerHandle):
    """A worker that carries out a request when its answer is asked for."""

    def __init__(self, running: memoryview) -> None:
        super().__init__(new_marker)
        self._server, self._running = ShardServer(), running
        self.wait = lambda milliseconds: True

    def send(self, message: Request) -> None:
        self._request = message

    def receive(self) -> Any:
        self._running[0] = self.worlds.start
        answer = self._server.serve(self._request)
        self._running[0] = -1
        return answer

    def close_error(self, seconds: float) -> SimulatorError | None:
        return self._server.close()

    def kill(self) -> None:
        self._server.close()


class Inline(Backend):
    """Workers that are plain objects. `running` is where this process notes its current world."""

    is_inline = True
    encode = decode = staticmethod(lambda message: message)

    def __init__(self, running: memoryview) -> None:
        self._running = running

    def launch(self, index: int) -> WorkerHandle:
        return InlineWorker(self._running)

    def connect(self, index: int, spec: Spec, worlds: range, part: StepBuffers) -> Callable[[], StepBuffers]:
        return lambda: part
