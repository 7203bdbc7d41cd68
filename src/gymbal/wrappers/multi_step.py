"""`MultiStep`: the base of the wrappers that take several steps for one call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.info import batch_info, split_info
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import illegal_rows
from gymbal.batch.layout import Layout
from gymbal.core.arguments import ResetOptions, Seed, check_where
from gymbal.core.env import Env
from gymbal.core.step import MOVE_REWARD, Step
from gymbal.core.wrapper import Wrapper
from gymbal.wrappers.folding import EVENTS, Fold


class MultiStep(Wrapper):
    """A wrapper that plays up to `n` steps of `player` for one of its own, and folds them into one Step.

    A world stops early when it ends, when a row must act that gave no action, or when an action has become
    illegal. One Step cannot hold the end of a life and the start of the next. So if an agent leaves and comes
    back within a call, its first step is held for the next call, in which its world does not move. Until
    then nobody in that world acts.
    """

    fixed_attributes = ("_n",)
    unsaved_attributes: Sequence[str] = ("_agents", "_observations")

    def __init__(self, env: Env, player: Env, n: int) -> None:
        super().__init__(env)
        self._player, self._n, self._agents, inner = player, n, len(env.spec.agents), player.spec
        low, high = (float(getattr(inner.reward_space, side)) for side in ("low", "high"))
        self.spec = replace(
            inner,
            reward_space=spaces.Box(min(low, n * low), max(high, n * high), ()),
            max_episode_steps=inner.max_episode_steps and -(-inner.max_episode_steps // n),
            render_fps=inner.render_fps and inner.render_fps / n,
        )
        self._observations = Layout("observation", inner.observation_space)
        self.row_state |= {"acting": np.zeros(inner.rows, bool), "held": np.zeros(inner.rows, bool)}

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        step = self._player.reset(seed=seed, where=where, options=options)
        self.row_state["held"] &= ~chosen.repeat(self._agents)
        return self._output(step)

    def _play(self, moves: Iterable[Tree], chosen: Array) -> Step:
        """Take the actions of `moves` one after the other, in the worlds of the mask `chosen`."""
        state, fold = self.row_state, Fold(self.spec.rows)
        released = state["held"] & chosen.repeat(self._agents)
        going, step = chosen & ~self._worlds_of(state["held"]), None
        for actions in moves:
            if step is not None:
                going &= ~(step.world_done | self._worlds_of(self._must_choose(step, actions)))
                if not has_any(going):
                    break
            before, step = step, self._player.step(actions, where=None if has_all(going) else going)
            is_back = before is not None and has_any(step.first) and has_any(back := step.first & fold.ended)
            fold.add(self._hold(step, back, before) if before and is_back else step)
        assert step is not None
        if has_any(released):
            fold.add(self._release(step, released))
        return self._output(fold.result(step, has_agents=self._agents > 1))

    def _must_choose(self, step: Step, actions: Tree) -> Array:
        """The rows that cannot go on with `actions`."""
        rows: Array = step.first | (step.acting & ~self.row_state["acting"])
        if step.legal is not None:
            rows |= step.acting & illegal_rows(
                self._player.spec.action_space, np.asarray(actions), step.legal
            )
        return rows

    def _hold(self, step: Step, rows: Array, before: Step) -> Step:
        """Keep the first steps of `rows`, and return `step` without them. `before` shows their last ones."""
        state = self.row_state
        values: dict[str, Any] = {name: getattr(step, name) for name in EVENTS} | {
            "info": np.array(split_info(step.info, len(rows)))
        }
        values |= {leaf.key: leaf.pick(before.observation) for leaf in self._observations.leaves}
        for name, value in values.items():
            if name not in state:
                state[name] = np.zeros_like(value)
            state[name][rows] = value[rows]
        state["held"] |= rows
        events: dict[str, Any] = {name: np.where(rows, False, values[name]) for name in EVENTS}
        return replace(step, **events)

    def _release(self, latest: Step, rows: Array) -> Step:
        """The Step that was held for `rows`."""
        state, at = self.row_state, np.flatnonzero(rows).tolist()
        state["held"] &= ~rows
        # The call in which it happened has reported its `move_reward`.
        infos = [{name: x for name, x in state["info"][row].items() if name != MOVE_REWARD} for row in at]
        events = {name: np.where(rows, state[name], False) for name in EVENTS}
        return replace(latest, info=batch_info(infos, at, len(rows)), **events)

    def _output(self, step: Step) -> Step:
        """`step`, in which each world with a held row stands as it did before that row came back."""
        state = self.row_state
        if has_any(held := state["held"]):
            waiting = self._worlds_of(held)
            rows, leaves = waiting.repeat(self._agents), []
            for leaf in self._observations.leaves:
                leaves.append(array := leaf.pick(step.observation).copy())
                array[held] = state[leaf.key][held]
            step = replace(
                step,
                observation=self._observations.build(leaves),
                acting=step.acting & ~rows,
                world_done=step.world_done & ~waiting,
                legal=None if step.legal is None else step.legal | rows[:, None],
            )
        state["acting"] = step.acting.copy()
        return step if self.spec.masked or step.legal is None else replace(step, legal=None)

    def _worlds_of(self, rows: Array) -> Array:
        return rows if self._agents == 1 else np.asarray(rows.reshape(-1, self._agents).any(axis=1))
