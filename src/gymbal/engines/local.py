"""Several Envs side by side, in this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all
from gymbal.batch.base import BatchEnv, close_all
from gymbal.batch.specs import join_specs
from gymbal.core.arguments import Seeds
from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error
from gymbal.core.step import Step
from gymbal.engines.engine import Engine, Requests
from gymbal.engines.host import Host


class LocalEngine(Engine):
    """With `remake`, which builds the shard of some worlds anew, it `tolerates_faults`."""

    def __init__(
        self, shards: Sequence[BatchEnv], start: int, remake: Callable[[slice], BatchEnv] | None = None
    ) -> None:
        super().__init__([shard.spec for shard in shards], all(s.lockstep for s in shards), bytearray, start)
        self._shards, self._remake, self.tolerates_faults = list(shards), remake, remake is not None
        self._hosts = [self._host(index) for index in range(len(shards))]
        self._broken: set[int] = set()

    def warm_up(self) -> None:
        for shard in self._shards:
            shard.warm_up()

    def _host(self, index: int) -> Host:
        return Host(self._shards[index], self._board.part(self._worlds[index]), self.spec)

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        if has_all(where):
            self._broken.clear()
        return super()._reset(seeds, where, options)

    def _exchange(self, requests: Requests, keeps_errors: bool = False) -> list[Any]:
        answers = []
        for shard, (method, *args) in requests.items():
            self.running[0] = start = self._worlds[shard].start
            try:
                answers.append(getattr(self._hosts[shard], method)(*args))
            except UsageError as refusal:
                answers.append(refusal)
            except SimulatorError as error:
                if not keeps_errors:
                    raise as_simulator_error(error, start, method) from error.__cause__
                answers.append(as_simulator_error(error, start, method))
        self.running[0] = -1
        return answers

    def _give_up(self, shard: int) -> None:
        self._broken.add(shard)

    def _missing(self) -> list[int]:
        return sorted(self._broken)

    def _replace(self, shards: Sequence[int]) -> None:
        assert self._remake is not None
        for index in shards:
            old, self.running[0] = self._shards[index], self._worlds[index].start
            with suppress(SimulatorError):
                old.close()
            self._shards[index] = new = self._remake(self._worlds[index])
            join_specs([old.spec, new.spec])
            self._hosts[index] = self._host(index)
            self._broken.remove(index)
        self.running[0] = -1

    def _close(self) -> None:
        close_all((at.start, shard.close) for at, shard in zip(self._worlds, self._shards, strict=True))
