"""A compiled simulator as an Env: what the scalar batch and the batch of records share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import chain
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all
from gymbal.arrays.tree import Tree
from gymbal.batch.backlog import Owed
from gymbal.batch.base import BatchEnv
from gymbal.batch.faults import Fault
from gymbal.batch.results import picture
from gymbal.compiled.attributes import answer
from gymbal.compiled.layouts import MASKING, OBSERVING, layout_digest
from gymbal.compiled.plan import Plan, runs_as_python
from gymbal.compiled.table import Table
from gymbal.core.arguments import ResetOptions, Seed, Seeds, options_of
from gymbal.core.errors import (
    SimulatorError,
    SnapshotError,
    UsageError,
    as_simulator_error,
    require_known,
)
from gymbal.core.status import BROKEN
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState

Result = TypeVar("Result")


class CompiledBatch(BatchEnv):
    """The worlds of a `Simulator`, in a table. A subclass runs kernels over it, in the hooks at the end."""

    takes_options_list = True

    def __init__(self, plan: Plan, table: Table) -> None:
        super().__init__(plan.spec())
        self._simulator, self._table = plan.simulator, table
        self.tolerates_faults, self._is_compiled = plan.tolerates_faults, not runs_as_python()
        table.write("max_episode_steps", plan.limits())
        for name, default in plan.simulator.parameters.items():
            table.write(name, [self._convert(name, each.get(name, default)) for each in plan.settings])
        self._write_options(plan.simulator.options)
        self._proven_options: dict[str, Any] = {}
        """The latest options with which a reset succeeded. Only with others may it have to be undone."""
        self._live = np.zeros(plan.num_envs, bool)
        self._can_fuse = False
        """Every world is in an episode, and a failure need not be undone."""
        self._has_fixed_masks = not (plan.simulator.is_game or self.spec.masked)
        """While no world ends, each row acts, and may take any action."""
        (action,) = self.check_actions.layout.leaves
        self._action_shape, self._action_dtype = (self.spec.rows, *action.shape), action.dtype
        self._call_status.latest.copy_least()
        self._kept_at = -1
        """The count of moves at which the latest Step was kept, or restored."""
        self._has_owed = False
        """The latest restore brought a backlog of steps."""

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        if self.tolerates_faults:
            return self._despite_faults(partial(self._reset_with, seeds, options), where, in_reset=True)
        return self._reset_with(seeds, options, where)

    def _step(self, actions: list[Array], where: Array) -> Step:
        chosen, moving = _plain_array(actions[0]), where & self._live
        if self.tolerates_faults:
            return self._despite_faults(partial(self._step_worlds, chosen), moving, in_reset=False)
        return self._step_worlds(chosen, moving)

    def _despite_faults(self, do: Callable[[Array], Step], where: Array, in_reset: bool) -> Step:
        """`do` the worlds in `where`. A kernel stops at a fault, so it is undone and run again without it."""
        before, rest = self._table.array.copy(), where.copy()
        while True:
            try:
                return do(rest.copy())
            except SimulatorError as error:
                if not rest[error.world]:
                    raise
                self._table.array[...] = before
                rest[error.world] = False
                self._abandon(where & ~rest)
                self.faults.append(Fault.of_one_world(error, in_reset))

    def _note_live(self, live: Array) -> None:
        self._live = live
        self._can_fuse = has_all(live) and not self.tolerates_faults and self._backlog is None

    def replace_backlog(self, where: Array, owed: dict[int, Owed]) -> None:
        super().replace_backlog(where, owed)
        self._can_fuse &= self._backlog is None

    def _reset_with(self, seeds: Seeds, options: ResetOptions, where: Array) -> Step:
        if isinstance(options, list):
            own = [options[world] or {} for world in np.flatnonzero(where).tolist()]
            names = dict.fromkeys(chain.from_iterable(own))
        else:
            names = dict.fromkeys(options or ())
        if not names:
            self._table.seed(seeds, where)
            return self._reset_worlds(where)
        defaults = self._simulator.options
        require_known("option", names, defaults)
        if isinstance(options, dict):
            chosen = {name: self._convert(name, value).tolist() for name, value in options.items()}
        else:
            chosen = {
                name: [self._convert(name, x.get(name, defaults[name])).tolist() for x in own]
                for name in names
            }
        before = self._table.array.copy() if chosen != self._proven_options else None
        self._table.seed(seeds, where)
        try:
            self._write_options(chosen, where)
            step = self._reset_worlds(where)
        except SimulatorError as error:
            if before is None:
                raise
            self._table.array[...] = before
            failed = dict(defaults) | (
                chosen if isinstance(options, dict) else options_of(options, error.world) or {}
            )
            problem = f"the simulator cannot reset with the options {failed}: {error.problem}"
            raise UsageError(problem) from error
        finally:
            self._write_options({name: defaults[name] for name in chosen})
        if where.any():
            self._proven_options = chosen
        return step

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        step = self._run_directly(self._step_worlds, actions) if where is None else None
        if step is None:
            return super().step(actions, where=where)
        if not (self._can_fuse and self._has_fixed_masks):
            return self._remember(step, None, is_reset=False)
        self._call_status.moves += 1
        self._refusal = None
        return step

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        pair = self._run_directly(self._run_pair, actions) if seed is None and options is None else None
        if pair is None:
            return super().step_and_reset(actions, seed=seed, options=options)
        self._call_status.moves += 1
        self._refusal = None
        return pair

    def _run_directly(self, run: Callable[[Array], Result], actions: Tree) -> Result | None:
        """`run(actions)`, which steps all worlds and checks the actions' values. The caller ends the refusal.

        It returns None, with nothing moved, if the call needs the checks of `BatchEnv`. For a small batch
        those take several times as long as the kernel.
        """
        if not (
            type(actions) is np.ndarray
            and actions.dtype is self._action_dtype
            and actions.shape == self._action_shape
            and actions.flags.carray
            and self._can_fuse
            and not (self._refusal or self._call_status.refusal)
        ):
            return None
        self._refusal = BROKEN
        try:
            result = run(actions)
        except UsageError:
            self._refusal = None
            raise
        except SimulatorError as error:
            self._replay.label(error, is_step=True)
            raise
        self._replay.ticks += 1
        return result

    def _step_and_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None] | None:
        is_plain = self._can_fuse and seeds is None and options is None
        return self._run_pair(_plain_array(actions[0])) if is_plain else None

    def rebuild(self, where: Array) -> Array:
        for name in self._simulator.state:
            self._table.write(name, 0, where)
        return where

    def _keep(self, step: Step) -> Step:
        """Keep no Step that the table can give again. It lacks those that a restored backlog gave."""
        if self._has_owed or self._call_status.latest.step is None:
            self._kept_at = self._call_status.moves if self._has_owed else -1
            super()._keep(step)
        return step

    def _latest_step(self) -> Step | None:
        status = self._call_status
        return (
            super()._latest_step()
            if status.latest.depth or self._kept_at == status.moves
            else self._recall_step()
        )

    def _note_restore(self) -> None:
        self._kept_at, self._has_owed = self._call_status.moves, self._backlog is not None

    def _identify(self) -> tuple[str, dict[str, str]]:
        simulator = self._simulator
        functions = "+".join(each.__qualname__ for each in (simulator.reset, simulator.step))
        return simulator.name or f"compiled:{functions}", {"numpy": np.__version__}

    @cached_property
    def _state_key(self) -> str:
        """The name of the worlds' memory in a snapshot, which differs wherever its layout does."""
        return f"worlds.{layout_digest(self._table.dtype)}"

    def _get_state(self, episodes: bool) -> WorldState:
        return {self._state_key: self._table.get_words(), "live": self._live.copy()}

    def _prepare_state(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        if self._state_key not in state:
            raise SnapshotError(
                "the snapshot's worlds have other fields than these: the simulator's state, parameters, "
                "options and info must be the same, and so must hold_departed and NUMBA_DISABLE_JIT"
            )
        return super()._prepare_state(state, where, seeds, episodes)

    def _set_state(self, state: WorldState, where: Array, seeds: Seeds, episodes: bool) -> None:
        self._table.set_words(state[self._state_key], where)
        if seeds is not None:
            self._table.reseed(seeds, where)
        self._note_live(np.where(where, state["live"], self._live))

    def _raise_for(self, error: Exception, doing: str) -> NoReturn:
        """Raise a SimulatorError that names the world in which a kernel raised `error`."""
        self._refusal = BROKEN
        running = self._table.read("_is_running")
        world = int(running.argmax())
        doing = {OBSERVING: "observe", MASKING: "legal"}.get(running[world], doing)
        self._table.write("_is_running", 0)
        named = as_simulator_error(error, world, doing)
        if self._is_compiled:  # the traceback would show nothing of the user's
            named = SimulatorError(named.problem, named.world)
        raise self._explain(named) from error

    def _convert(self, name: str, value: Any) -> Array:
        return self._simulator.fields[name].convert(name, value)

    def _write_options(self, options: Mapping[str, Any], where: Array | None = None) -> None:
        for name, value in options.items():
            self._table.write(name, value, where)

    def _render(self, world: int) -> Array:
        if self._simulator.render is None:
            raise UsageError("this compiled simulator has no render function")
        try:
            frame = self._simulator.render(SimpleNamespace(**self._table.read_world(world)))
        except Exception as error:
            raise as_simulator_error(error, world, "render") from error
        return picture(frame, world)

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        return answer(self._simulator, self._table, method, args, where)

    def _set_each(self, args: tuple[Any, ...], where: Array) -> list[Any]:
        name, values, _ = args
        if name not in self._simulator.parameters and name not in self._simulator.state:
            return super()._set_each(args, where)
        self._table.write(name, self._simulator.fields[name].convert_each(name, values, where), where)
        return []

    def _close(self) -> None:
        del self._table

    @abstractmethod
    def _reset_worlds(self, where: Array) -> Step:
        """Reset these worlds, and `_note_live`."""

    @abstractmethod
    def _step_worlds(self, actions: Array, where: Array | None = None) -> Step:
        """Step these worlds, all of which are in an episode, and `_note_live`.

        Without `where` it steps all worlds, and first checks the actions' values.
        """

    @abstractmethod
    def _run_pair(self, actions: Array) -> tuple[Step, Step | None]:
        """Check the actions' values, step all worlds, and reset those that end."""

    @abstractmethod
    def _recall_step(self) -> Step:
        """The latest Step again, as it was before the caller could change it."""

    def _abandon(self, where: Array) -> None:
        """End the episodes of these worlds, without a last step."""
        self._live &= ~where

    def _explain(self, error: SimulatorError) -> SimulatorError:
        """`error`, with whatever else the table tells of it."""
        return error


def _plain_array(actions: Array) -> Array:
    """`actions` as a kernel takes them: contiguous, aligned and writable."""
    return actions if actions.flags.carray else actions.copy()
