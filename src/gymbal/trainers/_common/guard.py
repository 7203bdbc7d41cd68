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
    """Refuses an adapter's calls after one has failed halfway, or something else has moved its Env.

    The adapter's masks and returns, and the observation that its learner acts on, would be out of date.
    """

    def __init__(self, env: Env) -> None:
        self._status = env._call_status
        self._moves: int | None = None

    @contextmanager
    def call(self, resets_all: bool = False) -> Iterator[None]:
        """Enclose one step or reset."""
        status, moves = self._status, self._status.moves
        if not resets_all and self._moves is not None and (status.refusal or moves != self._moves):
            raise UsageError(status.refusal or _MOVED)
        try:
            yield
        except BaseException as error:
            status.note_failure(error, moves)
            raise
        self._moves = status.moves
