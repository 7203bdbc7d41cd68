"""The memory that a batch needs, and the refusal of one that would not fit."""

from __future__ import annotations

import psutil

from gymbal.batch.layout import Layout
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec

# How many copies of a row's arrays may exist at once, among the batch, an engine and the caller.
_ARRAY_COPIES = 6
# Less growth than this may be imports and caches, not worlds.
_LEAST_GROWTH = 32 * 2**20

LEAST_BYTES_PER_WORLD = 1024
"""The least memory that a world of a simulator written in Python takes."""


def require_memory(num_envs: int, bytes_each: int, available: int) -> None:
    """Raise UsageError unless the worlds fit in the `available` bytes."""
    if num_envs * bytes_each > available:
        raise UsageError(
            f"{num_envs:,} worlds need about {num_envs * bytes_each // 2**20:,} MiB of memory, but "
            f"{available // 2**20:,} MiB are available: at most {available // bytes_each:,} worlds fit"
        )


def array_bytes(spec: Spec) -> int:
    """The memory that one world's observations and actions take."""
    row = (
        Layout("observation", spec.observation_space).row_bytes
        + Layout("action", spec.action_space).row_bytes
    )
    return _ARRAY_COPIES * len(spec.agents) * row


class GrowthWatch:
    """A measure of the memory that the first worlds take. It refuses a batch that would not fit."""

    def __init__(self, num_envs: int, available: int) -> None:
        self._num_envs = num_envs
        self._available = available
        self._last_measure: tuple[int, int] | None = None
        self._was_too_much = False

    def note(self, built: int) -> None:
        """Note the number of worlds built. It measures at each doubling, and refuses after two jumps."""
        if self._last_measure and built < 2 * self._last_measure[0]:
            return
        resident = psutil.Process().memory_info().rss
        if self._last_measure:
            growth = resident - self._last_measure[1]
            each = growth // (built - self._last_measure[0])
            if self._was_too_much and growth >= _LEAST_GROWTH:
                require_memory(self._num_envs, each, self._available)
            self._was_too_much = each * self._num_envs > self._available
        self._last_measure = built, resident
