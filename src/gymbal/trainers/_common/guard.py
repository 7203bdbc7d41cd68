"""The check that an adapter has seen everything that its Env did."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gymbal.core.env import Env
from gymbal.core.errors import UsageError

_MOVED = (
    "these worlds have been stepped or reset from outside this adapter: reset all of its envs first, or give "
    "an evaluation an Env of its own"
)


class Guard:
    """A check that refuses an adapter's calls after one has failed halfway, or someone else moved its Env.

    The adapter's masks and returns, and the observation that its learner acts on, would be out of date.
    """

    def __init__(self, env: Env) -> None:
        self._status = env._call_status
        self._moves: int | None = None

    def is_current(self) -> bool:
        """Whether the adapter has seen everything that its Env did."""
        return self._moves is None or (self._status.moves == self._moves and not self._status.refusal)

    def check(self) -> None:
        if not self.is_current():
            raise UsageError(self._status.refusal or _MOVED)

    @contextmanager
    def call(self, resets_all: bool = False) -> Iterator[None]:
        """Enclose one step, reset or restore."""
        status, moves = self._status, self._status.moves
        if not resets_all and (status.refusal or moves != self._moves):
            self.check()
        try:
            yield
        except BaseException as error:
            status.note_failure(error, moves)
            raise
        self._moves = status.moves
