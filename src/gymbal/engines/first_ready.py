"""`wait_for=k`: a step that does not wait for the slowest workers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.faults import Fault, fault_info, take_faults
from gymbal.core.arguments import Seeds, check_where
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.status import BROKEN
from gymbal.core.step import Step
from gymbal.engines.engine import Requests
from gymbal.engines.pending import PendingSteps
from gymbal.engines.remote import RemoteEngine


class FirstReady(RemoteEngine):
    """A shard is in flight from its request until its answer lands in the mailbox.

    Meanwhile its part of the board is its own, and any other request for it waits for the landing.
    """

    def __init__(self, wait_for: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not self.spec.can_pause:
            self._pool.close()
            raise UsageError("wait_for needs worlds that can pause, and these cannot: leave it out")
        self.spec, self.lockstep = replace(self.spec, first_ready=True), False
        self._wait_for, self._mail = wait_for, PendingSteps(self.spec)
        self._edges = [at.start for at in self._worlds]
        self._flights: dict[int, str] = {}
        """The request of each shard in flight."""
        self._flying = np.zeros(self.spec.num_envs, bool)
        self._starts: list[tuple[Step, Array]] = []
        """Resets that shards did along with a step, so that a slow one holds no other shard up."""
        self._faults: list[Fault] = []
        self._is_torn = False
        """Answers have been lost, to an error or to Ctrl-C."""

    def rebuild(self, where: Array) -> Array:
        rebuilt = super().rebuild(where)
        self._faults = [(error, lost) for error, lost in self._faults if not rebuilt[lost[0]]]
        self._mail.discard(rebuilt)
        self._mail.mute(rebuilt)
        self._mail.done |= rebuilt
        return rebuilt

    def reset(self, *, where: ArrayLike | None = None, **arguments: Any) -> Step:
        """A step in flight that fails does so under its own seed, and not under this call's."""
        if not self._refusal:
            try:
                self._land(self._shards_of(check_where(where, self.spec.num_envs)))
            except SimulatorError as error:
                self._refusal = BROKEN
                self._replay.label(error, is_step=True)
                raise
        return super().reset(where=where, **arguments)

    def _step(self, actions: list[Array], where: Array) -> Step:
        self._require_whole()
        due = self._land_for(where & ~(self._mail.done | self._mail.waiting | self._flying))
        shards = self._shards_of(due)
        looks_ahead = self.restart_follows and self.spec.can_reset and not self.tolerates_faults
        method = "step_and_reset" if looks_ahead else "step"
        for shard in shards:
            self._board.where[self._worlds[shard]] = due[self._worlds[shard]]
            for target, leaf in zip(self._board.actions, actions, strict=True):
                target[self._rows[shard]] = leaf[self._rows[shard]]
        self._is_torn = True
        self._pool.send(dict.fromkeys(shards, (method,)), shards)
        self._flights |= dict.fromkeys(shards, method)
        self._flying |= due
        self._is_torn = False
        self._mail.mute(due)
        arrived = self._shards_of(where & self._mail.waiting)
        self._land(self._shards_of(where & self._flying), self._wait_for - len(arrived))
        return self._deliver(where)

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        if self._is_torn and has_all(where):
            self._flights.clear()  # the pool drops their answers
            self._flying[:], self._starts, self._is_torn = False, [], False
        self._require_whole()
        rest = self._land_for(where.copy())
        if has_all(where) and not self.tolerates_faults:
            self._drop_starts(self._worlds_of(self._missing()))
            self._revive()
        starts = self._starts if seeds is None and options is None else []
        for _, worlds in starts:
            rest &= ~worlds
        if shards := self._shards_of(rest):
            for shard in shards:
                self._board.where[self._worlds[shard]] = rest[self._worlds[shard]]
            requests = {shard: ("reset", seeds and seeds[self._worlds[shard]], options) for shard in shards}
            self._put(dict(zip(shards, self._move_all(requests, rest), strict=True)), rest)
        for step, worlds in starts:
            self._mail.put(step, worlds & where)
        self._drop_starts(where)
        return self._deliver(where)

    def _exchange(self, requests: Requests, keeps_errors: bool = False) -> list[Any]:
        self._land(list(requests))
        for error, lost in self._faults:  # a loss that the landing found has its cause here
            if self._worlds_of(requests.keys() & self._missing())[lost[0]]:
                raise error
        return super()._exchange(requests, keeps_errors)

    def _land_for(self, worlds: Array) -> Array:
        """Bring their shards to rest, and strike out those that turn out to have failed."""
        self._land(self._shards_of(worlds))
        for _, lost in self._faults:
            worlds[lost] = False
        return worlds

    def _land(self, shards: list[int], least: int | None = None) -> None:
        """Take the answers that have come from these shards, once there are `least`. By default it is all."""
        if self._is_torn or not (shards := [shard for shard in shards if shard in self._flights]):
            return
        self._is_torn = True
        answers = self._pool.collect_some(
            shards, len(shards) if least is None else least, self.tolerates_faults
        )
        landed, seconds = self._worlds_of(answers), {}
        for shard, answer in answers.items():
            if isinstance(answer, UsageError):
                problem = f"it refused a step that was already under way: {answer}"
                raise SimulatorError(problem, self._edges[shard])
            if self._flights.pop(shard) == "step_and_reset":
                answers[shard], seconds[shard] = answer
            elif self.tolerates_faults:
                answers[shard] = self._forgive(shard, answer)
        if answers:
            step = self._put(answers, landed & self._flying)
            if seconds and has_any(restarted := step.world_done & self._worlds_of(seconds)):
                self._starts.append((self._read(seconds, second=True), restarted))
        self._flying &= ~landed
        self._is_torn = False

    def _put(self, infos: dict[int, Any], worlds: Array) -> Step:
        step = self._read(infos)
        self._mail.put(step, worlds)
        self._faults += take_faults(step.info, len(self.spec.agents))
        return step

    def _read(self, infos: dict[int, Any], second: bool = False) -> Step:
        """Only the rows of the shards in `infos` mean anything."""
        each = [infos.get(shard) for shard in range(len(self._worlds))]
        return self._read_step(each, self._second if second else self._board)

    def _deliver(self, where: Array) -> Step:
        step = self._mail.deliver(where)
        if self._faults:  # they cannot wait for `where`, since a shard may be missing
            step.info |= fault_info(self._faults, len(where), len(self.spec.agents))
            self._faults = []
        return step

    def _drop_starts(self, worlds: Array) -> None:
        self._starts = [(step, rest) for step, held in self._starts if has_any(rest := held & ~worlds)]

    def _shards_of(self, worlds: Array) -> list[int]:
        shards: list[int] = np.logical_or.reduceat(worlds, self._edges).nonzero()[0].tolist()
        return shards

    def _worlds_of(self, shards: Iterable[int]) -> Array:
        worlds = np.zeros_like(self._flying)
        for shard in shards:
            worlds[self._worlds[shard]] = True
        return worlds

    def _require_whole(self) -> None:
        if self._is_torn:
            raise UsageError(BROKEN)
