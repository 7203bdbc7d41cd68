"""`Versus`: one seat of a game, against an opponent."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.info import merge_info
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import ActionCheck
from gymbal.batch.layout import Layout
from gymbal.batch.specs import require_host
from gymbal.core.arguments import ResetOptions, Seed, Seeds, check_where, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import ActionError, SimulatorError, UsageError
from gymbal.core.status import NEW
from gymbal.core.step import MOVE_REWARD, Policy, Step, step_fields
from gymbal.core.wrapper import Wrapper
from gymbal.wrappers.folding import EVENTS, REWARDS, Fold


class Versus(Wrapper):
    """A batch with one row a world: the learner's. `opponent` plays every other agent.

    `opponent` is a policy, which sees the inner step with only its own rows acting. Assign to
    `.opponent` to swap it.

    `seat` is an agent's name or number, or "random", which draws one for each episode from the world's seed.

    >>> import gymbal
    >>> from gymbal.testing import Nim
    >>> with Versus(gymbal.make(Nim(stones=2)), lambda step: [0, 0], seat="first") as env:
    ...     step = env.reset()
    ...     env.step([0]).reward.tolist()  # we take one stone, and the opponent the last
    [-1.0]
    """

    fixed_attributes = ("_seat",)
    policy_attributes = ("opponent",)
    unsaved_attributes = ("_agents", "_layout", "_check", "_check_opponent")

    def __init__(self, env: Env, opponent: Policy, *, seat: str | int = "random") -> None:
        super().__init__(env)
        require_host(env.spec, "Versus")
        inner, self.opponent = env.spec, opponent
        if not callable(opponent):
            raise UsageError(f"opponent must be a function from a step to actions, not {opponent!r}")
        if len(inner.agents) < 2 or not (inner.can_pause and inner.can_reset):
            raise UsageError("Versus needs worlds of several agents, which can pause and restart at any time")
        self._seat = _choose_seat(seat, inner.agents)
        self.spec = replace(
            inner,
            agents=("agent",),
            turn_based=False,
            holds_departed=False,
            first_ready=False,
            render_fps=inner.render_fps and inner.render_fps / (len(inner.agents) if inner.turn_based else 1),
            agent_observation_spaces=self._own(inner.agent_observation_spaces),
            agent_action_spaces=self._own(inner.agent_action_spaces),
        )
        self._agents, worlds = len(inner.agents), inner.num_envs
        self._layout = Layout("observation", inner.observation_space)
        self._check, self._check_opponent = ActionCheck(self.spec), ActionCheck(inner)
        self.world_state |= {
            "seat": np.zeros(worlds, np.intp),
            "generator": np.full(worlds, None, object),
            "acting": np.zeros(worlds, bool),
            **dict(zip((leaf.key for leaf in self._layout.leaves), self._layout.zeros(worlds), strict=True)),
            # The events of each world's latest inner step. Others may move before its opponent is asked.
            **{
                name: np.zeros((worlds, self._agents), np.float32 if name in REWARDS else bool)
                for name in EVENTS
            },
        }

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen, seeds = check_where(where, self.spec.num_envs), world_seeds(seed, self.spec.num_envs)
        step = self.env.reset(seed=seed, where=where, options=options)
        self._draw_seats(np.flatnonzero(chosen).tolist(), seeds)
        return self._play_on(step, chosen)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        if "inner" not in self.world_state:
            raise UsageError(NEW)
        before, rows = Step(**self.world_state["inner"]), self._rows()
        moving = check_where(where, self.spec.num_envs) & self.world_state["acting"]
        ours = self._check(actions, moving, None if before.legal is None else before.legal[rows])
        leaves = self._ask_opponent(before, moving)  # in some games it moves at the same time
        for leaf, own in zip(leaves, ours, strict=True):
            leaf[rows] = own
        return self._play_on(self.env.step(self._check.layout.build(leaves), where=moving), moving)

    def _own(self, spaces: tuple[Space[Any], ...] | None) -> tuple[Space[Any], ...] | None:
        return None if self._seat is None or spaces is None else (spaces[self._seat],)

    def _rows(self) -> Array:
        """The learner's row of each world, in the inner batch."""
        rows: Array = np.arange(self.spec.num_envs) * self._agents + self.world_state["seat"]
        return rows

    def _draw_seats(self, worlds: list[int], seeds: Seeds) -> None:
        generators = self.world_state["generator"]
        for world in worlds:
            seed, seat = seeds[world] if seeds else None, self._seat
            if seat is None:
                if seed is not None or generators[world] is None:
                    # The spawn key keeps this stream apart from the simulator's and from `random_policy`'s.
                    generators[world] = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(2,)))
                seat = generators[world].integers(self._agents)
            self.world_state["seat"][world] = seat

    def _ask_opponent(self, step: Step, worlds: Array) -> list[Array]:
        acting = step.acting & worlds.repeat(self._agents)
        acting[self._rows()] = False
        if not acting.any():
            return self._check.layout.zeros(len(acting))
        legal = None if step.legal is None else step.legal | ~acting[:, None]
        events: dict[str, Any] = {
            name: np.where(worlds[:, None], self.world_state[name], False).ravel() for name in EVENTS
        }
        actions = self.opponent(replace(step, acting=acting.copy(), legal=legal, **events))
        try:
            return self._check_opponent(actions, acting, step.legal)
        except UsageError as error:
            world = error.world if isinstance(error, ActionError) else 0
            raise SimulatorError(f"the opponent's move was refused: {error}", world) from error

    def _play_on(self, step: Step, moved: Array) -> Step:
        """Let the opponent play until the learner of each moved world has its turn, or its last step."""
        state, rows, going, fold = self.world_state, self._rows(), moved.copy(), Fold(len(moved))
        while True:
            for name in EVENTS:
                np.copyto(state[name], getattr(step, name).reshape(-1, self._agents), where=going[:, None])
            fold.add(own := self._learner_step(step, rows))
            going &= ~(own.acting | fold.ended | step.world_done)
            if not going.any():
                break
            step = self.env.step(
                self._check.layout.build(self._ask_opponent(step, going)), where=going.copy()
            )
        state["inner"], acting = step_fields(step), state["acting"]
        acting[moved] = (own.acting & ~fold.ended)[moved]
        own.observation = self._layout.build_copy([state[leaf.key] for leaf in self._layout.leaves])
        own.acting, own.world_done = acting.copy(), ~acting
        own.legal = None if step.legal is None else step.legal[rows] | ~acting[:, None]
        output = fold.result(own)
        output.info |= {"seat": state["seat"].copy(), "_seat": np.ones(len(rows), bool)}
        return output

    def _learner_step(self, step: Step, rows: Array) -> Step:
        """The events and the info of the learner's `rows`. Their observations go into `world_state`."""
        valid = np.flatnonzero(step.valid[rows])
        for leaf in self._layout.leaves:
            self.world_state[leaf.key][valid] = leaf.pick(step.observation)[rows[valid]]
        info = {name: x for name, x in step.info.items() if name not in (MOVE_REWARD, f"_{MOVE_REWARD}")}
        return Step(
            observation=None,
            acting=step.acting[rows],
            world_done=step.world_done,
            info=merge_info([(info, rows[valid], valid)], len(rows)) if info else {},
            **{name: getattr(step, name)[rows] for name in EVENTS},
        )


def _choose_seat(seat: Any, agents: tuple[str, ...]) -> int | None:
    if isinstance(seat, Integral) and not isinstance(seat, bool) and 0 <= int(seat) < len(agents):
        return int(seat)
    if not isinstance(seat, str) or seat not in ("random", *agents):
        raise UsageError(f"seat must be 'random', one of {agents} or its number, not {seat!r}")
    return None if seat == "random" else agents.index(seat)
