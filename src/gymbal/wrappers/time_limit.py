"""`TimeLimit`: a limit on the steps of a world."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Tensor
from gymbal.arrays.masks import for_agents, has_all, may_have_any, unless_all
from gymbal.arrays.tree import Tree
from gymbal.batch.specs import on_device, require_every_row
from gymbal.core.arguments import ResetOptions, Seed, check_int, device_where
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper


class TimeLimit(Wrapper):
    """A wrapper that ends a world at its `steps`-th step, and truncates its open episodes.

    As in Gymnasium, a row that terminates on that very step has both flags.
    """

    fixed_attributes = ("_limit",)
    unsaved_attributes = ("_agents", "_ones")

    def __init__(self, env: Env, steps: int) -> None:
        super().__init__(env)
        self._limit = check_int("steps", steps, 1)
        if env.spec.turn_based:
            raise UsageError(
                "TimeLimit has no last observation for a player who waits: set the limit in the game"
            )
        if env.spec.holds_departed:
            raise UsageError(
                "TimeLimit would lose the last steps that are held: set the limit in the simulator"
            )
        if len(env.spec.agents) > 1:  # a step in which none of them acts would look like one in flight
            require_every_row(env.spec, "TimeLimit, for several agents,")
        if not env.spec.can_reset:
            raise UsageError(
                "TimeLimit needs worlds that can restart at any time: set the limit in the simulator"
            )
        if env.spec.counts_episodes:
            raise UsageError(
                "a Monitor, Video or Record inside TimeLimit would miss the episodes that it cuts: put it "
                f"outside, as in Monitor(TimeLimit(env, {steps})), Video(TimeLimit(env, {steps}), ...) or "
                f"Record(TimeLimit(env, {steps}), ...)"
            )
        self.spec = replace(env.spec, max_episode_steps=min(steps, env.spec.max_episode_steps or steps))
        self._agents = len(env.spec.agents)
        self.world_state["steps"] = on_device(np.zeros(env.spec.num_envs, np.int64), env.spec)
        self.row_state["open"] = on_device(np.zeros(env.spec.rows, bool), env.spec)
        self._ones = np.ones(env.spec.num_envs, np.int64)

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen = device_where(where, self.spec)
        step = self.env.reset(seed=seed, where=where, options=options)
        self.world_state["steps"] = self.world_state["steps"] * ~chosen
        self.row_state["open"] = self.row_state["open"] & ~for_agents(chosen, self._agents)
        return self._cut(step)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        steps = self.world_state["steps"]
        allowed = device_where(where, self.spec) & (steps < self._limit)
        step = self.env.step(actions, where=unless_all(allowed))
        self.world_state["steps"] = steps + (step.valid if self.spec.first_ready else allowed)
        return self._cut(step)

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        steps = self.world_state["steps"]
        if type(steps) is not np.ndarray or steps.item(steps.argmax()) + 1 >= self._limit:
            return super().step_and_reset(actions, seed=seed, options=options)
        step, start = self.env.step_and_reset(actions, seed=seed, options=options)
        steps += step.valid if self.spec.first_ready else self._ones
        if start is not None:
            steps[step.world_done] = 0
        if has_all((start or step).acting):  # the usual case
            self.row_state["open"].fill(True)
        else:
            for each in filter(None, (step, start)):
                self._note_open_rows(each)
        return step, start

    def _note_open_rows(self, step: Step) -> None:
        is_over = step.terminated | step.truncated | for_agents(step.world_done, self._agents)
        self.row_state["open"] = (self.row_state["open"] | step.valid) & ~is_over

    def _cut(self, step: Step) -> Step:
        is_late = self.world_state["steps"] >= self._limit
        if may_have_any(is_late):
            step = self._truncate(step, is_late)
        self._note_open_rows(step)
        return step

    def _truncate(self, step: Step, is_late: Tensor) -> Step:
        late_rows = for_agents(is_late, self._agents)
        # An open row that saw nothing in this step still needs a last one.
        cut = late_rows & (self.row_state["open"] | step.valid)
        return replace(
            step,
            valid=step.valid | cut,
            truncated=step.truncated | cut,
            acting=step.acting & ~late_rows,
            world_done=step.world_done | is_late,
            legal=None if step.legal is None else step.legal | late_rows[:, None],
        )
