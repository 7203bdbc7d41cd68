"""`MultiStep`: the base of the wrappers that take several steps for one call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Tensor, copy, namespace
from gymbal.arrays.info import merge_masked_info
from gymbal.arrays.masks import any_agent, false_like, for_agents, may_have_any, select, unless_all
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import illegal_rows
from gymbal.batch.layout import Layout
from gymbal.batch.specs import on_device
from gymbal.core.arguments import ResetOptions, Seed, device_where
from gymbal.core.env import Env
from gymbal.core.step import MOVE_REWARD, Step
from gymbal.core.wrapper import Wrapper
from gymbal.wrappers.folding import EVENTS, fold, only_rows


class MultiStep(Wrapper):
    """A wrapper that plays up to `n` steps of `player` for one of its own, and folds them into one Step.

    A world stops early when it ends, when a row must act that gave no action, or when an action has become
    illegal. One Step cannot hold the end of a life and the start of the next. So if an agent leaves and comes
    back within a call, its first step is held for the next call, in which its world does not move. Until
    then nobody in that world acts.
    """

    fixed_attributes: Sequence[str] = ("_n",)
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
        self.row_state |= {name: on_device(np.zeros(inner.rows, bool), inner) for name in ("acting", "held")}

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen = device_where(where, self.spec)
        step = self._player.reset(seed=seed, where=where, options=options)
        self.row_state["held"] = self.row_state["held"] & ~for_agents(chosen, self._agents)
        return self._output(step)

    def _play(self, moves: Iterable[Tree], chosen: Tensor) -> Step:
        """Take the actions of `moves` one after the other, in the worlds of the mask `chosen`."""
        held, agents = self.row_state["held"], self._agents
        steps: list[Step] = []
        going, ended, step = chosen & ~any_agent(held, agents), false_like(held), None
        # On a device a Step would be held at every move, just in case. A lone agent's world stops instead.
        holds = agents > 1 or self.spec.device is None
        for actions in moves:
            if step is not None:
                if may_have_any(step.terminated) or may_have_any(step.truncated):
                    ended = ended | step.terminated | step.truncated
                stops = any_agent(self._must_choose(step, actions), agents) | step.world_done
                if may_have_any(stops):
                    going = going & ~(stops if holds else stops | ended)
                if not may_have_any(going):
                    break
            before, step = step, self._move(actions, going)
            if holds and before and may_have_any(step.first) and may_have_any(back := step.first & ended):
                steps.append(self._hold(step, back, before))
            else:
                steps.append(step)
        if self._may_hold(held) and may_have_any(released := held & for_agents(chosen, agents)):
            steps.append(self._release(steps[-1], released))
        return self._output(fold(steps, agents > 1))

    def _move(self, actions: Tree, going: Tensor) -> Step:
        """Take one step of `player`, in the worlds of the mask `going`."""
        return self._player.step(actions, where=unless_all(going))

    def _may_hold(self, rows: Tensor) -> bool:
        return "reward" in self.row_state and may_have_any(rows)

    def _must_choose(self, step: Step, actions: Tree) -> Tensor:
        """The rows that cannot go on with `actions`."""
        rows = step.first | (step.acting & ~self.row_state["acting"])
        if step.legal is None:
            return rows
        taken = np.asarray(actions) if self.spec.device is None else on_device(actions, self.spec)
        return rows | (step.acting & illegal_rows(self._player.spec.action_space, taken, step.legal))

    def _hold(self, step: Step, rows: Tensor, before: Step) -> Step:
        """Keep the first steps of `rows`, and return `step` without them. `before` shows their last ones."""
        state = self.row_state
        values = {name: getattr(step, name) for name in EVENTS}
        values |= {leaf.key: leaf.pick(before.observation) for leaf in self._observations.leaves}
        state |= {name: select(rows, value, state.get(name, value)) for name, value in values.items()}
        # This call reports the `move_reward`.
        info = {name: x for name, x in step.info.items() if name not in (MOVE_REWARD, f"_{MOVE_REWARD}")}
        state["info"] = merge_masked_info([(state.get("info", {}), state["held"]), (info, rows)])
        state["held"] = state["held"] | rows
        return replace(step, **only_rows(values, ~rows))

    def _release(self, latest: Step, rows: Tensor) -> Step:
        """The Step that was held for `rows`. It leaves the `move_reward` of the call as it is."""
        state = self.row_state
        state["held"] = state["held"] & ~rows
        info = dict(state["info"])
        if MOVE_REWARD in latest.info:
            info[MOVE_REWARD] = namespace(rows).zeros_like(latest.info[MOVE_REWARD])
        return replace(latest, info=info, **only_rows(state, rows))

    def _output(self, step: Step) -> Step:
        """`step`, in which each world with a held row stands as it did before that row came back."""
        state = self.row_state
        if self._may_hold(held := state["held"]):
            waiting, layout = any_agent(held, self._agents), self._observations
            rows = for_agents(waiting, self._agents)
            leaves = [select(held, state[leaf.key], leaf.pick(step.observation)) for leaf in layout.leaves]
            step = replace(
                step,
                observation=layout.build(leaves),
                acting=step.acting & ~rows,
                world_done=step.world_done & ~waiting,
                legal=None if step.legal is None else step.legal | rows[:, None],
            )
        state["acting"] = copy(step.acting)
        return step if self.spec.masked or step.legal is None else replace(step, legal=None)
