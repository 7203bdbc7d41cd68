"""The process engine: a shard of many worlds in each worker, and shared memory for the arrays."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import partial
from typing import Any

from gymbal.core.arguments import Seeds
from gymbal.core.errors import blame
from gymbal.core.learning import is_evaluating
from gymbal.core.masks import has_all
from gymbal.core.records import Array, Spec, Step
from gymbal.core.specs import join_specs
from gymbal.engines import system
from gymbal.engines.engine import Engine, Requests, accepted
from gymbal.engines.pool import Pool, dump
from gymbal.engines.worker import Recipe

_SECONDS_TO_BOOT = 120.0
"""The least time that a worker has to start Python and import the simulator, whatever `timeout` is."""


def usable_cores() -> int:
    """The cores that this process may use, after its affinity and any container's quota."""
    from loky import cpu_count

    return int(cpu_count())


class ProcessEngine(Engine):
    def __init__(self, recipe: Recipe, workers: int, timeout: float) -> None:
        self._recipe = dump(recipe, "the source")
        self._timeout = timeout
        self._told: bool | None = False
        """What `is_evaluating` is in every worker, or None if they may differ."""
        self._pool = pool = Pool(workers)
        try:
            self._launch(range(workers))
            copies, self._each = self._demand({0: ("probe",)}, timeout)[0]
            used = min(workers, copies)
            for spare in range(used, workers):
                pool.kill(spare)
            self._copies = [range(copies * i // used, copies * (i + 1) // used) for i in range(used)]
            pool.worlds = [range(part.start * self._each, part.stop * self._each) for part in self._copies]
            specs, locksteps = zip(*self._build(range(used)), strict=True)
            self._specs: Sequence[Spec] = specs
            super().__init__(specs, all(locksteps), partial(system.map_block, pool.board))
            self._attach(range(used))
        except BaseException:
            pool.close()
            raise

    def _exchange(self, requests: Requests) -> list[Any]:
        if (value := is_evaluating.get()) is not self._told:
            self._told = None
            self._pool.tell_all(("set_evaluating", value), self._timeout)
            self._told = value
        return self._pool.exchange(requests, self._timeout)

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        if has_all(where) and (missing := self._pool.missing(len(self._copies), self._timeout)):
            self._replace(missing)
        return super()._reset(seeds, where, options)

    def _close(self) -> None:
        errors = self._pool.close()
        del self._board, self._second
        if errors:
            first = min(errors)
            raise blame(pickle.loads(errors[first]), self._worlds[first].start, "close")

    def _replace(self, workers: Sequence[int]) -> None:
        self._told = None
        try:
            self._launch(workers)
            for index, (spec, _) in zip(workers, self._build(workers), strict=True):
                join_specs([self._specs[index], spec])
            self._attach(workers)
        except BaseException:
            for index in workers:
                self._pool.kill(index)
            raise

    def _launch(self, workers: Sequence[int]) -> None:
        pool = self._pool
        for index in workers:
            pool.start(index)
        requests = {index: ("load", self._recipe, (pool.markers, index, pool.count)) for index in workers}
        self._demand(requests, max(self._timeout, _SECONDS_TO_BOOT))

    def _build(self, workers: Sequence[int]) -> list[tuple[Spec, bool]]:
        return self._demand({i: ("build", self._copies[i], self._each) for i in workers}, self._timeout)

    def _attach(self, workers: Sequence[int]) -> None:
        may_poll = len(self._copies) <= usable_cores()
        requests = {i: ("attach", self._pool.board, self.spec, self._worlds[i], may_poll) for i in workers}
        self._demand(requests, self._timeout)

    def _demand(self, requests: Requests, timeout: float) -> list[Any]:
        return accepted(self._pool.exchange(requests, timeout))
