"""The base of the Envs that loop over simulators of one world."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal._utils.resources import pause_collector
from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.masks import has_any
from gymbal.batch.base import BatchEnv, close_all
from gymbal.batch.faults import Fault
from gymbal.batch.results import SCALARS, picture
from gymbal.batch.specs import require_fit
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.errors import SimulatorError, SnapshotError, UsageError, as_simulator_error
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState
from gymbal.sources._common.adapter import Adapter
from gymbal.sources._common.attributes import answer
from gymbal.sources._common.calls import guard, outside_inference_mode
from gymbal.sources._common.introspection import versions_of
from gymbal.sources._common.rows import Rows, copy_worlds
from gymbal.sources._common.seeding import GlobalDraws
from gymbal.state import Encoded, note_built
from gymbal.state.matching import Restored
from gymbal.state.saving import Common, refuse_draws

A = TypeVar("A", bound=Adapter)
T = TypeVar("T")


class SerialBase(BatchEnv, Generic[A]):
    """A batch with one adapter for each world. It `tolerates_faults` if `remake` can build a new one."""

    takes_options_list = True

    def __init__(self, spec: Spec, adapters: list[A], remake: Callable[[int], Any] | None) -> None:
        super().__init__(spec)
        self._adapters, self._rows = adapters, Rows(spec)
        self._remake, self.tolerates_faults = remake, remake is not None
        self._row_arrays: dict[str, Array] = {}
        """What a subclass keeps by row between calls, and so belongs in a snapshot."""
        self._calls, self._global_draws = {"reset": 0, "step": 0}, GlobalDraws()
        self._never_reset = set(range(spec.num_envs))
        for adapter in adapters:
            note_built(adapter.env)

    def _step_and_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None]:
        step = self._step(actions, self._everyone)
        if not has_any(done := self._restartable(step)):
            return step, None
        return step, self._reset(seeds, done, options)

    def rebuild(self, where: Array) -> Array:
        for world in np.flatnonzero(where).tolist():
            self._run(world, "making the simulator", self._renew, world, passes=())
        return where

    def _renew(self, world: int) -> None:
        assert self._remake is not None
        old = self._adapters[world]
        with suppress(Exception):
            old.close()
        self._adapters[world] = new = self._remake(world)
        self._never_reset.add(world)
        note_built(new.env)
        require_fit(new.spec, old.spec, self.spec)

    def _move_each(
        self,
        worlds: list[int],
        doing: str,
        move: Callable[[Iterator[int]], None],
        build_step: Callable[[Mapping[int, SimulatorError]], Step],
    ) -> Step:
        """`move` the worlds, and then `build_step`, which gets those that have failed.

        `move` loops over the worlds and notes each in `running`. It must copy what it keeps at once, since
        worlds may share an array or a dict. If the batch `tolerates_faults`, it goes on after a failure, and
        `build_step` runs again whenever it finds another world's data bad.
        """
        if self._never_reset:
            self._never_reset.difference_update(worlds)
        self._calls[doing] = calls = self._calls[doing] + 1
        if not calls & (calls - 1):  # watching costs more than a step, so only calls 1, 2, 4, ... are watched
            move = partial(self._global_draws.watch, move)
        running, remaining = self.running, iter(worlds)
        faults: dict[int, SimulatorError] = {}
        try:
            while True:
                try:
                    with outside_inference_mode():
                        move(remaining)
                    break
                except Exception as error:
                    world, running[0] = running[0], -1
                    if not self.tolerates_faults or world < 0:
                        raise as_simulator_error(error, max(world, 0), doing) from error
                    faults[world] = as_simulator_error(error, world, doing)
                    self._rows.discard(world)
            running[0] = -1
            step = self._build_despite_faults(build_step, faults)
        except BaseException as stop:
            if not isinstance(stop, SystemExit):  # which ends a worker, whose caller names the world
                running[0] = -1
            for world in worlds:  # their unchecked values must not fail the reset that follows
                self._rows.discard(world)
            raise
        for fault in faults.values():
            self.faults.append(Fault.of_one_world(fault, in_reset=doing == "reset"))
        return step

    def _build_despite_faults(
        self, build_step: Callable[[Mapping[int, SimulatorError]], Step], faults: dict[int, SimulatorError]
    ) -> Step:
        while True:
            try:
                self._rows.check()
                return build_step(faults)
            except SimulatorError as error:
                if not self.tolerates_faults or error.world in faults:
                    raise
                faults[error.world] = error
                self._rows.discard(error.world)

    def _actions_by_row(self, actions: list[Array]) -> Sequence[Any] | Array:
        layout = self.check_actions.layout
        return actions[0] if layout.is_flat else [layout.build(row) for row in zip(*actions, strict=True)]

    def _render(self, world: int) -> Array:
        frame = guard("render", self._adapters[world].render, world=world, passes=(UsageError,))
        return picture(frame, world)

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        return answer(method, args, self._adapters, where, self.running)

    def _set_each(self, args: tuple[Any, ...], where: Array) -> list[Any]:
        return self._rpc("set_each", args, where)

    def _identify(self) -> tuple[str, dict[str, str]]:
        first = self._adapters[0]  # the others may differ from it, so each checks its own name too
        return first.simulator_name, versions_of(first.env)

    @pause_collector()
    def _get_state(self, episodes: bool) -> WorldState:
        drawn_from = " and ".join(sorted(self._global_draws.names))
        if episodes and drawn_from and not all(each.saves_itself for each in self._adapters):
            raise refuse_draws(drawn_from, "the simulator")
        common: Common = {}
        worlds = [
            self._run(world, "snapshot", each.save_world, episodes, common)
            for world, each in enumerate(self._adapters)
        ]
        arrays = {name: array.copy() for name, array in self._row_arrays.items()}
        return {"simulator": worlds, **self._rows.get_state(), **arrays}

    @pause_collector()
    def _prepare_state(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        chosen = {world: self._adapters[world] for world in np.flatnonzero(where).tolist()}
        is_branch = "batch.is_branch" in state
        restored: Restored | None = None if is_branch else {}
        writes = {}
        for world, adapter in chosen.items():
            is_new = world in self._never_reset and (episodes or adapter.saves_itself)
            prepare = partial(_prepare_new_world, adapter) if is_new else adapter.prepare_restore
            saved = state["simulator"][world]
            writes[world] = self._run(world, "restore", prepare, saved, is_branch, restored)

        def write_all() -> None:
            self._never_reset -= chosen.keys()
            for world, write in writes.items():
                self._run(world, "restore", write, passes=())
                if seeds and seeds[world] is not None:
                    self._run(world, "restore", chosen[world].reseed_world, seeds[world], passes=())
            self._rows.set_state(state, where)
            copy_worlds(self._row_arrays, state, where)

        return write_all

    def _run(
        self,
        world: int,
        doing: str,
        do: Callable[..., T],
        *args: Any,
        passes: tuple[type[Exception], ...] = (SnapshotError,),
    ) -> T:
        """`guard`, with the world noted in `running`."""
        self.running[0] = world
        try:
            return guard(doing, do, *args, world=world, passes=passes)
        except SnapshotError as error:
            error.world = world
            raise
        finally:
            self.running[0] = -1

    def _close(self) -> None:
        close_all(enumerate(adapter.close for adapter in self._adapters))


def _prepare_new_world(
    adapter: Any, state: Encoded, is_branch: bool, restored: Restored | None
) -> Callable[[], None]:
    """`prepare_restore` for a world that was never reset.

    The restore resets it first, since many simulators build a screen or import a class only then.
    """

    def reset_and_prepare(restored: Restored | None = None) -> Any:
        with suppress(Exception):  # it may need options, and the restore may do without
            adapter.reset(None, None)
        return adapter.prepare_restore(state, is_branch, restored)

    try:
        adapter.prepare_restore(state, is_branch)
    except SnapshotError:  # it may fit after a reset, which is taken back, since a check changes nothing
        before = None
        with suppress(Exception):  # its own `gymbal_get_state` may need a reset too
            before = adapter.save_world(episodes=False)
        try:
            reset_and_prepare()
        finally:
            if before is not None:
                adapter.prepare_restore(before, is_branch=False)()
    return lambda: reset_and_prepare(restored)()


def copy_info(info: Any) -> Info:
    """A copy of one row's info and of the containers in it. It is quick for numbers and their arrays."""
    if type(info) is not dict and not isinstance(info, Mapping):
        raise SimulatorError(f"info is {reprlib.repr(info)}, not a dict")
    copied = {**info}
    for name, value in copied.items():
        if type(value) not in SCALARS:
            is_numeric = type(value) is np.ndarray and not value.dtype.hasobject
            copied[name] = value.copy() if is_numeric else copy_containers(value)
    return copied
