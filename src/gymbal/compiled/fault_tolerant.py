"""A compiled batch in which a world that fails takes no other with it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.batch.faults import Fault, fault_info
from gymbal.compiled.batch import CompiledBatch
from gymbal.core.arguments import Seeds
from gymbal.core.errors import SimulatorError
from gymbal.core.step import Step


class FaultTolerantBatch(CompiledBatch):
    """A batch that undoes a failed call and makes it again without that world, since a kernel stops there."""

    tolerates_faults = True

    def rebuild(self, where: Array) -> Array:
        for name in self._simulator.state:
            self._table.write(name, 0.0, where)
        return where

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        return self._try(lambda rest: CompiledBatch._reset(self, seeds, rest, options), where)

    def _step(self, actions: list[Array], where: Array) -> Step:
        return self._try(lambda rest: CompiledBatch._step(self, actions, rest), where)

    def _try(self, do: Callable[[Array], Step], where: Array) -> Step:
        before, rest, faults = self._table.array.copy(), where.copy(), list[Fault]()
        while True:
            try:
                step = do(rest.copy())
                break
            except SimulatorError as error:
                if not rest[error.world]:
                    raise
                self._table.array[...] = before
                rest[error.world] = self._live[error.world] = False
                faults.append((error, np.array([error.world])))
        if faults:
            step.info = fault_info(faults, len(where), 1)
        return step
