"""A simulator's kernels: the constants that fill in the templates, and the types of their arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from gymnasium import spaces
from numba import types

from gymbal.batch.actions import mask_sizes
from gymbal.batch.layout import Layout
from gymbal.compiled.codegen import loops, moves, record_loops
from gymbal.compiled.codegen.actions import action_bounds
from gymbal.compiled.codegen.templates import fill_templates
from gymbal.compiled.codegen.world import WorldType
from gymbal.compiled.layouts import observation_columns, scalar_dtype
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.table import LANES

_TABLE, _MASK, _BLOCK = types.float64[:, :, ::1], types.boolean[::1], types.uint8[::1]
_RANGE = types.int64, types.int64


class ScalarKernels:
    """The functions of `loops`, compiled."""

    def __init__(self, simulator: Simulator) -> None:
        (obs,) = Layout("observation", simulator.observation_space).leaves
        self._actions, self._observations = _rows_of(simulator.action_space), _rows_of(obs.space)
        lowest, highest = action_bounds(simulator.action_space)
        constants = _constants(simulator, WorldType(scalar_dtype(simulator), LANES)) | {
            "LOWEST": tuple(lowest.tolist()),
            "HIGHEST": tuple(highest.tolist()),
            "OBS_SIZE": len(observation_columns(simulator)),
            "OBS_TYPE": numba.from_dtype(obs.dtype),
            "OBS_IS_FLOAT": obs.dtype.kind == "f",
            "OBS_RANGE": (float(obs.limits[0]), min(obs.limits[1] + 1.0, 2.0**63)),
        }
        self._templates = fill_templates([loops], constants, ["reset_some", "step_some", "step_and_reset"])
        results = self._observations, types.float32[:, ::1], types.boolean[:, ::1], types.boolean
        # The step comes first, since most mistakes lie there and the user waits for their error.
        self.step_some = self._templates.compile("step_some", *_RANGE, _TABLE, self._actions, _MASK, *results)
        self.reset_some = self._templates.compile("reset_some", _TABLE, _MASK, self._observations)

    def step_and_reset(self) -> Callable[..., int]:
        """The kernel that also resets. It is slow to compile, so that waits for its first use."""
        block = self._observations.copy(ndim=self._observations.ndim + 1)
        results = block, block, types.float32[:, ::1], types.boolean[:, ::1]
        return self._templates.compile("step_and_reset", *_RANGE, _TABLE, self._actions, *results)


def record_kernel(simulator: Simulator, dtype: np.dtype[Any]) -> Callable[..., int]:
    """`record_loops.run`, compiled for worlds of this dtype."""
    templates = fill_templates([moves, record_loops], record_constants(simulator, dtype), ["run"])
    actions = _rows_of(simulator.action_space)
    return templates.compile("run", *_RANGE, _TABLE, types.int64, actions, _MASK, *[_BLOCK] * 4)


def record_constants(simulator: Simulator, dtype: np.dtype[Any]) -> dict[str, Any]:
    """The values of the constants in `moves` and `record_loops`."""
    agents, space = len(simulator.agents), simulator.action_space
    return _constants(simulator, WorldType(dtype)) | {
        "legal": simulator.legal,
        "AGENTS": agents,
        "ACTION_SIZE": math.prod(space.shape or ()),
        "MASK_SIZES": tuple(mask_sizes(space)) if simulator.legal else (1,),
        "IS_GAME": simulator.is_game,
        "TURN_BASED": bool(simulator.turn_based),
        "HOLDS_DEPARTED": dtype["_rows"].shape != (agents,),
        "IS_MASKED": simulator.legal is not None,
        "IS_DICT": isinstance(simulator.observation_space, spaces.Dict),
        "FILLS_OBSERVATION": simulator.fills_observation,
    }


def _constants(simulator: Simulator, world: WorldType) -> dict[str, Any]:
    space = simulator.action_space
    number = types.float64 if np.dtype(space.dtype).kind == "f" else types.int64
    return {
        "reset": simulator.reset,
        "step": simulator.step,
        "observe": simulator.observe,
        "WORLD": world,
        "ACTION": types.UniTuple(number, math.prod(space.shape)) if space.shape else number,
    }


def _rows_of(space: spaces.Space[Any]) -> Any:
    """The type of an array with a row of this space for each row of a batch."""
    return types.Array(numba.from_dtype(space.dtype), 1 + len(space.shape or ()), "C")
