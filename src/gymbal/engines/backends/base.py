"""The interface of a backend: the place where an engine's workers run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from gymbal.core.errors import SimulatorError
from gymbal.core.spec import Spec
from gymbal.engines.backends.messages import decode_answer, encode_request
from gymbal.engines.buffers import StepBuffers


class WorkerHandle(ABC):
    """The caller's end of one `ShardServer`. The two take turns: a request, and then its answer."""

    wait: Callable[[float], object]
    """Wait for some milliseconds at most, and tell whether `receive` would return or raise at once."""

    def __init__(self, map_running: Callable[[], memoryview]) -> None:
        self.map_running = map_running
        """A function for the worker. It gives the memory in which the worker notes its current world."""
        self.worlds = range(1)
        self.pending = ""
        """The name of the request that awaits an answer, if there is one."""
        self.sent_at = 0.0
        self.seconds = 0.0
        """The time limit of the pending request."""
        self.warm: set[str] = set()
        """The requests that it has answered before, and that now have the shorter time limit."""
        self.is_interrupted = False
        """A message is part of the way through, so no other may follow."""

    @abstractmethod
    def send(self, message: Any) -> None:
        """Hand over a request. If the worker is gone or does not read it in time, `wait` shows that."""

    @abstractmethod
    def receive(self) -> Any:
        """The answer. Raises TimeoutError if it stalls, and EOFError or OSError if the worker has gone."""

    @abstractmethod
    def close_error(self, seconds: float) -> SimulatorError | None:
        """Wait for it to close, and return the error of its simulators' `close`. May raise TimeoutError."""

    @abstractmethod
    def kill(self) -> None:
        """End it now, unless it has ended, and release what it holds."""

    def exit_reason(self) -> str | None:
        """What became of a worker that is known to have ended, such as "was killed by SIGKILL"."""
        return None

    def current_world(self) -> int:
        """The world of its shard whose simulator runs, or ran when it died. Negative if none is known."""
        return -1

    def ask_to_close(self) -> None:  # noqa: B027
        """Have it close its simulators once it is through with the pending request."""

    def is_closing(self) -> bool:
        """After `ask_to_close`: it is through with the pending request."""
        return True

    def interrupt(self) -> None:  # noqa: B027
        """Have it give up the pending request, where a backend can."""

    def disconnect(self) -> None:  # noqa: B027
        """Release this process's hold on it, without ending it. A forked child does that."""


class Backend(ABC):
    """A place where workers run. `Pool` and `Engine` do everything that is the same in all places."""

    is_inline = False
    """Its workers run in the caller, and only while the caller asks for an answer."""
    shares_cores = False
    """Its workers compete with the caller for cores, so the order in which it waits for them matters."""
    encode: Callable[[Any], Any] = staticmethod(encode_request)
    decode: Callable[[Any], Any] = staticmethod(decode_answer)

    @abstractmethod
    def launch(self, index: int) -> WorkerHandle: ...

    @abstractmethod
    def connect(self, index: int, spec: Spec, worlds: range, part: StepBuffers) -> Callable[[], StepBuffers]:
        """A function for worker `index`. It gives the buffers that stand for `part`, the caller's."""

    def allocate(self, size: int) -> Any:
        """The memory for the caller's buffers."""
        return bytearray(size)

    def wait_for_any(self, workers: Sequence[Any], milliseconds: float) -> None:  # noqa: B027
        """Sleep until one of these workers has answered, or for so long."""

    def release(self) -> None:  # noqa: B027
        """Free what the backend holds, once all of its workers have ended."""
