"""`Versus`: one seat of a game, against an opponent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from gymbal.arrays import hashing
from gymbal.arrays.backend import Array, Tensor, cast, copy, to_device_of
from gymbal.arrays.info import has_rows
from gymbal.arrays.masks import false_like, for_agents, may_have_any, select, unless_all
from gymbal.arrays.tracing import JITTED, forget_traces, is_tracer
from gymbal.arrays.tree import Tree, map_tree
from gymbal.batch.actions import action_check
from gymbal.batch.layout import Layout
from gymbal.batch.specs import on_device
from gymbal.core.arguments import ResetOptions, Seed, Seeds, device_where, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import ActionError, SimulatorError, UsageError
from gymbal.core.status import NEW
from gymbal.core.step import MOVE_REWARD, Policy, Step, begin_episodes, step_fields
from gymbal.core.wrapper import Wrapper
from gymbal.transforms.context import seed_words
from gymbal.wrappers.folding import EVENTS, fold, only_rows


class _Round(NamedTuple):
    """The state of the moves between two of the learner's."""

    inner: Step
    """The latest inner Step, but with each world's own latest events: others may have moved since."""
    own: Step
    """The sum of the learner's Steps."""
    going: Tensor
    """`[num_envs]` bool: the learner still waits."""


class Versus(Wrapper):
    """A wrapper that turns a game into a single-agent env, whose one row in each world is the learner's.

    Args:
        env: A batch with several agents.
        opponent: The policy of all other agents. It gets a Step of `env` in which only its own rows act, and
            returns actions for all rows. Assign to `.opponent` to swap it.
        seat: The learner's agent, by name or number. "random" draws one for each episode from the world's
            seed. Its number is in `info["seat"]`.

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
        self._check, self._check_opponent = action_check(self.spec), action_check(inner)
        state = {
            "seat": np.full(worlds, self._seat or 0, np.intp),
            "seed": seed_words([None] * worlds),
            "episodes": np.zeros(worlds, np.int32),
            "acting": np.zeros(worlds, bool),
            **dict(zip((leaf.key for leaf in self._layout.leaves), self._layout.zeros(worlds), strict=True)),
        }
        self.world_state |= {name: on_device(array, inner) for name, array in state.items()}

    @property
    def opponent(self) -> Policy:
        """The policy of all other agents. A jitted function that holds the old one is compiled again."""
        return vars(self)["opponent"]  # type: ignore[no-any-return]

    @opponent.setter
    def opponent(self, policy: Policy) -> None:
        forget_traces([self])
        vars(self)["opponent"] = policy

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen, seeds = device_where(where, self.spec), world_seeds(seed, self.spec.num_envs)
        step = self.env.reset(seed=seed, where=where, options=options)
        if self._seat is None:
            self._reseed(chosen, seeds)
            self._draw_seats(chosen)
        return self._play_on(step, chosen)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        if "inner" not in self.world_state:
            raise UsageError(NEW)
        before, rows = Step(**self.world_state["inner"]), self._rows()
        moving = device_where(where, self.spec) & self.world_state["acting"]
        ours = self._check(actions, moving, None if before.legal is None else _take(before.legal, rows))
        leaves = [for_agents(leaf, self._agents) for leaf in ours]
        if not self.env.spec.turn_based:
            theirs = self._ask_opponent(before, moving)
            leaves = [select(self._is_learner(), *pair) for pair in zip(leaves, theirs, strict=True)]
        return self._play_on(
            self.env.step(self._check.layout.build(leaves), where=unless_all(moving)), moving
        )

    def on_restore(self, where: Array, seeds: Seeds) -> None:
        self._reseed(on_device(where, self.spec), seeds)

    def _own(self, spaces: tuple[Space[Any], ...] | None) -> tuple[Space[Any], ...] | None:
        return None if self._seat is None or spaces is None else (spaces[self._seat],)

    def _rows(self) -> Tensor:
        """The learner's row of each world, in the inner batch."""
        seat = self.world_state["seat"]
        return to_device_of(np.arange(0, self.env.spec.rows, self._agents), seat) + seat

    def _is_learner(self) -> Tensor:
        """`[inner rows]` bool: the row is the learner's."""
        seat = self.world_state["seat"]
        return (seat[:, None] == to_device_of(np.arange(self._agents), seat)).reshape((-1,))

    def _reseed(self, worlds: Tensor, seeds: Seeds) -> None:
        if seeds is None:
            return
        words = seed_words(seeds)
        if not is_tracer(seeds):
            words = on_device(words, self.spec)
            worlds = worlds & on_device(np.array([seed is not None for seed in seeds]), self.spec)
        state = self.world_state
        state["seed"], state["episodes"] = select(worlds, words, state["seed"]), state["episodes"] * ~worlds

    def _draw_seats(self, worlds: Tensor) -> None:
        state = self.world_state
        share = hashing.uniform(state["seed"], state["episodes"], worlds, "seat")
        state["seat"] = select(worlds, cast(share * self._agents, np.dtype(np.intp)), state["seat"])
        state["episodes"] = state["episodes"] + worlds

    def _ask_opponent(self, step: Step, worlds: Tensor) -> list[Tensor]:
        rows = for_agents(worlds, self._agents)
        theirs = rows & ~self._is_learner()
        begin_episodes(self.opponent, step.first & theirs)
        if not may_have_any(acting := step.acting & theirs):
            return self._check.layout.zeros(len(acting))
        legal = None if step.legal is None else step.legal | ~acting[:, None]
        fields = step_fields(step)
        fields |= only_rows(fields, rows)
        fields["acting"], fields["legal"] = copy(acting), legal
        actions = self.opponent(Step(**fields))
        try:
            return self._check_opponent(actions, acting, step.legal)
        except UsageError as error:
            world = error.world if isinstance(error, ActionError) else 0
            raise SimulatorError(f"the opponent's move was refused: {error}", world) from error

    def _play_on(self, step: Step, moved: Tensor) -> Step:
        """Let the opponent play until the learner of each moved world has its turn, or its last step."""
        state, rows = self.world_state, self._rows()

        def note(step: Step, going: Tensor, before: Mapping[str, Tensor], earlier: Sequence[Step]) -> _Round:
            own = fold([*earlier, _learner_step(step, rows)])
            if unless_all(going) is not None:
                has_moved = for_agents(going, self._agents)
                events = {name: select(has_moved, getattr(step, name), before[name]) for name in EVENTS}
                step = Step(**step_fields(step) | events)
            is_over = own.terminated | own.truncated | step.world_done
            return _Round(step, own, going & ~(own.acting | is_over))

        def play(now: _Round) -> _Round:
            actions = self._check.layout.build(self._ask_opponent(now.inner, now.going))
            step = self.env.step(actions, where=unless_all(copy(now.going)))
            return note(step, now.going, step_fields(now.inner), [now.own])

        now = note(step, moved, state.get("inner") or step_fields(step), [])
        if is_tracer(now.going):
            JITTED.add(id(self))
            now = play(now)  # the loop's Steps need the keys that a step's info has
        inner, own, _ = self.env.while_loop(lambda now: now.going.any(), play, now)
        acting = select(moved, own.acting & ~(own.terminated | own.truncated), state["acting"])
        state["inner"], state["acting"] = step_fields(inner), acting
        for leaf in self._layout.leaves:
            state[leaf.key] = select(own.valid, _take(leaf.pick(inner.observation), rows), state[leaf.key])
        own.observation = self._layout.build([copy(state[leaf.key]) for leaf in self._layout.leaves])
        own.acting, own.world_done = copy(acting), ~acting
        own.legal = None if inner.legal is None else _take(inner.legal, rows) | own.world_done[:, None]
        own.info = own.info | {"seat": copy(state["seat"]), "_seat": ~false_like(acting)}
        return own


def _learner_step(step: Step, rows: Tensor) -> Step:
    """The events and the info of the learner's `rows`."""
    info = {
        name: map_tree(partial(_take, rows=rows), entry) if has_rows(entry, len(step.valid)) else entry
        for name, entry in step.info.items()
        if name not in (MOVE_REWARD, f"_{MOVE_REWARD}")
    }
    events = {name: getattr(step, name)[rows] for name in EVENTS}
    return Step(observation=None, acting=step.acting[rows], world_done=step.world_done, info=info, **events)


def _take(array: Tensor, rows: Tensor) -> Tensor:
    """Some rows of an array, which may be text that has stayed on the host."""
    if type(array) is type(rows) is np.ndarray:  # for several axes, indexing takes three times as long
        return array.take(rows, 0)
    return array[rows if type(rows) is type(array) else to_device_of(rows, array)]


def _choose_seat(seat: Any, agents: tuple[str, ...]) -> int | None:
    if isinstance(seat, Integral) and not isinstance(seat, bool) and 0 <= int(seat) < len(agents):
        return int(seat)
    if not isinstance(seat, str) or seat not in ("random", *agents):
        raise UsageError(f"seat must be 'random', one of {agents} or its number, not {seat!r}")
    return None if seat == "random" else agents.index(seat)
