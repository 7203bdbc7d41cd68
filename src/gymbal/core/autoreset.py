"""`AutoReset`: transitions for a learner, with finished worlds restarted."""

from __future__ import annotations

import reprlib
from dataclasses import replace
from typing import Any, NamedTuple, Self

from numpy import ndarray

from gymbal.arrays.backend import Array, Tensor, copy, is_jax, jit_on_jax, namespace, to_host
from gymbal.arrays.branching import choose_worlds
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.arrays.info import Info, overlay_info
from gymbal.arrays.masks import are_known_zero, false_like, has_any, may_have_any
from gymbal.arrays.tree import Tree, map_tree
from gymbal.core.arguments import ResetOptions, Seed, world_seeds
from gymbal.core.env import Env, require_env
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.layers import Restore
from gymbal.core.pending_reward import PendingReward
from gymbal.core.restoring import AUTO_RESET, Worlds, finishing_restore, plan_restore, require_snapshot
from gymbal.core.snapshot import Layer, Snapshot
from gymbal.core.step import Step, Transition

_MOST_EMPTY_EPISODES = 1000
_new = object.__new__


class AutoReset:
    """A loop for learners: it gives transitions, and restarts each world in the call in which it ends.

    It is outermost: it is not an `Env`, and wrappers go inside it.

    Args:
        env: The batch, which stays at hand as `.env`.
        seed: The seed of every restart, which replays one episode. To seed a run, pass `seed` to `reset`.
        options: The options of every restart, as in `Env.reset`.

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
        self._settings = {"seed": reprlib.repr(self._seeds)}
        self._pending = PendingReward(env.spec.rows)
        self._status = env._call_status
        self._token: object = None
        self._stops_at_reset: int | None = None
        self._first: tuple[int, Tensor] = -1, None
        """The count of moves and the `first` of a Transition that has joined several Steps."""
        rows = env.spec.rows
        self._nobody, self._everybody, self._no_reward = bytes(rows), b"\1" * rows, bytes(4 * rows)

    def reset(self, *, seed: Seed = None, options: ResetOptions = None) -> Transition:
        """Start every world, as `Env.reset` does. No row is valid, and the info is in `reset_info`."""
        start = self.env.reset(
            seed=self._seeds if seed is None else seed, options=self._options if options is None else options
        )
        return self._begin(start, start.info)

    def step(self, actions: Tree) -> Transition:
        """Step all worlds, and restart those that end. Of `actions` `[rows, ...]`, acting rows are read."""
        status = self._status
        if status.stops:
            status.check_step(self._stops_at_reset)
        if status.driver is not self._token and self._token is not None:
            raise UsageError("another AutoReset has reset these worlds meanwhile: reset this one again")
        moves = status.moves
        try:
            step, start = self.env.step_and_reset(actions, seed=self._seeds, options=self._options)
            return self._transition(step, start)
        except BaseException as error:
            status.note_failure(error, moves)
            raise

    def snapshot(self, *, episodes: bool = True) -> Snapshot:
        """`Env.snapshot`, with the rewards that are owed to the next transitions."""
        saved = self.env.snapshot(episodes=episodes)
        if saved.step is None:
            return saved
        moves, first = self._first
        if moves != self._status.moves:
            first = _opened(saved.step)
        state = self._pending.row_state | {"first": first}
        by_world = {name: to_host(x) for name, x in state.items()}
        return saved.with_layer(Layer(AUTO_RESET, by_world, settings=self._settings))

    def restore(self, saved: Snapshot, *, worlds: Worlds = None, seed: Seed = None) -> Transition:
        """`Env.restore`, but it gives the Transition to act on. As after a reset, no row of that is valid."""
        require_snapshot(saved)
        own = saved.layers[-1] if saved.layers[-1].name == AUTO_RESET else None
        if own and worlds is None:
            own.require_settings(self._settings)
        step = self.env.restore(saved, worlds=worlds, seed=seed)
        with finishing_restore(self.env):
            return self._resume(step, own, plan_restore(saved, self.spec.num_envs, worlds, None))

    def close(self) -> None:
        """Close the env inside."""
        self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _resume(self, step: Step, own: Layer | None, request: Restore) -> Transition:
        """Take back its own layer, once the env has been restored and has given `step`."""
        owed = self._pending.row_state
        state = own.by_world if own else {"first": _opened(step)}
        if own and request.index:
            state = {name: request.index.take(x) for name, x in state.items()}
        device = self.spec.device
        state = {name: copy(x if device is None else to_device(x, device)) for name, x in state.items()}
        if not request.where.all():
            state = choose_worlds(request.where, state, owed | {"first": _opened(step)})
        first, self._pending.row_state = state.pop("first"), state
        if not request.episodes:
            return self._begin(step, step.info)
        nobody, no_reward = false_like(first), namespace(first).zeros_like(step.reward)
        flags = {name: copy(nobody) for name in ("valid", "first", "terminated", "truncated", "crashed")}
        return self._begin(replace(step, reward=no_reward, raw_reward=no_reward, **flags), {}, first)

    def _begin(self, start: Step, info: Info, first: Tensor | None = None) -> Transition:
        """Take over the worlds as `start` shows them, and restart those that are over."""
        self._status.driver = self._token = object()
        moves, self._stops_at_reset = self._status.moves - 1, self._status.stops
        try:
            now = self._transition(start, None)
            now.world_done, now.info, now.reset_info = false_like(start.world_done), {}, info
            if first is not None:
                now.first, self._first = first, (self._status.moves, copy(first))
            if is_jax(start.world_done):  # such a world restarts in the next call, as after any restart there
                return now
            done = to_numpy(start.world_done)
            return self._open_episodes(now, self._restart(done)) if has_any(done) else now
        except BaseException as error:
            self._status.note_failure(error, moves)
            raise

    def _transition(self, step: Step, start: Step | None) -> Transition:
        """The outcome of each row's latest action, from `step`, and what to act on next, from both."""
        now, first = _new(Transition), step.first  # keyword arguments would triple its cost
        now.final_observation, now.info, now.crashed = step.observation, step.info, step.crashed
        now.world_done, now.first, now.valid = step.world_done, first, step.valid
        now.reward, now.raw_reward = step.reward, step.raw_reward
        now.terminated, now.truncated = step.terminated, step.truncated
        # The usual step is told from a few masks. They are read as bytes, since here each call would show.
        is_numpy, nobody, no_reward = type(first) is ndarray, self._nobody, self._no_reward
        is_usual = is_numpy and first.tobytes() == nobody and not self._pending.row_state
        if not is_usual:  # a first step closes no action
            if not is_numpy and is_jax(first):
                return self._finish_on_jax(now, step, start)
            now.reward, now.raw_reward = self._pending.settle(step)
            now.valid = step.valid & ~first
            if not is_numpy or has_any(first & (step.terminated | step.truncated)):  # it is over at once
                now.first = _opened(step)
                now.terminated, now.truncated = step.terminated & now.valid, step.truncated & now.valid
        if start is None or (is_numpy and 1 not in step.world_done.tobytes()):
            obs = step.observation
            now.observation = obs.copy() if type(obs) is ndarray else map_tree(copy, obs)
            now.legal, now.acting, now.reset_info = step.legal, step.acting, {}
        elif (
            is_usual
            and start.acting.tobytes() == self._everybody
            and start.reward.tobytes() == no_reward
            and (start.raw_reward is start.reward or start.raw_reward.tobytes() == no_reward)
        ):
            now.observation, now.legal, now.acting = start.observation, start.legal, start.acting
            now.first, now.reset_info = start.first, start.info
        else:
            now.reset_info = {}
            self._open_episodes(now, start)
        return now

    def _finish_on_jax(self, now: Transition, step: Step, start: Step | None) -> Transition:
        """The rest of `_transition` in at most one compiled call, since each further one would show."""
        latest, now.reset_info = (step, {}) if start is None else (start, start.info)
        now.observation, now.legal, now.acting = latest.observation, latest.legal, latest.acting
        if start is None:
            now.observation = map_tree(copy, now.observation)
        owed = self._pending.row_state
        owes_nothing = not owed and are_known_zero(latest.reward, latest.raw_reward)
        if start and owes_nothing and are_known_zero(step.first, start.terminated, start.truncated):
            now.first = start.first
        else:
            now.first, closed, owed = _join(step.first, _Events.of(step), start and _Events.of(start), owed)
            now.valid, now.reward, now.raw_reward, now.terminated, now.truncated = closed
            self._pending.row_state = {} if owes_nothing and not start else owed
        self._first = self._status.moves, now.first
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
            done, self._first = start.world_done, (self._status.moves, copy(now.first))
            if type(done) is not ndarray:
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


class _Events(NamedTuple):
    """The fields of a Step from which a Transition's are computed."""

    first: Tensor
    valid: Tensor
    reward: Tensor
    raw_reward: Tensor
    terminated: Tensor
    truncated: Tensor

    @classmethod
    def of(cls, step: Step) -> Any:
        return cls(step.first, step.valid, step.reward, step.raw_reward, step.terminated, step.truncated)


@jit_on_jax
def _join(
    first: Tensor, step: Step, start: Step | None, owed: dict[str, Tensor]
) -> tuple[Tensor, tuple[Tensor, ...], dict[str, Tensor]]:
    """A Transition's `first`, its `valid` with the rewards and ends, and the rewards that are still owed."""
    pending, valid, opened = PendingReward(len(first)), step.valid & ~first, _opened(step)
    pending.row_state = owed
    closed = valid, *pending.settle(step), step.terminated & valid, step.truncated & valid
    if start is not None:
        pending.settle(start)
        opened = opened | _opened(start)
    return opened, closed, pending.row_state


def _opened(step: Step) -> Tensor:
    """The rows whose episode begins in `step`, and is not over at once."""
    if may_have_any(step.terminated) or may_have_any(step.truncated):
        return step.first & ~(step.terminated | step.truncated)
    return step.first
