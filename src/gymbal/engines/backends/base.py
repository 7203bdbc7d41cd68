"""What differs among the places where workers run. All else is in `pool.py` and `remote.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from gymbal.core.spec import Spec
from gymbal.engines.buffers import StepBuffers


class WorkerHandle(ABC):
    """The way to one `ShardServer`. The two take turns."""

    wait: Callable[[float], object]
    """`milliseconds ->` whether `receive` would return, or raise, at once."""

    def __init__(self, map_marker: Callable[[], memoryview]) -> None:
        self.map_marker = map_marker
        """It is called in the worker, and gives the place where that notes its running world."""
        self.owes = ""
        """The request whose answer we do not have."""
        self.since = 0.0
        self.has_done: set[str] = set()
        self.is_torn = False
        """A message is part of the way through."""

    @abstractmethod
    def send(self, message: bytes) -> None: ...

    @abstractmethod
    def receive(self) -> bytes:
        """Raises EOFError or OSError if the worker has gone."""

    @abstractmethod
    def has_ended(self) -> bool: ...

    @abstractmethod
    def fate(self) -> str:
        """What became of it, such as "was killed by SIGKILL"."""

    @abstractmethod
    def running(self) -> int:
        """The world of its shard whose simulator runs, or ran when it died. -1 for none, or if unknown."""

    @abstractmethod
    def ask_to_close(self) -> None: ...

    @abstractmethod
    def end(self, deadline: float) -> bytes:
        """Kill it, unless it has closed by then. Returns the error of its simulators' `close`, if any."""

    @abstractmethod
    def hang_up(self) -> None:
        """Let go of it, in a forked child."""


class Backend(ABC):
    @abstractmethod
    def launch(self, index: int) -> WorkerHandle: ...

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """The buffer of the engine's board."""

    @abstractmethod
    def connect(self, index: int, board: StepBuffers, spec: Spec, worlds: slice) -> Callable[[], StepBuffers]:
        """A function that gives worker `index`, when it calls it, what stands for its part of `board`."""

    @abstractmethod
    def wait_for_any(self, workers: Sequence[Any], milliseconds: float) -> None: ...

    @abstractmethod
    def release(self) -> None: ...
