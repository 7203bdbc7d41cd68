"""An Env for learners that cannot skip a row."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.batch.specs import require_every_row
from gymbal.core.arguments import Seed, check_where
from gymbal.core.autoreset import require_progress
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, unknown
from gymbal.core.info import overlay_info
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.wrappers.convert import on_host
from gymbal.wrappers.monitor import Monitor

Dead: TypeAlias = Literal["refuse", "pad"]

_WAY_OUT = 'pass dead="pad" to fill its row with zeros meanwhile, or use to_rllib or to_pettingzoo'


class Episodes(NamedTuple):
    """`[rows]` arrays. Only the rows in `counted` say anything."""

    counted: Array
    returns: Array
    """Raw."""
    lengths: Array
    """In the agent's own actions."""


class DenseRows(Wrapper):
    """NumPy arrays, in which all rows of a world begin together, act at every step and end together.

    A first step pays nothing and is not the last: its reward joins the next, and an episode without an action
    is passed over. `user` names the adapter in errors.

    With `dead="pad"`, the row of an agent who is not there shows zeros, and its actions are not read. Its
    last observation and its flags come when the world ends.
    """

    def __init__(self, env: Env, user: str, dead: Dead = "refuse") -> None:
        require_env(env, user)
        require_no_turns(env.spec, user, dead)
        self._monitor = Monitor(on_host(env))
        super().__init__(self._monitor)
        self._user, self._pads, self._agents = user, dead == "pad", len(env.spec.agents)
        self._layout = Layout("observation", env.spec.observation_space)
        self._owed = np.zeros((2, env.spec.rows), np.float32)
        """What first steps paid, as reward and raw reward."""
        self._ends = np.zeros((2, env.spec.rows), bool)
        """Each row's two flags, until its world ends."""
        self._no_episodes = Episodes(np.zeros(env.spec.rows, bool), *np.zeros((2, env.spec.rows)))
        self.episodes = self._no_episodes
        """Those of the worlds that ended in the latest step."""

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        step, rounds = self.env.reset(seed=seed, where=where, options=options), 0
        paid, info = np.array([step.reward, step.raw_reward]), step.info
        while has_any(again := step.world_done & chosen):
            require_progress(rounds := rounds + 1, again)
            step = self.env.reset(where=again, options=options)
            np.copyto(paid, (step.reward, step.raw_reward), where=again.repeat(self._agents))
            info = overlay_info(info, step.info, again.repeat(self._agents))
        begun = chosen.repeat(self._agents)
        np.copyto(self._owed, paid, where=begun)
        np.copyto(self._ends, (step.terminated, step.truncated), where=begun)
        reward, raw_reward = np.zeros_like(paid)
        step = replace(step, reward=reward, raw_reward=raw_reward, info=info)
        return self._show(step, begun, begun.copy())

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        step = self.env.step(actions, where=where)
        # A world may move on without a valid row, if all its agents are between two steps of their own.
        moved = step.acting.reshape(-1, self._agents).any(axis=1) & check_where(where, self.spec.num_envs)
        rows = (moved | step.valid.reshape(-1, self._agents).any(axis=1)).repeat(self._agents)
        np.copyto(self._ends, (step.terminated, step.truncated), where=step.valid)
        if self._owed.any():
            reward, raw_reward = np.where(rows, np.add(self._owed, (step.reward, step.raw_reward)), 0)
            step, self._owed[:, rows] = replace(step, reward=reward, raw_reward=raw_reward), 0
        if has_any(joins := step.first & step.acting):
            np.copyto(self._owed, (step.reward, step.raw_reward), where=joins)
            reward, raw_reward = np.where(joins, 0, (step.reward, step.raw_reward))
            step = replace(step, reward=reward, raw_reward=raw_reward)
        ended = rows & step.world_done.repeat(self._agents) & (self._ends[0] | self._ends[1])
        self._count(ended & ~step.crashed)
        return self._show(step, rows, np.zeros_like(rows))

    def _count(self, ended: Array) -> None:
        self.episodes = self._no_episodes
        if has_any(ended):
            last = self._monitor.last
            self.episodes = Episodes(ended, last["return"], last["length"])

    def _show(self, step: Step, moved: Array, first: Array) -> Step:
        """`moved` are the rows of the worlds that did."""
        is_over = step.world_done.repeat(self._agents)
        if not has_all(is_there := step.acting | is_over):
            if not self._pads and has_any(missing := moved & ~is_there):
                raise self._refuse(missing, "is not acting, while its world goes on")
            leaves = [leaf.copy() for leaf in self._layout.flatten(step.observation)]
            for leaf in leaves:
                leaf[~is_there] = 0
            step = replace(step, observation=self._layout.build(leaves))
        if not self._pads and has_any(missing := moved & is_over & ~step.valid):
            raise self._refuse(missing, "got no step when its world ended")
        truncated = self._ends[1] & moved & is_over
        terminated = (self._ends[0] | ~truncated) & moved & is_over  # so is an agent who never came
        acting = step.acting.reshape(-1, self._agents).any(axis=1).repeat(self._agents)
        return replace(
            step, valid=moved, first=first, terminated=terminated, truncated=truncated, acting=acting
        )

    def _refuse(self, rows: Array, problem: str) -> UsageError:
        world, agent = divmod(int(rows.argmax()), self._agents)
        cause = f"world {world}: {self.spec.agents[agent]} {problem}"
        return UsageError(f"{cause}, and {self._user} cannot skip a row: {_WAY_OUT}")


def require_no_turns(spec: Spec, user: str, dead: Dead = "refuse") -> None:
    """What can be refused before the first step."""
    check_dead(dead)
    require_every_row(spec, user)
    if spec.turn_based:
        raise UsageError(
            f"{user} cannot skip the rows of a turn-based env that are not to move: "
            "seat the learner with gymbal.Versus(env, opponent)"
        )
    if spec.holds_departed and dead != "pad":
        raise UsageError(f"an agent may leave this env early, and {user} cannot skip a row: {_WAY_OUT}")


def check_dead(dead: object) -> None:
    if dead not in ("refuse", "pad"):
        raise unknown("value of dead", str(dead), ["refuse", "pad"])
