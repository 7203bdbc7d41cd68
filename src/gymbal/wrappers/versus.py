"""One seat of a game, against an opponent."""

from __future__ import annotations

import re
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.batch.actions import ActionCheck
from gymbal.batch.base import BROKEN, NEW
from gymbal.batch.layout import Layout
from gymbal.core.arguments import Seed, Seeds, check_where, world_seeds
from gymbal.core.device import require_host
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.info import MOVE_REWARD, merge_info
from gymbal.core.step import Policy, Step
from gymbal.core.wrapper import Wrapper

_FLAGS = ("valid", "first", "terminated", "truncated")


class Versus(Wrapper):
    """A batch with one row a world: the learner's. `opponent` plays every other agent.

    It is a policy, which sees the inner step with only its own rows acting. Assign to `.opponent` to swap it.
    `seat` is an agent's name or number, or "random", which draws one for each episode from the world's seed.

    >>> import gymbal
    >>> from gymbal.testing import Nim
    >>> with Versus(gymbal.make(Nim(stones=2)), lambda step: [0, 0], seat="first") as env:
    ...     step = env.reset()
    ...     env.step([0]).reward.tolist()  # we take one stone, and the opponent the last
    [-1.0]
    """

    def __init__(self, env: Env, opponent: Policy, *, seat: str | int = "random") -> None:
        super().__init__(env)
        require_host(env.spec, "Versus")
        inner, self.opponent = env.spec, opponent
        if not callable(opponent):
            raise UsageError(f"opponent must be a function from a step to actions, not {opponent!r}")
        if len(inner.agents) < 2 or not (inner.can_pause and inner.can_reset):
            raise UsageError("Versus needs worlds of several agents, which can pause and restart at any time")
        self._seat = _choose_seat(seat, inner.agents)
        own: dict[str, Any] = {
            name: None
            if self._seat is None or (each := getattr(inner, name)) is None
            else (each[self._seat],)
            for name in ("agent_observation_spaces", "agent_action_spaces")
        }
        own |= dict.fromkeys(("turn_based", "holds_departed", "first_ready"), False)
        self.spec = replace(inner, agents=("agent",), **own)
        self._layout = Layout("observation", inner.observation_space)
        self._check, self._check_opponent = ActionCheck(self.spec), ActionCheck(inner)
        self._generators: dict[int, np.random.Generator] = {}
        self._rows = np.arange(inner.num_envs) * len(inner.agents)
        """The learner's, in the inner batch."""
        self._seen = self._layout.zeros(inner.num_envs)
        self._acting = np.zeros(inner.num_envs, bool)
        self._news = {name: np.zeros(inner.rows, np.float32) for name in ("reward", "raw_reward")}
        """Of each world's latest inner step. Other worlds may have moved before the opponent is asked."""
        self._news |= {name: np.zeros(inner.rows, bool) for name in _FLAGS}
        self._inner: Step | None = None
        self._is_broken = False

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        chosen, seeds = check_where(where, self.spec.num_envs), world_seeds(seed, self.spec.num_envs)
        if self._is_broken and not chosen.all():
            raise UsageError(BROKEN)
        step = self.env.reset(seed=seed, where=where, options=options)
        self._draw_seats(np.flatnonzero(chosen).tolist(), seeds)
        return self._play_on(step, chosen)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        before = self._inner
        if before is None or self._is_broken:
            raise UsageError(BROKEN if self._is_broken else NEW)
        moving = check_where(where, self.spec.num_envs) & self._acting
        ours = self._check(actions, moving, None if before.legal is None else before.legal[self._rows])
        leaves = self._ask_opponent(before, moving)  # in some games it moves at the same time
        for leaf, own in zip(leaves, ours, strict=True):
            leaf[self._rows] = own
        return self._play_on(self.env.step(self._check.layout.build(leaves), where=moving), moving)

    def _draw_seats(self, worlds: list[int], seeds: Seeds) -> None:
        agents = len(self.env.spec.agents)
        for world in worlds:
            seed, seat = seeds[world] if seeds else None, self._seat
            if seat is None:
                if seed is not None or world not in self._generators:
                    # The spawn key keeps this stream apart from the simulator's and from `random_policy`'s.
                    self._generators[world] = np.random.default_rng(
                        np.random.SeedSequence(seed, spawn_key=(2,))
                    )
                seat = int(self._generators[world].integers(agents))
            self._rows[world] = world * agents + seat

    def _ask_opponent(self, step: Step, worlds: Array) -> list[Array]:
        inside = worlds.repeat(len(self.env.spec.agents))
        acting = step.acting & inside
        acting[self._rows] = False
        if not acting.any():
            return self._check.layout.zeros(len(acting))
        legal = None if step.legal is None else step.legal | ~acting[:, None]
        news: dict[str, Any] = {name: np.where(inside, x, np.zeros_like(x)) for name, x in self._news.items()}
        actions = self.opponent(replace(step, acting=acting.copy(), legal=legal, **news))
        try:
            return self._check_opponent(actions, acting, step.legal)
        except UsageError as error:
            named = re.match(r"world (\d+)", str(error))
            raise SimulatorError(
                f"the opponent's move was refused: {error}", int(named[1]) if named else 0
            ) from error

    def _play_on(self, step: Step, moved: Array) -> Step:
        """The opponent plays until the learner of each moved world has its turn, or its last step."""
        self._is_broken, rows, going, infos = True, self._rows, moved.copy(), []
        total, flags = np.zeros((2, len(rows))), np.zeros((4, len(rows)), bool)
        while True:
            for name, x in self._news.items():
                np.copyto(x, getattr(step, name), where=going.repeat(len(self.env.spec.agents)))
            total += step.reward[rows], step.raw_reward[rows]
            flags |= step.valid[rows], step.first[rows], step.terminated[rows], step.truncated[rows]
            shown = np.flatnonzero(step.valid[rows])
            for seen, leaf in zip(self._seen, self._layout.flatten(step.observation), strict=True):
                seen[shown] = leaf[rows[shown]]
            if info := {
                name: x for name, x in step.info.items() if name not in (MOVE_REWARD, f"_{MOVE_REWARD}")
            }:
                infos.append((info, rows[shown], shown))
            going &= ~(step.acting[rows] | flags[2] | flags[3] | step.world_done)
            if not going.any():
                break
            step = self.env.step(
                self._check.layout.build(self._ask_opponent(step, going)), where=going.copy()
            )
        self._inner, self._is_broken = step, False
        self._acting[moved] = (step.acting[rows] & ~(flags[2] | flags[3]))[moved]
        reward, raw_reward = total.astype(np.float32)
        seats = {"seat": rows % len(self.env.spec.agents), "_seat": np.ones(len(rows), bool)}
        return Step(
            observation=self._layout.build_copy(self._seen),
            reward=reward,
            raw_reward=raw_reward,
            **dict(zip(_FLAGS, flags, strict=True)),
            acting=self._acting.copy(),
            world_done=~self._acting,
            legal=None if step.legal is None else step.legal[rows] | ~self._acting[:, None],
            info=merge_info(infos, len(rows)) | seats,
        )


def _choose_seat(seat: Any, agents: tuple[str, ...]) -> int | None:
    if isinstance(seat, Integral) and not isinstance(seat, bool) and 0 <= int(seat) < len(agents):
        return int(seat)
    if not isinstance(seat, str) or seat not in ("random", *agents):
        raise UsageError(f"seat must be 'random', one of {agents} or its number, not {seat!r}")
    return None if seat == "random" else agents.index(seat)
