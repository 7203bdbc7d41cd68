"""`Status`, which says whether a stack of layers may be called, and `is_evaluating`."""

from __future__ import annotations

from contextvars import ContextVar

from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.masks import FrozenMask
from gymbal.core.errors import UsageError
from gymbal.core.latest import LatestStep

NEW = "step came before reset: call reset() first"
CLOSED = "this env is closed"
BROKEN = "the last call failed part of the way: only a reset of all worlds or close() may follow"
EVALUATED = "`evaluate` has ended the episodes of these worlds: reset them, or evaluate on an env of its own"
BYPASSED = "only an inner env has been reset: reset the outermost layer"
IN_HOOK = (
    "a wrapper's hook cannot call the inner env, whose worlds may have restarted by then: "
    "override `step` or `reset` instead"
)

evaluating = ContextVar("evaluating", default=False)


def is_evaluating() -> bool:
    """Whether `evaluate` is running. It is true in every layer of its env, also in workers.

    A wrapper that learns, or that counts towards a curriculum, should stand still meanwhile.
    """
    return evaluating.get()


class Status:
    """The state of the calls to one stack: an Env and the wrappers around it, which all share this object."""

    __slots__ = (
        "cut",
        "driver",
        "failed_resets",
        "latest",
        "moves",
        "refusal",
        "resets",
        "stops",
        "validates",
        "world_done",
    )

    def __init__(self, validates: bool = False) -> None:
        self.validates = validates
        """The innermost Env checks calls and actions, as all that come from `make` do."""
        self.refusal: str | None = None
        """Why a step is refused just now, if it is."""
        self.moves = 0
        """A count that grows whenever worlds move."""
        self.resets = 0
        """A count that grows with each reset of the innermost Env, and with each stop."""
        self.failed_resets = 0
        """How often a restart has made a world's reset again, which it does from another seed."""
        self.stops = 0
        """How often the episodes were given up. Each layer must have been reset since."""
        self.driver: object = None
        """The token of the `AutoReset` that has begun the present episodes."""
        self.world_done: FrozenMask | None = None
        """The latest `world_done` on its way out, in which a wrapper's own cuts show."""
        self.cut: Array | None = None
        """During a wrapper's reset: the worlds that it has ended, unknown to a counter inside it."""
        self.latest = LatestStep()

    def stop(self, refusal: str) -> None:
        self.refusal, self.stops, self.resets = refusal, self.stops + 1, self.resets + 1

    def check_step(self, stops_at_reset: int | None) -> None:
        """Raise UsageError unless a layer may step whose latest reset came at this count of stops."""
        if self.refusal or stops_at_reset not in (None, self.stops):
            raise UsageError(self.refusal or BYPASSED)

    def check_reset(self, where: Array) -> None:
        """Raise UsageError unless the worlds in `where` may be reset."""
        if self.refusal is IN_HOOK or (self.refusal is BROKEN and not where.all()):
            raise UsageError(self.refusal)
        if self.cut is not None and (lost := self.cut & to_numpy(where)).any():
            self.stop(BROKEN)
            raise UsageError(
                f"a wrapper has cut the episode of world {lost.argmax()} short, which the Monitor, Video or "
                "Record inside it would miss: put that outside the wrapper"
            )

    def note_failure(self, error: BaseException, moves: int) -> None:
        """Refuse further steps, unless `error` is a refusal that came while the count was still `moves`."""
        if self.moves != moves or not isinstance(error, UsageError):
            self.stop(BROKEN)
        elif self.refusal is IN_HOOK:
            self.refusal = None
