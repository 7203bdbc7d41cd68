"""Transitions, with finished worlds restarted."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from gymbal.core.arguments import Seed, world_seeds
from gymbal.core.env import Env, require_env
from gymbal.core.errors import SimulatorError
from gymbal.core.info import merge_info
from gymbal.core.nest import map_nest
from gymbal.core.records import Array, Info, Nest, Step, Transition

_MOST_EMPTY_EPISODES = 1000


class AutoReset:
    """Gives a learner transitions, and restarts each world in the call in which it ends.

    It is outermost: it is not an `Env`, and wrappers go inside it. `seed` and `options` apply at every
    restart, which replays one episode; to seed a run, pass `seed` to `reset`.

    >>> import gymbal
    >>> with gymbal.AutoReset(gymbal.make("CartPole-v1", 4)) as env:
    ...     now = env.reset(seed=0)
    ...     now = env.step([0, 1, 0, 1])
    >>> now.reward.tolist()
    [1.0, 1.0, 1.0, 1.0]
    """

    def __init__(self, env: Env, *, seed: Seed = None, options: dict[str, Any] | None = None) -> None:
        require_env(env, "AutoReset")
        self.env = env
        self.spec = env.spec
        self._seeds = world_seeds(seed, env.spec.num_envs)
        self._options = options
        self._may_fuse = seed is None and options is None
        # What first steps paid, as reward and raw reward. It joins the episode's first transition.
        self._owed = np.zeros((2, env.spec.rows), np.float32)

    def reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> Transition:
        """Start every world. No row of the result is valid, and the info is in `reset_info`."""
        start = self.env.reset(
            seed=self._seeds if seed is None else seed, options=self._options if options is None else options
        )
        now = self._close_actions(start)
        now.world_done = np.zeros(self.spec.num_envs, bool)
        now.info, now.reset_info = {}, start.info
        return self._restart(now, start)

    def step(self, actions: Nest) -> Transition:
        """Act. Of `actions` (`[rows, ...]`), exactly the acting rows are read."""
        if self._may_fuse:
            now = self.env._step_and_restart(actions)
            if now is not None:
                return now
        step = self.env.step(actions)
        return self._restart(self._close_actions(step), step)

    def close(self) -> None:
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _close_actions(self, step: Step) -> Transition:
        closes = step.valid & ~step.first
        reward, raw_reward = np.where(closes, np.add(self._owed, (step.reward, step.raw_reward)), 0).astype(
            np.float32
        )
        self._owed[:, closes] = 0
        return Transition(
            observation=step.observation,
            legal=step.legal,
            acting=step.acting,
            first=self._open_episodes(step),
            valid=closes,
            reward=reward,
            raw_reward=raw_reward,
            terminated=step.terminated & closes,
            truncated=step.truncated & closes,
            final_observation=step.observation,
            info=step.info,
            world_done=step.world_done,
            reset_info={},
        )

    def _open_episodes(self, step: Step) -> Array:
        np.copyto(self._owed, (step.reward, step.raw_reward), where=step.first)
        opened: Array = step.first & ~(step.terminated | step.truncated)
        return opened

    def _restart(self, now: Transition, step: Step) -> Transition:
        # It takes several rounds if a new episode is over before anyone has acted.
        for _ in range(_MOST_EMPTY_EPISODES):
            if not step.world_done.any():
                break
            step = self.env.reset(seed=self._seeds, where=step.world_done, options=self._options)
            now.observation, now.legal, now.acting = step.observation, step.legal, step.acting
            now.first |= self._open_episodes(step)
            now.reset_info = self._overlay(now.reset_info, step)
        else:
            problem = f"{_MOST_EMPTY_EPISODES} episodes in a row were over before anyone could act"
            raise SimulatorError(problem, int(step.world_done.argmax()))
        if now.observation is now.final_observation:
            now.observation = map_nest(np.copy, now.observation)
        return now

    def _overlay(self, earlier: Info, step: Step) -> Info:
        if not earlier:
            return step.info
        kept, new = np.flatnonzero(~step.valid), np.flatnonzero(step.valid)
        return merge_info([(earlier, kept, kept), (step.info, new, new)], self.spec.rows)
