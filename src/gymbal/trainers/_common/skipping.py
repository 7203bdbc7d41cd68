"""Wrappers that pass over the stretches in which nobody can act."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.info import overlay_info
from gymbal.arrays.masks import has_any
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.core.arguments import ResetOptions, Seed, check_where
from gymbal.core.autoreset import require_progress
from gymbal.core.errors import SimulatorError
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper

_EVENTS = ("reward", "raw_reward", "valid", "first", "terminated", "truncated", "crashed")
"""The fields of a Step that tell what one call did to a row. The others hold until they change."""


class SkipEmptyEpisodes(Wrapper):
    """A wrapper of NumPy worlds that resets one again if its new episode is over before anyone can act."""

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        return self._skip(self.env.reset(seed=seed, where=where, options=options), chosen, options)

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        step, start = self.env.step_and_reset(actions, seed=seed, options=options)
        return step, start and self._skip(start, step.world_done, options)

    def _skip(self, start: Step, chosen: Array, options: ResetOptions) -> Step:
        rounds = 0
        while has_any(start.world_done) and has_any(again := start.world_done & chosen):
            require_progress(rounds := rounds + 1, again)
            later, rows = self.env.reset(where=again, options=options), again.repeat(len(self.spec.agents))
            events = {name: np.where(rows, getattr(later, name), getattr(start, name)) for name in _EVENTS}
            start = replace(later, info=overlay_info(start.info, later.info, rows), **events)
        return start


class SkipIdleSteps(Wrapper):
    """A wrapper that steps one world on until someone must act or it is over, and joins those steps."""

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        return self._skip(self.env.reset(seed=seed, where=where, options=options))

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        return self._skip(self.env.step(actions, where=where))

    def _skip(self, step: Step) -> Step:
        while not (has_any(step.acting) or step.world_done[0]):
            layout = Layout("action", self.spec.action_space)
            later = self.env.step(layout.build(layout.zeros(self.spec.rows)))
            if has_any(back := later.valid & (step.terminated | step.truncated)):
                agent = self.spec.agents[back.argmax()]
                raise SimulatorError(f"{agent} left and came back before anyone had acted")
            # Rewards add up, and the sum of two masks is their union.
            events = {name: getattr(step, name) + getattr(later, name) * later.valid for name in _EVENTS}
            step = replace(later, info=overlay_info(step.info, later.info, later.valid), **events)
        return step
