"""Simulators whose every number can be worked out by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import ResetOptions, Seed, check_where, world_seeds
from gymbal.core.env import Env
from gymbal.core.spec import Spec
from gymbal.core.step import Step


class Counter(gymnasium.Env[Array, Any]):
    """A Gymnasium env that counts its steps, from 0 in its first episode, 100 in its second, and so on.

    Each step has the reward 1. A seeded reset starts again from 0. The attributes `episode` and `steps` hold
    the two counts, and `actions` lists every action that it was given.

    Args:
        length: The steps in an episode.
        end: The flag that an episode's last step sets: "terminated", "truncated" or "both".
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]
    render_mode = "rgb_array"

    def __init__(self, length: int = 3, end: str = "terminated") -> None:
        if end not in ("terminated", "truncated", "both"):
            raise ValueError(f"end must be 'terminated', 'truncated' or 'both', not {end!r}")
        self.observation_space = spaces.Box(0, np.inf, (1,))
        self.action_space = spaces.Discrete(2)
        self.length, self.end = length, end
        self.episode, self.steps = -1, 0
        self.actions: list[int] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Start the next episode, or with a seed the first."""
        super().reset(seed=seed)
        self.episode = self.episode + 1 if seed is None else 0
        self.steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Count one step, whatever the action."""
        self.actions.append(action)
        self.steps += 1
        is_over = self.steps >= self.length
        terminated, truncated = is_over and self.end != "truncated", is_over and self.end != "terminated"
        return self._observe(), 1.0, terminated, truncated, {}

    def render(self) -> Any:
        """A grey `[32, 48, 3]` image, which is 10 levels brighter after each step."""
        return np.full((32, 48, 3), 10 * self.steps % 256, np.uint8)

    def _observe(self) -> Array:
        return np.array([100 * self.episode + self.steps], np.float32)


class Nim(Env):
    """An Env of two players, who take turns to remove `action + 1` stones, up to 3, from one pile.

    The player who takes the last stone gets the reward 1, and the other -1. A player observes the size of the
    pile, and the mask forbids taking more than it holds.

    Args:
        num_envs: The number of worlds.
        stones: The size of each pile at the start. By default it is drawn from 1 to 9.
    """

    def __init__(self, num_envs: int = 1, stones: int | None = None) -> None:
        self.spec = Spec(
            num_envs=num_envs,
            observation_space=spaces.Box(0, stones or 9, (1,), np.int64),
            action_space=spaces.Discrete(3),
            agents=("first", "second"),
            turn_based=True,
            masked=True,
        )
        self.stones = stones
        self._generators = [np.random.default_rng() for _ in range(num_envs)]
        self._piles = np.zeros(num_envs, np.int64)
        self._obs = np.zeros((num_envs, 2), np.int64)
        self._acting = np.zeros((num_envs, 2), bool)
        self._has_begun = np.zeros((num_envs, 2), bool)
        self.world_state |= {
            "generator": self._generators,
            "pile": self._piles,
            "observation": self._obs,
            "acting": self._acting,
            "has_begun": self._has_begun,
        }

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen, seeds = check_where(where, len(self._piles)), world_seeds(seed, len(self._piles))
        for world in np.flatnonzero(chosen):
            if seeds and seeds[world] is not None:
                self._generators[world] = np.random.default_rng(seeds[world])
            self._piles[world] = self.stones or self._generators[world].integers(1, 10)
        self._acting[chosen] = True, False
        self._has_begun[chosen] = False
        return self._report(self._acting & chosen[:, None], np.zeros(self._obs.shape))

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        moved = self._acting & check_where(where, len(self._piles))[:, None]
        played = moved[:, 0] | moved[:, 1]
        self._piles -= np.where(moved, np.reshape(actions, moved.shape) + 1, 0).sum(axis=1)
        is_won = (played & (self._piles == 0))[:, None]
        self._acting[played] = (~moved & ~is_won)[played]
        return self._report(is_won | (self._acting & played[:, None]), is_won * np.where(moved, 1, -1))

    def _report(self, valid: Array, reward: Array) -> Step:
        piles = self._piles[:, None]
        first = valid & ~self._has_begun
        self._has_begun |= valid
        np.copyto(self._obs, piles, where=valid)
        return Step(
            observation=self._obs.reshape(-1, 1).copy(),
            reward=reward.ravel().astype(np.float32),
            valid=valid.flatten(),
            first=first.ravel(),
            terminated=(valid & (piles == 0)).ravel(),
            truncated=np.zeros(valid.size, bool),
            acting=self._acting.flatten(),
            world_done=self._piles == 0,
            legal=((np.arange(3) < piles[..., None]) | ~self._acting[..., None]).reshape(-1, 3),
        )


class Respawn(Env):
    """An Env of agents who act at once, die and come back.

    An agent observes the time, and gets the reward 1 for an action and 10 for joining. Info's `success` is
    true at time 3 alone.

    Args:
        lives: A string for each agent, all of one length. The agent is alive at time `t` if letter `t` is
            `x`. After the last letter, the world is truncated.
        num_envs: The number of worlds.
    """

    shared_attributes = ("_alive",)

    def __init__(self, lives: Sequence[str] = ("xx.x.xxx", "xxxxxx.x"), num_envs: int = 1) -> None:
        self._alive = np.array([[letter == "x" for letter in f".{life}."] for life in lives]).T
        """`[time + 1, agents]`, with nobody alive before the start or at the end."""
        self._end = len(self._alive) - 2
        self.spec = Spec(
            num_envs=num_envs,
            observation_space=spaces.Box(0, self._end, (1,)),
            action_space=spaces.Discrete(2),
            agents=tuple(f"agent_{number}" for number in range(len(lives))),
        )
        self._time = np.full(num_envs, self._end)
        self._obs = np.zeros((num_envs, len(lives)), np.float32)
        self.world_state |= {"time": self._time, "observation": self._obs}

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        moved = check_where(where, len(self._time))
        self._time[moved] = 0
        return self._report(moved)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        moved = check_where(where, len(self._time)) & (self._time < self._end)
        self._time += moved
        return self._report(moved)

    def _report(self, moved: Array) -> Step:
        time, was_alive, is_alive = self._time[:, None], self._alive[self._time], self._alive[self._time + 1]
        valid = moved[:, None] & (was_alive | is_alive)
        first, last = valid & ~was_alive, valid & ~is_alive
        np.copyto(self._obs, time, where=valid)
        return Step(
            observation=self._obs.reshape(-1, 1).copy(),
            reward=(valid * np.where(first, 10, 1)).astype(np.float32).ravel(),
            valid=valid.flatten(),
            first=first.ravel(),
            terminated=(last & (time < self._end)).ravel(),
            truncated=(last & (time == self._end)).ravel(),
            acting=is_alive.ravel(),
            world_done=self._time == self._end,
            info={"success": (valid & (time == 3)).ravel(), "_success": valid.flatten()},
        )
