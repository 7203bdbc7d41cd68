"""Transitions, with finished worlds restarted."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from gymbal.arrays.backend import Array, copy
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.masks import has_any
from gymbal.arrays.tree import Tree, copy_tree, map_tree
from gymbal.batch.base import BatchEnv
from gymbal.core.arguments import Seed, world_seeds
from gymbal.core.device import DeviceLedger
from gymbal.core.env import Env, require_env
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.info import overlay_info
from gymbal.core.step import Step, Transition
from gymbal.core.wrapper import layers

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
        if seed is not None and not env.spec.can_reseed and env.spec.num_envs > 1:
            raise UsageError(
                "these worlds cannot be seeded one by one at their restarts: give `reset` the seed"
            )
        self._options = options
        core = _find_core(env) if seed is None and options is None else None
        self._may_fuse = core is not None and getattr(core, "lockstep", True)
        self._core = core if isinstance(core, BatchEnv) else None
        self._ledger = None if env.spec.device is None else DeviceLedger()
        # What first steps paid, as reward and raw reward. It joins the episode's first transition.
        self._owed = np.zeros((2, env.spec.rows), np.float32)
        self._owes, self._nothing = False, self._owed[0].tobytes()

    def reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> Transition:
        """Start every world. No row of the result is valid, and the info is in `reset_info`."""
        start = self.env.reset(
            seed=self._seeds if seed is None else seed, options=self._options if options is None else options
        )
        now = self._close_actions(start) if self._ledger is None else self._ledger.close_actions(start)
        now.world_done = start.world_done ^ start.world_done
        now.info, now.reset_info = {}, start.info
        return (
            self._restart(now, start)
            if self._ledger is None
            else self._restart_once(now, start, self._ledger)
        )

    def step(self, actions: Tree) -> Transition:
        """Act. Of `actions` (`[rows, ...]`), exactly the acting rows are read."""
        if self._may_fuse:
            now = self.env._step_and_restart(actions)
            if now is not None:
                return now
        if self._core is None:
            step = self.env.step(actions)
        else:
            self._core.restart_follows = True
            try:
                step = self.env.step(actions)
            finally:
                self._core.restart_follows = False
        if self._ledger is not None:
            return self._restart_once(self._ledger.close_actions(step), step, self._ledger)
        return self._restart(self._close_actions(step), step)

    def close(self) -> None:
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _close_actions(self, step: Step) -> Transition:
        now = object.__new__(Transition)  # keyword arguments would triple its cost
        now.observation = now.final_observation = step.observation
        now.legal, now.acting, now.world_done = step.legal, step.acting, step.world_done
        now.info, now.reset_info = step.info, {}
        if not (self._owes or has_any(step.first)):
            now.first, now.valid = step.first, step.valid
            now.reward, now.raw_reward = step.reward, step.raw_reward
            now.terminated, now.truncated = step.terminated, step.truncated
            return now
        now.valid = closes = step.valid & ~step.first
        now.terminated, now.truncated = step.terminated & closes, step.truncated & closes
        now.reward, now.raw_reward = step.reward, step.raw_reward
        if self._owes or self._pays(step):
            paid = np.add(self._owed, (step.reward, step.raw_reward), dtype=np.float32)
            now.reward, now.raw_reward = np.where(closes, paid, 0)
            self._owed[:, closes] = 0
        now.first = self._open_episodes(step)
        return now

    def _pays(self, step: Step) -> bool:
        reward, raw = step.reward, step.raw_reward
        return reward.tobytes() != self._nothing or (raw is not reward and raw.tobytes() != self._nothing)

    def _open_episodes(self, step: Step) -> Array:
        if self._owes or self._pays(step):
            np.copyto(self._owed, (step.reward, step.raw_reward), where=step.first)
            self._owes = bool(self._owed.any())
        if not (has_any(step.terminated) or has_any(step.truncated)):
            return step.first
        opened: Array = step.first & ~(step.terminated | step.truncated)
        return opened

    def _restart(self, now: Transition, step: Step) -> Transition:
        # It takes several rounds if a new episode is over before anyone has acted.
        rounds = 0
        while has_any(step.world_done):
            require_progress(rounds := rounds + 1, step.world_done)
            step = self.env.reset(seed=self._seeds, where=step.world_done, options=self._options)
            now.observation, now.legal, now.acting = step.observation, step.legal, step.acting
            opened = self._open_episodes(step)
            now.first = now.first | opened if has_any(now.first) else opened.copy()
            now.reset_info = overlay_info(now.reset_info, step.info, step.valid)
        if now.observation is now.final_observation:
            now.observation = copy_tree(now.observation)
        return now

    def _restart_once(self, now: Transition, step: Step, ledger: DeviceLedger) -> Transition:
        """It waits for the device once. A world that is over again at once restarts at the next step."""
        done = to_numpy(step.world_done)
        if not has_any(done):
            now.observation = map_tree(copy, now.observation)
            return now
        step = self.env.reset(seed=self._seeds, where=done, options=self._options)
        now.observation, now.legal, now.acting = step.observation, step.legal, step.acting
        now.first, now.reset_info = now.first | ledger.open_episodes(step), step.info
        return now


def require_progress(rounds: int, done: Array) -> None:
    """The worlds in `done` are about to be reset for this many times running."""
    if rounds > _MOST_EMPTY_EPISODES:
        problem = f"{_MOST_EMPTY_EPISODES} episodes in a row were over before anyone could act"
        raise SimulatorError(problem, int(done.argmax()))


def _find_core(env: Env) -> Env | None:
    """The innermost Env, if every layer has the shortcut, and so lets a finished world restart at once."""
    chain = list(layers(env))
    return None if any(type(x)._step_and_restart is Env._step_and_restart for x in chain) else chain[-1]
