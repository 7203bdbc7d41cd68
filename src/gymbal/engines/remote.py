"""An engine whose shards are in workers."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all
from gymbal.batch.specs import join_specs
from gymbal.core.arguments import Seeds
from gymbal.core.errors import as_simulator_error
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.engines.backends.base import Backend
from gymbal.engines.engine import Engine, Requests, accepted
from gymbal.engines.pool import Pool, dump
from gymbal.engines.shard_server import Recipe


class RemoteEngine(Engine):
    """`timeouts` are those of `Pool`."""

    def __init__(
        self,
        recipe: Recipe,
        site: Backend,
        workers: int,
        timeouts: tuple[float, float],
        tolerates_faults: bool,
    ) -> None:
        self._site, self.tolerates_faults = site, tolerates_faults
        self._pool = pool = Pool(site, workers, *timeouts)
        try:
            self._recipe = dump(recipe, "the source")
            self._launch(range(workers))
            copies, self._each = self._demand({0: ("probe",)})[0]
            used = min(workers, copies)
            for spare in range(used, workers):
                pool.kill(spare)
            self._copies = [range(copies * i // used, copies * (i + 1) // used) for i in range(used)]
            pool.worlds = [range(part.start * self._each, part.stop * self._each) for part in self._copies]
            specs, locksteps = zip(*self._build(range(used)), strict=True)
            self._specs: Sequence[Spec] = specs
            super().__init__(specs, all(locksteps), site.allocate)
            self._attach(range(used))
        except BaseException:
            pool.close()
            raise

    def has_lost_workers(self) -> bool:
        return bool(self._missing())

    def _exchange(self, requests: Requests, keeps_errors: bool = False) -> list[Any]:
        return self._pool.exchange(requests, keeps_errors)

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        if has_all(where) and not self.tolerates_faults:
            self._revive()
        return super()._reset(seeds, where, options)

    def _revive(self) -> None:
        """Replace the workers whose loss has been reported."""
        for loss in self._pool.take_stock(len(self._copies))[:1]:
            raise loss
        self._replace(self._missing())

    def _close(self) -> None:
        errors = self._pool.close()
        del self._board, self._second
        if errors:
            first = min(errors)
            raise as_simulator_error(pickle.loads(errors[first]), self._worlds[first].start, "close")

    def _give_up(self, shard: int) -> None:
        self._pool.kill(shard)

    def _missing(self) -> list[int]:
        return self._pool.missing(len(self._copies))

    def _replace(self, shards: Sequence[int]) -> None:
        try:
            self._launch(shards)
            for index, (spec, _) in zip(shards, self._build(shards), strict=True):
                join_specs([self._specs[index], spec])
            self._attach(shards)
        except BaseException:
            for index in shards:
                self._pool.kill(index)
            raise

    def _launch(self, workers: Sequence[int]) -> None:
        self._demand({index: ("load", self._recipe, self._pool.start(index)) for index in workers})

    def _build(self, workers: Sequence[int]) -> list[tuple[Spec, bool]]:
        return self._demand({index: ("build", self._copies[index], self._each) for index in workers})

    def _attach(self, workers: Sequence[int]) -> None:
        boards = {i: self._site.connect(i, self._board, self.spec, self._worlds[i]) for i in workers}
        self._demand({i: ("attach", board, self.spec, len(self._copies)) for i, board in boards.items()})

    def _demand(self, requests: Requests) -> list[Any]:
        return accepted(self._pool.exchange(requests))
