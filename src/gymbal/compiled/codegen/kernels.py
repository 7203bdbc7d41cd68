"""A simulator's machine code."""

from __future__ import annotations

import inspect
import math
import os
import re
from functools import cached_property
from itertools import takewhile
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from gymbal.batch.actions import integer_bounds
from gymbal.batch.layout import Layout
from gymbal.compiled import generator as words
from gymbal.compiled import table
from gymbal.compiled.codegen import cloning, generator, loops, safety, world
from gymbal.compiled.codegen.fingerprint import fingerprint, foreign_overloads
from gymbal.compiled.simulator import Simulator
from gymbal.core.errors import UsageError

_BY_DIGEST: dict[str, Kernels] = {}
_GLOBAL_GENERATOR = re.compile(r"@numba_get_(np|py)_random_state\b")


def kernels_for(simulator: Simulator) -> Kernels:
    """The simulator's kernels, which all simulators with the same code and constants share."""
    space = simulator.action_space
    size = math.prod(space.shape or ())
    number = types.float64 if np.dtype(space.dtype).kind == "f" else types.int64
    bounds = integer_bounds(space) or (-math.inf, math.inf)
    lowest, highest = (tuple(np.broadcast_to(side, space.shape or ()).ravel().tolist()) for side in bounds)
    (obs,) = Layout("observation", simulator.observation_space).leaves
    constants = {
        "reset": simulator.reset,
        "step": simulator.step,
        "observe": simulator.observe,
        "WORLD": world.WorldType(table.columns(simulator)),
        "ACTION": types.UniTuple(number, size) if space.shape else number,
        "LOWEST": lowest,
        "HIGHEST": highest,
        "OBS_SIZE": len(table.observation_columns(simulator)),
        "OBS_TYPE": numba.from_dtype(obs.dtype),
        "OBS_IS_FLOAT": obs.dtype.kind == "f",
        "OBS_RANGE": (float(obs.limits[0]), min(obs.limits[1] + 1.0, 2.0**63)),
    }
    arrays = [
        types.Array(numba.from_dtype(each.dtype), 1 + len(each.shape or ()), "C")
        for each in (space, simulator.observation_space)
    ]
    kit = [inspect.getsource(module) for module in (cloning, generator, loops, safety, table, words, world)]
    tag, is_whole = fingerprint(constants, arrays, kit, np.__version__, os.environ.get("NUMBA_BOUNDSCHECK"))
    if tag not in _BY_DIGEST:
        for template in foreign_overloads():  # or Numba would keep the constants of an earlier `make`
            template._impl_cache.clear()
        _BY_DIGEST[tag] = Kernels(tag, is_whole, constants, *arrays)
    return _BY_DIGEST[tag]


class Kernels:
    """The functions of `loops`, compiled. They do not check the types of their arguments."""

    def __init__(
        self, tag: str, is_cached: bool, constants: dict[str, Any], actions: Any, observations: Any
    ) -> None:
        scope = {**vars(loops), **constants}
        for name, value in vars(loops).items():
            if isinstance(value, FunctionType):
                scope[name] = FunctionType(value.__code__, scope)
        self._is_cached = is_cached
        cloner = cloning.Cloner(tag)
        # Cloning fixes every constant as the digest saw it.
        self._loops = {
            name: cloner.compile(scope[name], cache=is_cached, nogil=True, boundscheck=False)
            for name in ("reset_some", "step_some", "step_and_reset")
        }
        where, outcome = types.boolean[::1], (types.float32[::1], types.boolean[:, ::1])
        cells = types.float64[:, :, ::1]
        tiles = types.int64, types.int64, cells
        self.reset_some = self._compile("reset_some", cells, where, observations)
        self.step_some = self._compile("step_some", *tiles, actions, where, observations, *outcome)
        block = observations.copy(ndim=observations.ndim + 1)
        self._pair_signature = (*tiles, actions, block, block, types.float32[:, ::1], outcome[1])

    @cached_property
    def step_and_reset(self) -> Any:
        """The kernel that also resets. It is slow to compile, so that waits for its first use."""
        return self._compile("step_and_reset", *self._pair_signature)

    def _compile(self, name: str, *signature: Any) -> Any:
        loop = self._loops[name]
        try:
            kernel = loop.compile(signature)
        except (NumbaError, UnsupportedBytecodeError, AttributeError) as error:
            raise UsageError(f"Numba cannot compile this simulator: {_cause(error)}") from None
        # Code that may reach such a generator is never cached, so Numba has its source to show.
        if not self._is_cached and _GLOBAL_GENERATOR.search(loop.inspect_llvm(signature)):
            raise UsageError(
                "a compiled simulator cannot use np.random or random, which no seed reaches: draw from "
                "the world's own generator, with world.uniform, integers, standard_normal or shuffle"
            )
        return kernel


def _cause(error: Exception) -> str:
    """Numba's message, down to the last of the user's calls that led there."""
    text = re.sub(r"(?m)^(Failed in nopython mode pipeline|During: (?!typing of call)).*\n?", "", str(error))
    lines = takewhile(lambda line: "loops.py" not in line, text.splitlines())
    return "\n".join(line for line in lines if line.strip())
