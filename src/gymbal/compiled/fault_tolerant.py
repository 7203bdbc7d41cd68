"""A compiled batch in which a world that fails takes no other with it."""

from __future__ import annotations

from collections.abc import Callable

from gymbal.arrays.backend import Array
from gymbal.batch.faults import Fault
from gymbal.compiled.batch import CompiledBatch
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.errors import SimulatorError
from gymbal.core.step import Step


class FaultTolerantBatch(CompiledBatch):
    """A batch that undoes a failed call and makes it again without that world, since a kernel stops there."""

    tolerates_faults = True

    def rebuild(self, where: Array) -> Array:
        for name in self._simulator.state:
            self._table.write(name, 0.0, where)
        return where

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        return self._try(lambda rest: CompiledBatch._reset(self, seeds, rest, options), where, in_reset=True)

    def _step(self, actions: list[Array], where: Array) -> Step:
        return self._try(lambda rest: CompiledBatch._step(self, actions, rest), where, in_reset=False)

    def _try(self, do: Callable[[Array], Step], where: Array, in_reset: bool) -> Step:
        before, rest = self._table.array.copy(), where.copy()
        while True:
            try:
                return do(rest.copy())
            except SimulatorError as error:
                if not rest[error.world]:
                    raise
                self._table.array[...] = before
                rest[error.world] = self._live[error.world] = False
                self.faults.append(Fault.of_one_world(error, in_reset))
