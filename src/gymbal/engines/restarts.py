"""`on_error="restart"`: a failure costs the episodes of the worlds that broke, and nothing else."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.base import BatchEnv
from gymbal.batch.faults import CRASH_REASON, take_faults
from gymbal.core.arguments import Seeds
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.step import Step
from gymbal.engines.pending import PendingSteps

T = TypeVar("T")

_log = logging.getLogger("gymbal")


class Restarts(BatchEnv):
    """Around a batch that `tolerates_faults`. Each world may be rebuilt `budget` times.

    The crashed step of a world waits until a `step` includes it, as a world outside `where` must not move.
    """

    def __init__(self, batch: BatchEnv, budget: int) -> None:
        super().__init__(batch.spec)
        self._batch, self._budget, self._mail = batch, budget, PendingSteps(batch.spec)
        self._restarts = np.zeros(batch.spec.num_envs, int)
        self._is_new = np.zeros(batch.spec.num_envs, bool)
        """Rebuilt, and not reset since."""
        self._settings: dict[str, list[tuple[Any, Array]]] = {}
        """What `set_attr` has set, the latest name last: each value, and the worlds that still have it."""
        self._is_unset = np.zeros(batch.spec.num_envs, bool)
        """Its new simulator refused a setting. That may need what the first reset builds."""
        self._frames: dict[int, Array] = {}

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        if has_all(where) and self._restarts.max() > self._budget:
            self._restarts[:] = 0
        due, can_part = where, self.spec.can_reset and self.spec.can_reseed
        while True:
            # Some simulators begin only as a whole. If not all of one is asked for, all of it ends once more.
            again = self._is_new.copy() if not can_part and has_any(due & self._is_new) else None
            whole = due if again is None else due | again
            given = self._fresh_seeds(seeds, due, whole)
            step = self._batch._reset(given, whole, options)
            self._replay.seed(given, whole)
            if again is None or not has_any(again & ~due):
                self._is_new &= ~due
            self._mail.abandon(due)
            lost = self._survive(step, due, is_step=False)
            lost |= self._restore_late(self._is_unset & due & ~lost)
            if not has_any(due := lost & where):
                break
            if seeds:  # a seed may be what failed. The list is this call's own, and goes on to the odometer
                seeds[:] = self._fresh_seeds(seeds, where & ~due, due) or seeds
        step = self._mail.deliver(where)
        if has_any(doomed := self._is_new & where):
            self._end(doomed, "the other worlds of its simulator crashed")
        return step

    def _step(self, actions: list[Array], where: Array) -> Step:
        healthy = ~self._is_new
        self._survive(self._batch._step(actions, where & healthy), healthy, is_step=True)
        return self._mail.deliver(where | ~self._is_new)

    def _render(self, world: int) -> Array:
        if not self._is_new[world]:
            try:
                self._attempt(lambda: self._frames.update({world: self._batch._render(world)}))
            except SimulatorError as error:
                if world not in self._frames or self._restarts.max() > self._budget:
                    raise  # one that has never drawn would not after a restart
                self._rebuild([error], np.arange(len(self._is_new)) == world, is_step=False)
        if world not in self._frames:
            raise UsageError(f"world {world} has crashed, and has nothing to show until it is reset")
        return self._frames[world].copy()

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        while not (answer := self._attempt(lambda: self._batch._rpc(method, args, where), method == "call")):
            pass
        if method == "set_attr":
            name, value, _ = args
            earlier = [(old, worlds & ~where) for old, worlds in self._settings.pop(name, [])]
            self._settings[name] = [each for each in earlier if has_any(each[1])] + [
                (copy_containers(value), where)
            ]
        return answer[0]

    def _close(self) -> None:
        self._batch.close()

    def _attempt(self, do: Callable[[], T], is_final: bool = False) -> list[T]:
        """`[do()]`, or `[]` if a worker was lost over it and has been replaced."""
        try:
            return [do()]
        except SimulatorError as error:
            if not self._batch.has_lost_workers():
                raise
            nobody = np.zeros_like(self._is_new)
            self._rebuild([error], nobody, is_step=False)
            if is_final:  # other worlds may have done it
                raise
            return []

    def _survive(self, step: Step, worlds: Array, is_step: bool) -> Array:
        """Post what `step` says of `worlds`, and rebuild those that it reports as lost, which it returns."""
        faults = take_faults(step.info, len(self.spec.agents))
        self._mail.put(step, worlds)
        lost = np.zeros_like(worlds)
        for _, cost in faults:
            lost[cost] = True
        return self._rebuild([error for error, _ in faults], lost, is_step) if faults else lost

    def _rebuild(self, errors: list[SimulatorError], lost: Array, is_step: bool) -> Array:
        reasons = []
        while errors:
            for error in errors:
                reasons.append(f"world {error.world}: {error.problem}")
                self._charge(self._replay.label(error, is_step))
            try:
                lost = lost | self._batch.rebuild(lost)
                self._restore_early(lost)
                errors = []
            except SimulatorError as error:
                errors, is_step = [error], False
            except UsageError as error:  # it once made this simulator, so the call was not at fault
                errors, is_step = [SimulatorError(f"rebuilding failed: {error}", errors[0].world)], False
        self._is_new |= lost
        self._end(lost, "; ".join(dict.fromkeys(reasons)))
        return lost

    def _restore_early(self, worlds: Array) -> None:
        try:
            self._restore(worlds)
        except SimulatorError:
            if self._batch.has_lost_workers():
                raise
            self._is_unset |= worlds

    def _restore_late(self, worlds: Array) -> Array:
        """Returns the worlds that are lost over it."""
        self._is_unset &= ~worlds
        try:
            self._restore(worlds)
        except SimulatorError as error:
            return self._rebuild([error], worlds, is_step=False)
        return np.zeros_like(worlds)

    def _restore(self, worlds: Array) -> None:
        for name, values in self._settings.items():
            for value, holders in values:
                if has_any(holders & worlds):
                    self._batch._rpc("set_attr", (name, value, True), holders & worlds)

    def _charge(self, error: SimulatorError) -> None:
        self._restarts[error.world] += 1
        count = int(self._restarts[error.world])
        if count > self._budget:
            problem = f"it failed again after {self._budget} restarts (max_restarts): {error.problem}"
            raise SimulatorError(problem, error.world, error.traceback)
        _log.warning("restart %d of at most %d for %s", count, self._budget, error)

    def _end(self, worlds: Array, reason: str) -> None:
        self._mail.put_end(worlds, {"crashed": True, CRASH_REASON: reason})

    def _fresh_seeds(self, seeds: Seeds, asked: Array, whole: Array) -> Seeds:
        """The caller's where there are any, and else a new one for each rebuilt world that had one."""
        if not has_any(new := whole & self._is_new):
            return seeds
        given = [seeds[world] if seeds and is_asked else None for world, is_asked in enumerate(asked)]
        for world in np.flatnonzero(new).tolist():
            if given[world] is None and (own := self._replay.seeds.get(world)) is not None:
                # The spawn key keeps it apart from the other streams that come of a world's seed.
                given[world] = int(np.random.SeedSequence(own, spawn_key=(3,)).generate_state(1)[0]) % 2**31
        return given
