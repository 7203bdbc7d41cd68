"""`AutoReset`: transitions for a learner, with finished worlds restarted."""

from __future__ import annotations

from typing import Self

import numpy as np

from gymbal.arrays.backend import Array, Tensor, copy
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.masks import has_any, may_have_any
from gymbal.arrays.tree import Tree, map_tree
from gymbal.core.arguments import ResetOptions, Seed, world_seeds
from gymbal.core.env import Env, require_env
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.info import overlay_info
from gymbal.core.pending_reward import PendingReward
from gymbal.core.step import Step, Transition

_MOST_EMPTY_EPISODES = 1000


class AutoReset:
    """A loop for learners: it gives transitions, and restarts each world in the call in which it ends.

    It is outermost: it is not an `Env`, and wrappers go inside it. `seed` and `options` apply at every
    restart, which replays one episode; to seed a run, pass `seed` to `reset`.

    >>> import gymbal
    >>> with gymbal.AutoReset(gymbal.make("CartPole-v1", 4)) as env:
    ...     now = env.reset(seed=0)
    ...     now = env.step([0, 1, 0, 1])
    >>> now.reward.tolist()
    [1.0, 1.0, 1.0, 1.0]
    """

    def __init__(self, env: Env, *, seed: Seed = None, options: ResetOptions = None) -> None:
        require_env(env, "AutoReset")
        self.env = env
        self.spec = env.spec
        self._seeds, self._options = world_seeds(seed, env.spec.num_envs), options
        if seed is not None and not env.spec.can_reseed and env.spec.num_envs > 1:
            raise UsageError(
                "these worlds cannot be seeded one by one at their restarts: give `reset` the seed"
            )
        self._pending = PendingReward(env.spec.rows)
        self._status = env._call_status
        self._token: object = None

    def reset(self, *, seed: Seed = None, options: ResetOptions = None) -> Transition:
        """Start every world. No row of the result is valid, and the info is in `reset_info`."""
        start = self.env.reset(
            seed=self._seeds if seed is None else seed, options=self._options if options is None else options
        )
        self._status.driver = self._token = object()
        moves = self._status.moves - 1
        try:
            done = to_numpy(start.world_done)
            now = self._close_actions(start)
            now.world_done = start.world_done ^ start.world_done
            now.info, now.reset_info = {}, start.info
            if has_any(done):
                return self._open_episodes(now, self._restart(done))
            now.observation = map_tree(copy, now.observation)
            return now
        except BaseException as error:
            self._status.note_failure(error, moves)
            raise

    def step(self, actions: Tree) -> Transition:
        """Act. Of `actions` (`[rows, ...]`), exactly the acting rows are read."""
        status = self._status
        if status.driver is not self._token and self._token is not None:
            raise UsageError("another AutoReset has reset these worlds meanwhile: reset this one again")
        moves = status.moves
        try:
            step, start = self.env.step_and_reset(actions, seed=self._seeds, options=self._options)
            now = self._close_actions(step)
            if start is not None and may_have_any(step.world_done):
                return self._open_episodes(now, start)
            now.observation = map_tree(copy, now.observation)
            return now
        except BaseException as error:
            status.note_failure(error, moves)
            raise

    def close(self) -> None:
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _close_actions(self, step: Step) -> Transition:
        """The outcome of each row's latest action. A first step closes none."""
        now = object.__new__(Transition)  # keyword arguments would triple its cost
        now.observation = now.final_observation = step.observation
        now.legal, now.acting, now.world_done = step.legal, step.acting, step.world_done
        now.info, now.reset_info, now.crashed = step.info, {}, step.crashed
        now.reward, now.raw_reward = self._pending.settle(step)
        if may_have_any(step.first):
            now.first, now.valid = _opened(step), step.valid & ~step.first
            now.terminated, now.truncated = step.terminated & now.valid, step.truncated & now.valid
        else:
            now.first, now.valid = step.first, step.valid
            now.terminated, now.truncated = step.terminated, step.truncated
        return now

    def _open_episodes(self, now: Transition, start: Step) -> Transition:
        """Put the restart `start` into `now`, and restart again where an episode is over at once.

        On a device that would take another wait, so such a world restarts in the next call.
        """
        rounds = 1
        while True:
            self._pending.settle(start)
            now.observation, now.legal, now.acting = start.observation, start.legal, start.acting
            now.first = now.first | _opened(start) if may_have_any(now.first) else _opened(start)
            done = start.world_done
            if type(done) is not np.ndarray:
                now.reset_info = start.info
                return now
            now.reset_info = overlay_info(now.reset_info, start.info, start.valid)
            if not has_any(done):
                return now
            require_progress(rounds := rounds + 1, done)
            start = self._restart(done)

    def _restart(self, done: Array) -> Step:
        return self.env.reset(seed=self._seeds, where=done, options=self._options)


def require_progress(rounds: int, done: Array) -> None:
    """Raise SimulatorError if `rounds` resets in a row, of the worlds in `done`, are too many."""
    if rounds > _MOST_EMPTY_EPISODES:
        problem = f"{_MOST_EMPTY_EPISODES} episodes in a row were over before anyone could act"
        raise SimulatorError(problem, int(done.argmax()))


def _opened(step: Step) -> Tensor:
    """The rows whose episode begins in `step`, and is not over at once."""
    if may_have_any(step.terminated) or may_have_any(step.truncated):
        return step.first & ~(step.terminated | step.truncated)
    return step.first
