"""Several Envs side by side, in this process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gymbal.core.checked import Checked, close_all
from gymbal.core.errors import SimulatorError, UsageError, blame
from gymbal.engines.engine import Engine, Requests
from gymbal.engines.host import Host


class LocalEngine(Engine):
    def __init__(self, shards: Sequence[Checked], start: int) -> None:
        super().__init__([shard.spec for shard in shards], all(s.lockstep for s in shards), bytearray, start)
        self._shards = shards
        self._hosts = [
            Host(shard, self._board.part(at), self.spec)
            for shard, at in zip(shards, self._worlds, strict=True)
        ]

    def _exchange(self, requests: Requests) -> list[Any]:
        answers = []
        for shard, (method, *args) in requests.items():
            self.running[0] = start = self._worlds[shard].start
            try:
                answers.append(getattr(self._hosts[shard], method)(*args))
            except UsageError as refusal:
                answers.append(refusal)
            except SimulatorError as error:
                raise blame(error, start, method) from error.__cause__
        self.running[0] = -1
        return answers

    def _close(self) -> None:
        close_all((at.start, shard.close) for at, shard in zip(self._worlds, self._shards, strict=True))
