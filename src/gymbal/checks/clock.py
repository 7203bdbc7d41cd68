"""`Clock`: the time that the checks may take, and how far they are."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STAGES = (
    "building",
    "the autoreset mode",
    "the first episodes",
    "the long run",
    "a seed's replay",
    "identical worlds",
    "dependent worlds",
    "last observations",
    "the time limit",
    "snapshots",
)
"""The checks, in their order."""


class OutOfTimeError(Exception):
    """The checks have used their time."""


class Clock:
    """A deadline, which each call of the simulator is checked against, and the stage that is running."""

    def __init__(
        self,
        seconds: float = math.inf,
        progress: Callable[[str, int], None] = lambda stage, calls: None,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        """`progress` is told the stage, and the calls of the simulator so far."""
        self.stage, self._calls = STAGES[0], 0
        self._deadline, self._progress, self._now = now() + seconds, progress, now

    def begin(self, stage: str) -> None:
        self.stage = stage
        self._progress(stage, self._calls)

    def tick(self) -> None:
        """Count a call of the simulator that is about to be made, or raise OutOfTimeError."""
        if self._now() >= self._deadline:
            raise OutOfTimeError
        self._calls += 1
        self._progress(self.stage, self._calls)

    def timer(self, part: float) -> Callable[[], bool]:
        """A function that tells whether this part of the time that is left now has passed."""
        due = (now := self._now()) + part * (self._deadline - now)
        return lambda: self._now() >= due

    @contextmanager
    def share(self, part: float) -> Iterator[None]:
        """Give a block only this part of the time that is left."""
        deadline, now = self._deadline, self._now()
        self._deadline = now + part * (deadline - now)
        try:
            yield
        finally:
            self._deadline = deadline
