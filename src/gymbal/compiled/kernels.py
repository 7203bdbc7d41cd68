"""A simulator's machine code."""

from __future__ import annotations

import inspect
import math
from functools import cached_property
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types

from gymbal.compiled import loops, table, world
from gymbal.compiled.cloning import Cloner, digest
from gymbal.compiled.simulator import Simulator
from gymbal.core.actions import integer_bounds
from gymbal.core.errors import UsageError

_BY_DIGEST: dict[str, Kernels] = {}


def kernels_for(simulator: Simulator) -> Kernels:
    space = simulator.action_space
    size = math.prod(space.shape or ())
    number = types.float64 if np.dtype(space.dtype).kind == "f" else types.int64
    bounds = integer_bounds(space) or (-math.inf, math.inf)
    lowest, highest = (tuple(np.broadcast_to(side, space.shape or ()).ravel().tolist()) for side in bounds)
    particulars = {
        "reset": simulator.reset,
        "step": simulator.step,
        "observe": simulator.observe,
        "WORLD": world.WorldType(table.columns(simulator)),
        "ACTION": types.UniTuple(number, size) if space.shape else number,
        "LOWEST": lowest,
        "HIGHEST": highest,
        "SEEN": len(table.observation_columns(simulator)),
        "SEEN_IS_FLOAT": np.dtype(simulator.observation_space.dtype).kind == "f",
    }
    arrays = [
        types.Array(numba.from_dtype(each.dtype), 1 + len(each.shape or ()), "C")
        for each in (space, simulator.observation_space)
    ]
    kit = [inspect.getsource(module) for module in (loops, table, world)]
    tag = digest(list(particulars.items()), arrays, kit)
    if tag not in _BY_DIGEST:
        _BY_DIGEST[tag] = Kernels(tag, particulars, *arrays)
    return _BY_DIGEST[tag]


class Kernels:
    """The functions of `loops`, compiled. They do not check the types of their arguments."""

    def __init__(self, tag: str, particulars: dict[str, Any], actions: Any, observations: Any) -> None:
        scope = {**vars(loops), **particulars}
        for name, value in vars(loops).items():
            if isinstance(value, FunctionType):
                scope[name] = FunctionType(value.__code__, scope)
        cloner = Cloner(tag)
        # Cloning fixes every constant as the digest saw it.
        self._loops = {
            n: cloner.compile(scope[n], cache=True) for n in ("reset_some", "step_some", "advance")
        }
        where, outcome = types.boolean[::1], (types.float32[::1], types.boolean[:, ::1])
        self.reset_some = self._compile("reset_some", where, observations)
        self.step_some = self._compile("step_some", actions, where, observations, *outcome)
        self._advance_takes = (actions, observations, observations, *outcome)

    @cached_property
    def advance(self) -> Any:
        """Only `AutoReset` needs it, and it is the slowest to compile."""
        return self._compile("advance", *self._advance_takes)

    def _compile(self, name: str, *arguments: Any) -> Any:
        try:
            return self._loops[name].compile((types.float64[:, :, ::1], *arguments))
        except (numba.core.errors.NumbaError, numba.core.errors.UnsupportedBytecodeError) as error:
            raise UsageError(f"Numba cannot compile this simulator: {error}") from error
