"""The engine of `wait_for=k`, whose step does not wait for the slowest workers."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.backlog import Start, add_backlog, digest_options, one_world
from gymbal.batch.faults import Fault, WorkerLostError, lost_worlds
from gymbal.core.arguments import ResetOptions, Seeds, options_of
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.status import BROKEN
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState
from gymbal.engines.backends.messages import dump
from gymbal.engines.engine import Engine
from gymbal.engines.pending import PendingSteps, without
from gymbal.engines.pool import Pool
from gymbal.engines.shard_server import STEP, STEP_AND_RESET, Request


class _ResetArguments(NamedTuple):
    """The seeds of a reset, and its options as bytes, which can be compared whatever they hold."""

    seeds: Seeds
    options: bytes

    @classmethod
    def of(cls, seeds: Seeds, options: ResetOptions) -> _ResetArguments:
        return cls(seeds, b"" if options is None else dump(options, "an argument"))

    def agree(self, other: _ResetArguments, worlds: Array) -> Array:
        """The mask of those `worlds` for which both resets are the same."""
        if self == other:
            return worlds
        unseeded = [None] * len(worlds)
        pairs = zip(self.seeds or unseeded, other.seeds or unseeded, strict=True)
        same: Array = worlds & [ours == theirs for ours, theirs in pairs]
        if self.options != other.options:  # lists may differ in other worlds only
            same[same] = [x == y for x, y in zip(self._each(same), other._each(same), strict=True)]
        return same

    def starts(self, step: Step, worlds: Array) -> dict[int, Start]:
        """Each world's part of the `step` that this reset gave, as a snapshot holds it."""
        digests = [digest_options(pickle.loads(options)) for options in self._each(worlds)]
        return {
            world: Start(one_world(step, world), self.seeds[world] if self.seeds else None, digest)
            for world, digest in zip(np.flatnonzero(worlds).tolist(), digests, strict=True)
        }

    def _each(self, worlds: Array) -> list[bytes]:
        """The options of each of these worlds."""
        options = pickle.loads(self.options) if self.options else None
        return [dump(options_of(options, world), "an argument") for world in worlds.nonzero()[0].tolist()]


class FirstReady(Engine):
    """An engine whose step returns once `wait_for` workers have answered.

    A shard is in flight from its request until its answer is collected. Meanwhile its part of the buffers is
    its own, and any other request for it waits. Its Steps are then pending until a call includes them.
    """

    def __init__(
        self, pool: Pool, copies: Sequence[range], copy_size: int, tolerates_faults: bool, wait_for: int
    ) -> None:
        super().__init__(pool, copies, copy_size, tolerates_faults)
        if not self.spec.can_pause:
            raise UsageError("wait_for needs worlds that can pause, and these cannot: leave it out")
        self.spec = replace(self.spec, first_ready=True)
        self._wait_for, self._pending = wait_for, PendingSteps(self.spec)
        self._requests: dict[int, Request] = {}
        """The request of each shard in flight."""
        self._resets: dict[int, _ResetArguments] = {}
        """The arguments of each request in flight that also resets."""
        self._in_flight = np.zeros(self.spec.num_envs, bool)
        self._starts: list[tuple[tuple[Step, _ResetArguments], Array]] = []
        """The second Steps of collected answers, each with the worlds that the caller has yet to reset."""
        self._start_faults: list[Fault] = []
        self._has_lost_answers = False
        """An error or Ctrl-C came while answers were on their way."""

    def rebuild(self, where: Array) -> Array:
        self._collect(self._shards_of(where))
        rebuilt = super().rebuild(where)
        self._drop_results(rebuilt)
        self._pending.stop_acting(rebuilt)
        self._pending.done |= rebuilt
        return rebuilt

    def _drop_results(self, worlds: Array) -> None:
        """Forget the Steps and faults of these worlds that the caller has yet to get."""
        self.faults = [fault for fault in self.faults if not worlds[fault.worlds.start]]
        self._start_faults = [fault for fault in self._start_faults if not worlds[fault.worlds.start]]
        self._starts = without(self._starts, worlds)
        self._pending.discard(worlds)

    def _step_and_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None]:
        everywhere = np.ones_like(self._in_flight)
        due = self._post(actions, everywhere)
        requests = dict.fromkeys(self._shards_of(due), STEP_AND_RESET)
        if seeds is not None or options is not None:
            requests = self._seeded("step_and_reset", requests, seeds, options)
        for shard in requests.keys() & self._shards_of(~due):  # some of its worlds must stay as they are
            requests[shard] = STEP
        self._resets |= dict.fromkeys(requests, _ResetArguments.of(seeds, options))
        step = self._send_and_deliver(requests, due, everywhere)
        if not has_any(done := self._restartable(step)):
            return step, None
        with self._losing_a_step():
            return step, self._reset(seeds, done, options)

    def _step(self, actions: list[Array], where: Array) -> Step:
        due = self._post(actions, where)
        return self._send_and_deliver(dict.fromkeys(self._shards_of(due), STEP), due, where)

    def _post(self, actions: list[Array], where: Array) -> Array:
        """Write the actions of the worlds in `where` that owe a step, and return a mask of those worlds."""
        self._require_all_answers()
        due = self._bring_to_rest(where & ~(self._pending.done | self._pending.waiting | self._in_flight))
        for shard in self._shards_of(due):
            self._parts[shard].where[...] = due[self._worlds[shard]]
            for target, leaf in zip(self._parts[shard].actions, actions, strict=True):
                target[...] = leaf[self._rows[shard]]
        return due

    def _send_and_deliver(self, requests: Mapping[int, Request], due: Array, where: Array) -> Step:
        self._has_lost_answers = True
        try:
            self._pool.send(requests, requests)
        except UsageError:  # nothing has been sent
            self._has_lost_answers = False
            raise
        self._requests.update(requests)
        self._in_flight |= due
        self._has_lost_answers = False
        self._pending.stop_acting(due)
        arrived = self._shards_of(where & self._pending.waiting)
        self._collect(self._shards_of(where & self._in_flight), self._wait_for - len(arrived))
        return self._pending.deliver(where)

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        self._recover(where)
        return super()._reset(seeds, where, options)

    def _recover(self, where: Array) -> None:
        """Before a reset or a restore of all worlds, wait for the answers in flight, or give them up."""
        if self._has_lost_answers and has_all(where):
            self._requests.clear()  # the pool drops their answers
            self._in_flight[:], self._starts, self._start_faults = False, [], []
            self._has_lost_answers, self._refusal = False, BROKEN
        self._require_all_answers()
        if has_all(where):
            self._collect(list(self._shards))

    def _get_state(self, episodes: bool) -> WorldState:
        self._require_all_answers()
        state = super()._get_state(episodes)  # which waits for the steps in flight
        if not episodes:
            return state
        starts: dict[int, Start] = {}
        for (step, arguments), worlds in self._starts:
            starts |= arguments.starts(step, worlds)
        for fault in self._start_faults:
            for world in starts.keys() & fault.worlds:
                starts[world] = replace(starts[world], step=None, problem=fault.error.problem)
        owed = self._pending.owed(np.isin(np.arange(self.spec.num_envs), list(starts)))
        for world, start in starts.items():
            owed[world].start = start
        return add_backlog(state | self._pending.get_state(), owed, self.spec.num_envs)

    def _prepare_state(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        self._recover(where)
        write_shards = super()._prepare_state(state, where, seeds, episodes)

        def write() -> None:
            write_shards()
            self._drop_results(where)
            if episodes:  # a reset of no world shows each as it is
                shown = self._reset_at_rest(self._shards_of(where), None, np.zeros_like(where), None)
                self._pending.set_state(state, shown, where)

        return write

    def _replace(self, shards: Sequence[int]) -> None:
        self._starts = without(self._starts, self._worlds_of(shards))
        super()._replace(shards)

    def _reset_shards(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        arguments, rest, starts = _ResetArguments.of(seeds, options), where.copy(), []
        # A world that is not known to be done may have a start on its way.
        self._collect(self._shards_of(where & self._in_flight))
        for (start, earlier), worlds in self._starts:
            starts.append((start, reusable := arguments.agree(earlier, worlds & where)))
            rest &= ~reusable
        self.faults += [fault for fault in self._start_faults if where[fault.worlds.start]]
        self._start_faults = [fault for fault in self._start_faults if not where[fault.worlds.start]]
        rest = self._bring_to_rest(rest)
        if shards := self._shards_of(rest):
            starts.append((self._reset_at_rest(shards, seeds, rest, options), rest))
        self._starts = without(self._starts, where)
        for start, worlds in starts:
            self._pending.put(start, worlds)
        return self._pending.deliver(where)

    def _reset_at_rest(self, shards: list[int], seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        """Reset the worlds in `where`, whose shards are not in flight. Only those shards' rows are valid."""
        for shard in shards:
            self._parts[shard].where[...] = where[self._worlds[shard]]
        info, _ = self._move(self._seeded("reset", shards, seeds, options), where)
        return self._buffers.step.read(info)

    def _call(self, requests: Mapping[int, Request]) -> list[Any]:
        self._collect(list(requests))
        gone = self._worlds_of(requests.keys() & self._missing())
        for fault in self.faults:  # say why the worker is gone
            if gone[fault.worlds.start]:
                raise WorkerLostError(fault.error.problem, fault.error.world, fault.error.traceback)
        return super()._call(requests)

    def _bring_to_rest(self, worlds: Array) -> Array:
        """Wait for the shards of these worlds, and return the worlds less those that have failed."""
        self._collect(self._shards_of(worlds))
        return worlds & ~lost_worlds(self.faults, len(worlds)) if self.faults else worlds

    def _collect(self, shards: list[int], least: int | None = None) -> None:
        """Take the answers that have come from these shards, once `least` have. By default that is all."""
        if self._has_lost_answers or not (shards := [shard for shard in shards if shard in self._requests]):
            return
        self._has_lost_answers = True
        try:
            least = len(shards) if least is None else least
            replies = self._pool.collect_some(shards, least, self.tolerates_faults)
            for shard, reply in replies.items():
                if isinstance(reply, UsageError):
                    problem = f"it refused a step that was already under way: {reply}"
                    raise SimulatorError(problem, self._ranges[shard].start)
        except SimulatorError as error:  # it failed in its own step, whichever call finds that out
            self._replay.label(error, is_step=True)
            raise
        if replies:
            self._make_pending(replies)
        self._has_lost_answers = False

    def _make_pending(self, replies: Mapping[int, Any]) -> None:
        """Make the Steps of these answers pending. Only the rows of their shards are read from them."""
        known, answered = len(self.faults), self._worlds_of(replies)
        info, start_info = self._read_replies(replies, self._requests)
        if new := self.faults[known:]:  # a reset that failed counts when the caller asks for that reset
            self._start_faults += [fault for fault in new if fault.in_reset]
            self.faults[known:] = [fault for fault in new if not fault.in_reset]
        step, start = self._buffers.step.read(info), None
        self._pending.put(step, answered & self._in_flight)
        for shard in replies:
            if self._requests.pop(shard)[0] != "step" and has_any(self._parts[shard].step.world_done):
                start = start or self._buffers.start.read(start_info)
                self._starts.append(
                    ((start, self._resets[shard]), step.world_done & self._worlds_of([shard]))
                )
        self._in_flight &= ~answered

    def _require_all_answers(self) -> None:
        if self._has_lost_answers:
            raise UsageError(BROKEN)
