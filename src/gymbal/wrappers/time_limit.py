"""A limit on the steps of a world."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.tree import Tree
from gymbal.batch.specs import require_every_row
from gymbal.core.arguments import Seed, check_int, check_where
from gymbal.core.device import require_host
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper, layers
from gymbal.wrappers.monitor import Monitor
from gymbal.wrappers.video import Video


class TimeLimit(Wrapper):
    """Ends a world at its `steps`-th step, and truncates its open episodes.

    As in Gymnasium, a row that terminates on that very step has both flags.
    """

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
        for inner in layers(env):
            if isinstance(inner, Monitor | Video):
                name = type(inner).__name__
                raise UsageError(
                    f"a {name} inside TimeLimit would miss the episodes that it cuts: "
                    f"put it outside, as in {name}(TimeLimit(env, {steps}), ...)"
                )
        self.spec = replace(env.spec, max_episode_steps=min(steps, env.spec.max_episode_steps or steps))
        self._agents = len(env.spec.agents)
        self._steps = np.zeros(env.spec.num_envs, np.int64)
        self._live = np.zeros(env.spec.num_envs, bool)
        self._open = np.zeros(env.spec.rows, bool)

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        step = self.env.reset(seed=seed, where=where, options=options)
        self._steps[chosen] = 0
        self._open[chosen.repeat(self._agents)] = False
        return self._cut(step)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        allowed = check_where(where, self.spec.num_envs) & (self._steps < self._limit)
        step = self.env.step(actions, where=None if allowed.all() else allowed)
        self._steps += step.valid if self.spec.first_ready else allowed & self._live
        return self._cut(step)

    def _cut(self, step: Step) -> Step:
        is_late = self._steps >= self._limit
        late_rows = is_late.repeat(self._agents)
        # An open row that saw nothing in this step still needs a last one.
        cut = late_rows & (self._open | step.valid)
        self._open = (self._open | step.valid) & ~(step.terminated | step.truncated | cut)
        self._live = ~(step.world_done | is_late)
        if not is_late.any():
            return step
        return replace(
            step,
            valid=step.valid | cut,
            truncated=step.truncated | cut,
            acting=step.acting & ~late_rows,
            world_done=step.world_done | is_late,
            legal=None if step.legal is None else step.legal | late_rows[:, None],
        )
