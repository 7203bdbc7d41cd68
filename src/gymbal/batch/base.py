"""`BatchEnv`, the base of sources and engines. It checks each call, so that they need only carry it out."""

from __future__ import annotations

from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import ActionCheck
from gymbal.batch.faults import Fault, lost_worlds
from gymbal.batch.layout import Layout
from gymbal.batch.state import BatchState
from gymbal.core.arguments import (
    ResetOptions,
    Seed,
    Seeds,
    check_call,
    check_options,
    check_where,
    check_world,
    world_seeds,
)
from gymbal.core.each import only_world
from gymbal.core.errors import SimulatorError, UsageError, as_simulator_error
from gymbal.core.spec import Spec
from gymbal.core.status import BROKEN, CLOSED, NEW
from gymbal.core.step import Step


def new_marker() -> memoryview:
    """Memory for `BatchEnv.running`, in this process only."""
    return memoryview(array("q", [-1]))


def close_all(closers: Iterable[tuple[int, Callable[[], None]]]) -> None:
    """Call the `close` of each part, given with its first world, and then raise the first failure."""
    failures = []
    for world, close in closers:
        try:
            close()
        except Exception as error:
            failures.append((world, error))
    if failures:
        world, cause = failures[0]
        raise as_simulator_error(cause, world, "close") from cause


class BatchEnv(BatchState):
    """An Env that checks its arguments and the order of calls, and trusts the Steps that a subclass builds.

    A subclass passes its `Spec` to `__init__`, and writes these hooks. `where` is always a `[num_envs]` bool
    array, and `actions` a list with a checked array `[rows, ...]` for each leaf of the action space.

    - `_reset(seeds, where, options)` and `_step(actions, where)` return a Step of new arrays. `seeds` is
      None, or has an int or None for each world. They may raise `UsageError` only while nothing has moved.
    - `_render(world)` returns an H x W x 3 uint8 picture, and `_close()` releases everything.
    - `_rpc(method, args, where)` returns a list of results for `"get_attr"` with `(name,)`, for `"call"` with
      `(name, args, kwargs)`, and an empty one for `"set_attr"` with `(name, value, create)`.
    - For snapshots, `_get_state(episodes)` returns a dict of arrays or lists with an entry for each world,
      and `_set_state(state, where, seeds, episodes)` writes it back.

    The methods named `..._validated` take such arguments too. Through them, one batch calls another without
    a second check.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.observations = Layout("observation", spec.observation_space)
        """The observation space as a list of leaves. Its `build(arrays)` nests them as the space does."""
        self.check_actions = ActionCheck(spec)
        """The check of a caller's actions. Its `layout.build(actions)` nests the leaves that a hook gets."""
        self._everyone = np.ones(spec.num_envs, bool)
        self.running = new_marker()
        """`running[0]` is the world whose simulator runs, or -1. An engine reads it after a crash."""
        self.faults: list[Fault] = []
        """The failures that it has tolerated since `take_faults`."""

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        self._require_open()
        chosen = check_where(where, self.spec.num_envs)
        seeds = world_seeds(seed, self.spec.num_envs)
        options = check_options(options, self.spec.num_envs)
        self._call_status.check_reset(chosen)
        if self._refusal == BROKEN and not chosen.all():
            raise UsageError(BROKEN)
        can_restart_any = self.spec.can_reset or self.tolerates_faults or chosen.all()
        if not can_restart_any and (stuck := chosen & ~self._ready).any():
            when = "once it is done" if self.spec.can_pause else "between its last step and the next"
            raise UsageError(
                f"world {stuck.argmax()} cannot restart now: with can_reset=False a world restarts "
                f"only {when}, or in a reset of all worlds"
            )
        before, self._refusal = self._refusal, BROKEN  # it stays so if Ctrl-C stops the reset
        try:
            if self._backlog is None:
                step = self._reset(seeds, chosen, options)
            else:
                reset = partial(self._reset, seeds, options=options)
                faults = self.faults if self.tolerates_faults else None
                step = self._backlog.reset(reset, chosen, (seeds, options), faults)
        except UsageError:
            self._refusal = before
            raise
        except SimulatorError as error:
            self._replay.seed(seeds, chosen)
            self._replay.label(error, is_step=False)
            raise
        self._replay.seed(seeds, chosen)
        return self._remember(step, chosen, is_reset=True)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        if refusal := self._refusal or self._call_status.refusal:
            raise UsageError(refusal)
        if where is None:
            chosen, read = self._everyone.copy(), None if self._all_act else self._acting
        else:
            chosen = check_where(where, self.spec.num_envs)
            read = self._acting & chosen.repeat(len(self.spec.agents))
        return self._keep(self.step_validated(self.check_actions(actions, read, self._legal), chosen))

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        if refusal := self._refusal or self._call_status.refusal:
            raise UsageError(refusal)
        seeds = None if seed is None else world_seeds(seed, self.spec.num_envs)
        leaves = self.check_actions(actions, None if self._all_act else self._acting, self._legal)
        options = None if options is None else check_options(options, self.spec.num_envs)
        step, start = self.step_and_reset_validated(leaves, seeds, options)
        self._keep(start or step)
        return step, start

    def step_and_reset_validated(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None]:
        """`step_and_reset`, for arguments that have been checked."""
        if self._call_status.refusal:  # an engine around it cannot know that it has lost a step
            raise UsageError(self._call_status.refusal)
        self._refusal = BROKEN
        try:
            can_fuse = self._all_act or (self.spec.can_reset and self._backlog is None)
            if type(options) is list:
                can_fuse &= self.takes_options_list
            pair = self._step_and_reset(actions, seeds, options) if can_fuse else None
        except UsageError:
            self._refusal = None
            raise
        except SimulatorError as error:
            self._replay.label(error, is_step=True)
            raise
        if pair is None:
            return self._step_then_reset(actions, seeds, options)
        step, start = pair
        self._replay.count(step.valid)
        if start is None or not self.spec.can_reset:
            self._remember(step, None, is_reset=False)
        if start is not None:
            self._replay.seed(seeds, step.world_done)
            self._remember(start, step.world_done, is_reset=True)
        return pair

    def _step_then_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None]:
        step = self.step_validated(actions, self._everyone.copy())
        if not has_any(done := self._restartable(step)):
            return step, None
        with self._losing_a_step():
            return step, self.reset(seed=seeds, where=done, options=options)

    def _restartable(self, step: Step) -> Array:
        """The worlds that `step_and_reset` resets after `step`. One that has failed is rebuilt first."""
        if not self.faults:
            return step.world_done
        done: Array = step.world_done & ~lost_worlds(self.faults, self.spec.num_envs)
        return done

    @contextmanager
    def _losing_a_step(self) -> Iterator[None]:
        """Guard the reset of a `step_and_reset`. If that fails or is refused, the caller loses the step."""
        try:
            yield
        except BaseException:
            self._call_status.refusal = BROKEN
            raise

    def step_validated(self, actions: list[Array], where: Array) -> Step:
        """`step`, for actions that have been checked."""
        if self._call_status.refusal:
            raise UsageError(self._call_status.refusal)
        self._refusal = BROKEN
        try:
            if self._backlog is None:
                step = self._step(actions, where)
            else:
                step = self._backlog.step(partial(self._step, actions), where)
        except UsageError:
            self._refusal = None
            raise
        except SimulatorError as error:
            self._replay.label(error, is_step=True)
            raise
        self._replay.count(step.valid)
        return self._remember(step, where, is_reset=False)

    def rebuild(self, where: Array) -> Array:
        """Make the simulators of these worlds anew, and any that are missing. Returns a mask of all those."""
        raise NotImplementedError

    def take_faults(self) -> list[Fault]:
        """Return the `faults` in the order of their worlds, and empty that list."""
        faults, self.faults = self.faults, []
        return sorted(faults, key=lambda fault: fault.worlds.start)

    def warm_up(self) -> None:
        """Compile now what a later call would, so that this does not count against its timeout."""

    def render(self, world: int = 0) -> Array:
        self._require_open()
        if self._refusal == NEW:
            raise UsageError("render came before reset: call reset() first")
        return self._render(check_world(world, self.spec.num_envs))

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        where: ArrayLike | None = None,
    ) -> list[Any]:
        return self.rpc_validated("call", (name, *check_call(args, kwargs)), self._choose(name, where))

    def get_attr(self, name: str, *, where: ArrayLike | None = None) -> list[Any]:
        return self.rpc_validated("get_attr", (name,), self._choose(name, where))

    def set_attr(
        self,
        name: str,
        value: Any,
        *,
        where: ArrayLike | None = None,
        create: bool = False,
        each: bool = False,
    ) -> None:
        method = "set_each" if each else "set_attr"
        self.rpc_validated(method, (name, value, bool(create)), self._choose(name, where))

    def rpc_validated(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        """Do `call`, `get_attr` or `set_attr`, for arguments as `_rpc` gets them.

        The method `"set_each"` is `set_attr(each=True)`, and has a list with a value for each world.
        """
        try:
            values = self._set_each(args, where) if method == "set_each" else self._rpc(method, args, where)
        except KeyboardInterrupt:
            if method != "get_attr":  # some worlds may have done it, and others not
                self._refusal = BROKEN
            raise
        if method == "set_attr":
            self._settings_log.record(args[0], args[1], where)
        elif method == "set_each":
            self._settings_log.record_each(args[0], args[1], where)
        return values

    def close(self) -> None:
        if self._refusal != CLOSED:
            self._refusal = CLOSED
            self._close()

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise UsageError("an env cannot be copied: make another, and restore a snapshot into it")

    def _choose(self, name: str, where: ArrayLike | None) -> Array:
        self._require_open()
        if not isinstance(name, str):
            raise UsageError(f"the name of an attribute must be a string, not {name!r}")
        return check_where(where, self.spec.num_envs)

    def _remember(self, step: Step, where: Array | None, is_reset: bool) -> Step:
        """Note what the next call is checked against. `where` is None for a step of all worlds."""
        if not self.spec.can_reset:
            where = np.ones_like(self._done) if where is None else where
            if is_reset or self.spec.can_pause:
                moved = where if is_reset else where & ~self._done
                self._ready = np.where(moved, step.world_done, self._ready)
            else:  # every other world has idled
                self._ready = where & ~self._done & step.world_done
            self._done = step.world_done.copy()
        self._acting = step.acting.copy()
        self._legal = None if step.legal is None else step.legal.copy()
        if self._backlog is not None and not self._backlog.owed:
            self._backlog = None
        self._all_act = self._backlog is None and has_all(self._acting)
        status = self._call_status
        status.moves += 1
        if self.spec.counts_episodes:
            status.world_done = step.world_done.tobytes()
        self._refusal = status.refusal = None
        return step

    # A hook raises UsageError only while nothing has moved.

    @abstractmethod
    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step: ...

    @abstractmethod
    def _step(self, actions: list[Array], where: Array) -> Step: ...

    def _step_and_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None] | None:
        """The two Steps of `step_and_reset`, by a quicker way than `_step` and `_reset`.

        None, with nothing moved, asks for those two instead.
        """
        return None

    def _set_each(self, args: tuple[Any, ...], where: Array) -> list[Any]:
        """Do `set_attr(each=True)`. `args` are the name, a list with a value for each world, and `create`."""
        name, values, create = args
        for world in np.flatnonzero(where).tolist():
            self._rpc("set_attr", (name, values[world], create), only_world(world, len(where)))
        return []

    @abstractmethod
    def _render(self, world: int) -> Array: ...

    @abstractmethod
    def _close(self) -> None: ...
