"""`TimeLimit`: a limit on the steps of a world."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import Tree
from gymbal.batch.specs import require_every_row, require_host
from gymbal.core.arguments import ResetOptions, Seed, check_int, check_where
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
        require_host(env.spec, "TimeLimit")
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
        self.world_state["steps"] = np.zeros(env.spec.num_envs, np.int64)
        self.row_state["open"] = np.zeros(env.spec.rows, bool)
        self._ones = np.ones(env.spec.num_envs, np.int64)

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        step = self.env.reset(seed=seed, where=where, options=options)
        self.world_state["steps"][chosen] = 0
        self.row_state["open"][chosen.repeat(self._agents)] = False
        return self._cut(step)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        steps = self.world_state["steps"]
        allowed = check_where(where, self.spec.num_envs) & (steps < self._limit)
        step = self.env.step(actions, where=None if has_all(allowed) else allowed)
        steps += step.valid if self.spec.first_ready else allowed
        return self._cut(step)

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        steps = self.world_state["steps"]
        if steps.item(steps.argmax()) + 1 >= self._limit:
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
        is_open = self.row_state["open"]
        is_open |= step.valid
        is_open &= ~(step.terminated | step.truncated | step.world_done.repeat(self._agents))

    def _cut(self, step: Step) -> Step:
        is_late = self.world_state["steps"] >= self._limit
        if has_any(is_late):
            step = self._truncate(step, is_late)
        self._note_open_rows(step)
        return step

    def _truncate(self, step: Step, is_late: Array) -> Step:
        late_rows = is_late.repeat(self._agents)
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
