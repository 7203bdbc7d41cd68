"""The batch of `on_error="restart"`, in which a failure costs only the episodes of the worlds that broke."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.backlog import Backlog, Start, add_backlog, read_backlog
from gymbal.batch.base import BatchEnv
from gymbal.batch.faults import Fault, WorkerLostError, lost_worlds
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.status import BROKEN
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState
from gymbal.engines.pending import PendingSteps

T = TypeVar("T")

_log = logging.getLogger("gymbal")


class Restarts(BatchEnv):
    """A batch that rebuilds the worlds that fail, and reports their episodes as crashed.

    `batch` must tolerate faults, and each of its worlds may be rebuilt `budget` times. The crashed step of a
    world is pending until a `step` includes it, since a world outside `where` must not move.
    """

    holds_simulators = False
    takes_options_list = True

    def __init__(self, batch: BatchEnv, budget: int) -> None:
        super().__init__(batch.spec)
        num_envs = batch.spec.num_envs
        self._batch, self._budget = batch, budget
        self._pending, self._settings_log.copies_objects = PendingSteps(batch.spec), True
        self._restarts = np.zeros(num_envs, int)
        self._is_new = np.zeros(num_envs, bool)
        """The worlds that have been rebuilt, and not reset since."""
        self._is_blank = np.zeros(batch.spec.rows, bool)
        """The rows for which a new simulator has no observation yet, so that `batch` cannot repeat it."""
        self._rebuilding: Array | None = None
        """The worlds of a rebuild that has begun and not ended."""
        self._frames: dict[int, Array] = {}

    def _step_and_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None] | None:
        if has_any(self._is_new):
            return None
        step, start = self._batch.step_and_reset_validated(actions, seeds, options)
        if not (self._batch.faults or has_any(self._is_blank)):
            self._pending.note_delivered(step, start)
            return step, start
        faults, everywhere = self._batch.take_faults(), np.ones_like(self._is_new)
        step_faults = [fault for fault in faults if not fault.in_reset]
        failed_steps = lost_worlds(step_faults, len(everywhere))
        # A worker that was lost in the step is missed again in the reset.
        reset_faults = [fault for fault in faults if not failed_steps[fault.worlds.start]]
        failed_starts = lost_worlds(reset_faults, len(everywhere))
        lost = self._survive(step, everywhere, step_faults)
        self._pending.put(step, failed_starts)  # their episodes have ended properly
        step = self._pending.deliver(everywhere)
        if not has_any(done := step.world_done):
            return step, None
        if start is not None:
            lost = lost | self._survive(start, done & ~lost, reset_faults)
        with self._losing_a_step():
            return step, self._start(_unseeded(seeds, failed_starts), done, done & lost, options)

    def _step(self, actions: list[Array], where: Array) -> Step:
        healthy = ~self._is_new
        step = self._batch.step_validated(actions, moving := where & healthy)
        if has_all(moving) and not (self._batch.faults or has_any(self._is_blank)):
            self._pending.note_delivered(step, None)
            return step
        self._survive(step, healthy, self._batch.take_faults())
        return self._pending.deliver(where | ~self._is_new)

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        self._recover(where)
        return self._start(seeds, where, where, options)

    def _recover(self, where: Array) -> None:
        """Before a reset or a restore, finish what a last error or Ctrl-C has left."""
        if has_all(where) and self._restarts.max() > self._budget:
            self._restarts[:] = 0
        if self._rebuilding is not None:  # Ctrl-C stopped it, so any simulator may be new
            self._settings_log.mark_new(where)
            self._rebuild([], self._rebuilding)

    def _start(self, seeds: Seeds, where: Array, due: Array, options: ResetOptions) -> Step:
        """Reset the worlds in `due` until that succeeds, and return the first Step of all in `where`."""
        can_start_alone = self.spec.can_reset and self.spec.can_reseed
        while has_any(due):
            # Some simulators begin only as a whole. If not all of one is asked for, all of it ends once more.
            whole = due | self._is_new if not can_start_alone and has_any(due & self._is_new) else due
            seeds = self._with_fresh_seeds(_unseeded(seeds, ~due), whole)
            step = self._batch.reset(seed=seeds, where=whole, options=options)
            if not has_any(whole & ~due):
                self._is_new &= ~due
            self._pending.abandon(due)
            lost = self._survive(step, due, self._batch.take_faults())
            lost, restored = self._restore_late(due, lost)
            seeds = _unseeded(seeds, lost)  # a seed may be what failed
            self._call_status.failed_resets += has_any(lost & where)
            # An episode must begin with a setting, so a world that got one only now begins again.
            due = (lost & where) | (restored & (can_start_alone or has_all(restored)))
        step = self._pending.deliver(where)
        if has_any(doomed := self._is_new & where):
            self._pending.put_crash(doomed, "the other worlds of its simulator crashed")
        return step

    def _render(self, world: int) -> Array:
        if not self._is_new[world]:
            try:
                self._frames[world] = self._batch.render(world)
            except SimulatorError as error:
                if world not in self._frames and not isinstance(error, WorkerLostError):
                    raise  # one that has never drawn would not after a restart
                self._rebuild_after(error)
        if world not in self._frames:
            raise UsageError(f"world {world} has crashed, and has nothing to show until it is reset")
        return self._frames[world].copy()

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        while True:
            try:
                return self._batch.rpc_validated(method, args, where)
            except WorkerLostError as error:
                self._rebuild_after(error)
                if method == "call":  # other worlds may have run it, so it cannot be made again
                    raise

    def _set_each(self, args: tuple[Any, ...], where: Array) -> list[Any]:
        return self._rpc("set_each", args, where)

    def _identify(self) -> tuple[str, dict[str, str]]:
        return self._batch.identify()

    def get_state_validated(self, episodes: bool) -> WorldState:
        # The seeds that restarts have drawn are known only further in.
        return super().get_state_validated(episodes) | self._batch._replay.get_state()

    def _get_state(self, episodes: bool) -> WorldState:
        state = self._despite_faults(partial(self._batch.get_state_validated, episodes))
        state |= {name: array.copy() for name, array in self._counts().items()} | self._pending.get_state()
        if not episodes:
            return state
        owed = self._pending.owed(self._is_new | self._is_blank.reshape(len(self._is_new), -1).any(axis=1))
        for world in np.flatnonzero(self._is_new).tolist():
            owed[world].start = Start()
        return add_backlog(state, owed, len(self._is_new))

    def _prepare_state(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        self._recover(where)
        prepare = partial(self._batch.prepare_state_validated, state, where, seeds, episodes)
        prepared = [self._despite_faults(prepare)]

        def write_batch() -> Step | None:
            (prepared.pop() if prepared else prepare())()  # after a fault, it starts again
            return self._batch.reset(where=np.zeros_like(where)) if episodes else None

        def write() -> None:
            shown = self._despite_faults(write_batch)
            for name, array in self._counts().items():
                np.copyto(array, state.get(name, False), where=where.repeat(len(array) // len(where)))
            if shown is not None:
                self._pending.set_state(state, shown, where)
                self._take_crashes(state, shown, where & self._is_new)

        return write

    def _counts(self) -> dict[str, Array]:
        return {"restarts": self._restarts, "restarts.new": self._is_new, "restarts.blank": self._is_blank}

    def _take_crashes(self, state: WorldState, shown: Step, new: Array) -> None:
        """Make the saved crashed steps pending, since `batch` is not asked to step a world that is new."""
        if owed := {world: own for world, own in read_backlog(state, new, None).items() if own.step}:
            crashed = np.isin(np.arange(len(new)), list(owed))
            self._pending.put(Backlog(self.spec, owed).step(lambda _: shown, crashed), crashed)

    def _despite_faults(self, call: Callable[[], T]) -> T:
        """The result of `call`, which is made again until it finds no worker lost and no step failed."""
        while True:
            try:
                result = call()
            except WorkerLostError as error:
                faults = self._batch.take_faults() or [Fault.of_one_world(error, in_reset=True)]
            else:
                if not (faults := self._batch.take_faults()):
                    return result
            self._rebuild(faults, lost_worlds(faults, len(self._is_new)))

    def _close(self) -> None:
        self._batch.close()

    def _survive(self, step: Step, worlds: Array, faults: Sequence[Fault]) -> Array:
        """Make `step` pending for `worlds`, and rebuild what the faults have cost. Returns those worlds."""
        self._pending.put(step, worlds)
        self._is_blank &= ~step.valid
        lost = lost_worlds(faults, len(worlds))
        return self._rebuild(faults, lost) if faults else lost

    def _rebuild_after(self, error: SimulatorError) -> Array:
        """Rebuild the world of an error that came neither from a step nor from a reset."""
        faults = [Fault.of_one_world(error, in_reset=True)]
        return self._rebuild(faults, lost_worlds(faults, len(self._is_new)))

    def _rebuild(self, faults: Sequence[Fault], lost: Array) -> Array:
        """Rebuild these worlds and all that must go with them, which it returns, and end their episodes."""
        before, self._refusal, reasons = self._refusal, BROKEN, []
        while True:
            for fault in faults:
                reasons.append(f"world {fault.error.world}: {fault.error.problem}")
                self._charge(fault.error, is_step=not fault.in_reset)
            self._rebuilding = lost
            try:
                self._batch.replace_backlog(lost, {})
                lost = lost | self._batch.rebuild(lost)
                self._settings_log.mark_new(lost)
                self._settings_log.restore_early(self._batch.rpc_validated)
                break
            except SimulatorError as error:
                failure = error
            except UsageError as error:  # it once made this simulator, so the call was not at fault
                failure = SimulatorError(f"rebuilding failed: {error}", int(lost.argmax()))
            faults = [Fault.of_one_world(failure, in_reset=True)]
            lost = lost | lost_worlds(faults, len(lost))
        self._is_new |= lost
        self._is_blank |= lost.repeat(len(self.spec.agents))
        self._pending.put_crash(lost, "; ".join(dict.fromkeys(reasons)))
        self._refusal, self._rebuilding = before, None
        return lost

    def _restore_late(self, started: Array, lost: Array) -> tuple[Array, Array]:
        """Set what new simulators took only after a reset. Returns all lost worlds, and the restored ones."""
        while True:
            try:
                return lost, self._settings_log.restore_late(self._batch.rpc_validated, started & ~lost)
            except SimulatorError as error:
                lost = lost | self._rebuild_after(error)

    def _charge(self, error: SimulatorError, is_step: bool) -> None:
        """Count a failure against its world's budget."""
        self._restarts[error.world] += 1
        count = int(self._restarts[error.world])
        if count > self._budget:
            problem = f"it failed again after {self._budget} restarts (max_restarts): {error.problem}"
            final = SimulatorError(problem, error.world, error.traceback)
            raise self._batch._replay.label(final, is_step)
        _log.warning(
            "restart %d of at most %d for %s", count, self._budget, self._batch._replay.label(error, is_step)
        )

    def _with_fresh_seeds(self, seeds: Seeds, worlds: Array) -> Seeds:
        """The seeds, and a new one for each rebuilt world among `worlds` that has none here but once had."""
        if not has_any(new := worlds & self._is_new):
            return seeds
        given = list(seeds or [None] * len(worlds))
        for world in np.flatnonzero(new).tolist():
            if given[world] is None and (own := self._batch._replay.seeds[world]) is not None:
                # The spawn key keeps it apart from the other streams that come of a world's seed.
                given[world] = int(np.random.SeedSequence(own, spawn_key=(3,)).generate_state(1)[0]) % 2**31
        return given


def _unseeded(seeds: Seeds, worlds: Array) -> Seeds:
    """The seeds, less those of these worlds."""
    return seeds and [None if is_dropped else seed for seed, is_dropped in zip(seeds, worlds, strict=True)]
