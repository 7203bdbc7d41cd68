"""The batch of any compiled simulator: arrays, masks, info and several agents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.compiled.batch import CompiledBatch
from gymbal.compiled.codegen.actions import NO_MASK, action_test
from gymbal.compiled.codegen.kernels import record_kernel
from gymbal.compiled.codegen.record_loops import BOTH, RESET, STEP
from gymbal.compiled.layouts import record_dtype
from gymbal.compiled.outputs import Outputs
from gymbal.compiled.plan import Plan
from gymbal.compiled.table import Table
from gymbal.compiled.threads import threaded
from gymbal.core.errors import SimulatorError
from gymbal.core.step import Step


class RecordBatch(CompiledBatch):
    """The worlds of a simulator, each as one record, with any `extra` fields."""

    def __init__(self, plan: Plan, extra: Sequence[Any] = ()) -> None:
        dtype = record_dtype(plan.simulator, plan.holds_departed, extra)
        super().__init__(plan, Table(dtype, plan.num_envs, 1))
        self._no_actions = np.zeros(self._action_shape, self._action_dtype)
        self._steps, self._starts = Outputs(self.spec, dtype), Outputs(self.spec, dtype)
        self._table.field("_rows")["exists"] = True
        self._abandon(self._everyone)
        self._kernel, self._are_valid = self._load_kernel(), action_test(self.spec.action_space)
        self._latest_rest, self._latest_is_reset = b"", False
        """The block of the latest Step that has all but its observation, and whether a reset gave it."""
        simulator, given = plan.simulator, plan.simulator.reset_info
        self._info = (*simulator.info, *simulator.agent_info)
        self._step_info = [] if given is None else [name for name in self._info if name not in given]

    def _load_kernel(self) -> Callable[..., int]:
        """`record_loops.run` for all worlds, so without its first two arguments."""
        kernel, nobody = record_kernel(self._simulator, self._table.dtype), ~self._everyone

        def reset_nobody(begin: int, end: int, table: Array, _: int, actions: Array, *arrays: Array) -> int:
            return kernel(begin, end, table, RESET, actions, nobody, *arrays[1:])

        return threaded(kernel, self.spec.num_envs, reset_nobody)

    def _reset_worlds(self, where: Array) -> Step:
        return self._run("reset", RESET, self._no_actions, where)

    def _step_worlds(self, actions: Array, where: Array | None = None) -> Step:
        if where is None:
            self._check_values(actions)
            where = self._everyone
        return self._run("step", STEP, actions, where)

    def _run(self, doing: str, mode: int, actions: Array, where: Array) -> Step:
        step, *blocks = self._steps.new()
        try:
            self._kernel(self._table.array, mode, actions, where, *blocks, *blocks)
        except Exception as error:
            self._raise_for(error, doing)
        self._latest_rest, self._latest_is_reset = blocks[1].tobytes(), mode == RESET
        self._note_live(~step.world_done)
        return self._drop_unused_info(step)

    def _recall_step(self) -> Step:
        step, *blocks = self._steps.new()
        self._kernel(self._table.array, STEP, self._no_actions, ~self._everyone, *blocks, *blocks)
        blocks[1][...] = np.frombuffer(self._latest_rest, np.uint8)
        return self._drop_unused_info(step)

    def _drop_unused_info(self, step: Step) -> Step:
        """Remove from the latest Step's info the keys that no row has."""
        if step.info:
            unused = self._step_info if self._latest_is_reset else ()
            for name in unused if has_any(step.valid) else self._info:
                del step.info[name], step.info[f"_{name}"]
        return step

    def _check_values(self, actions: Array) -> None:
        legal = NO_MASK if self._legal is None else self._legal
        if not self._are_valid(actions.ravel(), self._acting, legal):
            self.check_actions(actions, self._acting, self._legal)

    def _run_pair(self, actions: Array) -> tuple[Step, Step | None]:
        self._check_values(actions)
        (step, final, outcome), (start, first, opening) = self._steps.new(), self._starts.new()
        try:
            self._kernel(self._table.array, BOTH, actions, self._everyone, final, outcome, first, opening)
        except Exception as error:
            self._raise_for(error, "step or reset")
        last, rest = (start, opening) if has_any(step.world_done) else (step, outcome)
        self._latest_rest, self._latest_is_reset = rest.tobytes(), last is start
        if self._step_info and last is start:
            self._drop_unused_info(start)
        if last.legal is not None:
            self._legal = last.legal.copy()
        if self._simulator.is_game:
            self._acting = last.acting.copy()
            self._all_act = has_all(self._acting)
        return step, start if last is start else None

    def _abandon(self, where: Array) -> None:
        super()._abandon(where)
        self._table.write("_done", True, where)
        rows = self._table.field("_rows")
        rows["acting"][where] = False
        if self.spec.masked:
            rows["legal"][where] = True

    def _explain(self, error: SimulatorError) -> SimulatorError:
        agent = self._table.field("_agent")[error.world, 0]
        if not self._simulator.is_game or agent < 0:
            return error
        return SimulatorError(f"for {self.spec.agents[agent]}, {error.problem}", error.world, error.traceback)
