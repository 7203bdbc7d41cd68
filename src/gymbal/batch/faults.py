"""Failures that a batch survives under `on_error="restart"`. They travel beside a Step, never inside it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import SimulatorError

CRASH_REASON = "crash_reason"
"""The entry of info that says why a crashed row's episode was cut short."""


class WorkerLostError(SimulatorError):
    """A worker died or hung, and took all of its simulators with it."""


class Fault(NamedTuple):
    """An error, and the worlds that it has cost. Their rows of that call's Step mean nothing."""

    error: SimulatorError
    worlds: range
    in_reset: bool

    @classmethod
    def of_one_world(cls, error: SimulatorError, in_reset: bool) -> Fault:
        return cls(error, range(error.world, error.world + 1), in_reset)

    def shifted(self, offset: int) -> Fault:
        """The same fault in a larger batch, where its shard begins at world `offset`."""
        worlds = range(self.worlds.start + offset, self.worlds.stop + offset)
        return Fault(shift_error(self.error, offset), worlds, self.in_reset)


def shift_error(error: SimulatorError, offset: int) -> SimulatorError:
    """The same error in a larger batch, where its shard begins at world `offset`."""
    kind = WorkerLostError if isinstance(error, WorkerLostError) else SimulatorError
    shifted = kind(error.problem, error.world + offset, error.traceback)
    shifted.__cause__ = error.__cause__
    return shifted


def lost_worlds(faults: Iterable[Fault], num_envs: int) -> Array:
    """A `[num_envs]` mask of the worlds that these faults have cost."""
    lost = np.zeros(num_envs, bool)
    for fault in faults:
        lost[fault.worlds.start : fault.worlds.stop] = True
    return lost
