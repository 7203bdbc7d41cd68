"""How a failure travels under `on_error="restart"`: in info, which every engine joins row by row anyway."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import SimulatorError
from gymbal.core.step import Info

Fault: TypeAlias = tuple[SimulatorError, Array]
"""An error, and the consecutive worlds that it has cost."""

_FAULT = "gymbal.fault"
CRASH_REASON = "crash_reason"


def fault_info(faults: Iterable[Fault], num_envs: int, agents: int) -> Info:
    """For the `info` of a shard's Step, whose rows of those worlds then mean nothing."""
    column = np.full(num_envs, None, object)
    for error, worlds in faults:
        # Counted from the first world that is lost, it stays right wherever the rows go.
        column[worlds] = SimulatorError(error.problem, error.world - int(worlds[0]), error.traceback)
    column = column.repeat(agents)
    return {_FAULT: column, f"_{_FAULT}": np.not_equal(column, None)}  # type: ignore[call-overload]


def take_faults(info: Info, agents: int) -> list[Fault]:
    """They are removed from `info`."""
    if _FAULT not in info:
        return []
    column, present = info.pop(_FAULT)[::agents], info.pop(f"_{_FAULT}")[::agents]
    lost: dict[SimulatorError, list[int]] = {}
    for world in np.flatnonzero(present).tolist():
        lost.setdefault(column[world], []).append(world)
    return [(SimulatorError(e.problem, at[0] + e.world, e.traceback), np.array(at)) for e, at in lost.items()]
