"""`Wrapper`: an Env around another, written as hooks on the way in and out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from inspect import unwrap
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, Tensor, copy, is_jax
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.arrays.masks import freeze, has_any, is_unchanged, thaw
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import ResetOptions, Seed, Seeds, check_where, device_where, world_seeds
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError
from gymbal.core.guards import guard_wrapper
from gymbal.core.status import BYPASSED, IN_HOOK, Status
from gymbal.core.step import Step


class Wrapper(Env):
    """An Env around `.env`. It passes on the calls of the contract, and no other attribute.

    To change or watch values, write the hooks `on_actions`, `on_step` and `on_reset`. They keep the inner
    env's quick `step_and_reset`. To call the inner env or to end worlds, override `step` or `reset`. Then
    `step_and_reset` makes those two calls, unless you override it too.

    If any of these raises, the whole stack refuses to step until it is reset. Only a UsageError that comes
    before any world has moved leaves it whole.

    >>> import gymbal
    >>> class Halve(Wrapper):
    ...     def on_step(self, step):
    ...         step.reward /= 2
    ...         return step
    >>> with gymbal.AutoReset(Halve(gymbal.make("CartPole-v1"))) as env:
    ...     now = env.reset() and env.step([0])
    >>> now.reward.tolist(), now.raw_reward.tolist()
    ([0.5], [1.0])
    """

    unsaved_attributes: Sequence[str] = (
        *("_depth", "_hook_calls", "_stops_at_reset", "_resets_known", "_cut_worlds", "_Wrapper__all"),
    )

    __overrides_calls = False
    _hooks: frozenset[str] = frozenset()
    """The hooks of a class that also overrides a call."""
    _hook_calls = 0
    _stops_at_reset: int | None = None
    _resets_known = -1
    _cut_worlds: Tensor | None = None
    """The worlds that an overridden `step` has ended, though they go on inside."""

    def __init__(self, env: Env) -> None:
        require_env(env, type(self).__name__)
        self.env = env
        """The Env inside."""
        self.spec = env.spec

    def on_actions(self, actions: Tree, where: Tensor) -> Tree:
        """Return the actions for the inner env.

        Args:
            actions: `[rows, ...]`, as the caller gave them. Do not change them in place.
            where: The `[num_envs]` bool mask of the worlds that step. Do not change it.
        """
        return actions

    def on_step(self, step: Step) -> Step:
        """Return the Step to give out. You may change the inner `step`, but not its `world_done`."""
        return step

    def on_reset(self, step: Step, where: Tensor, seeds: Seeds) -> Step:
        """Return the Step to give out after a reset. By default it calls `on_step`.

        Args:
            step: The inner env's Step.
            where: The `[num_envs]` bool mask of the worlds that were reset.
            seeds: A seed or None for each world, or None if no world has one.
        """
        return self.on_step(step)

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        status, num_envs = self._call_status, self.env.spec.num_envs
        chosen = device_where(where, self.env.spec) if is_jax(where) else check_where(where, num_envs)
        seeds, moves = world_seeds(seed, num_envs), status.moves
        status.check_reset(chosen)
        try:
            step = self.env.reset(seed=seed, where=where, options=options)
            self._stops_at_reset, self._resets_known = status.stops, status.resets
            return self._keep(self.__output(status, step, self.__as_inner(chosen), seeds))
        except BaseException as error:
            status.note_failure(error, moves)
            raise

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        status = self._call_status
        if status.refusal or status.resets != self._resets_known:
            self._require_in_step()
        chosen = self.__all if where is None else device_where(where, self.env.spec)
        moves = status.moves
        try:
            status.refusal = IN_HOOK
            actions = self.on_actions(actions, chosen)
            status.refusal = None
            step, self._resets_known = self.env.step(actions, where=where), status.resets
            return self._keep(self.__output(status, step, None, None))
        except BaseException as error:
            status.note_failure(error, moves)
            raise

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        if self.__overrides_calls:
            return super().step_and_reset(actions, seed=seed, options=options)
        status = self._call_status
        if status.refusal or status.resets != self._resets_known:
            self._require_in_step()
        seeds, moves = None if seed is None else world_seeds(seed, self.env.spec.num_envs), status.moves
        try:
            status.refusal = IN_HOOK
            actions = self.on_actions(actions, self.__all)
            status.refusal = None
            step, start = self.env.step_and_reset(actions, seed=seed, options=options)
            self._resets_known = status.resets
            step, done = self.__output(status, step, None, None), status.world_done
            if start is None or (type(done) is bytes and 1 not in done):
                start = None
            else:
                start = self.__output(status, start, step.world_done, seeds)
                if start.observation is step.observation:
                    raise UsageError(
                        f"a hook of {type(self).__name__} gave one observation twice: return a copy"
                    )
            if self._depth >= status.latest.depth:
                status.latest.keep(start or step, self._depth)
            return step, start
        except BaseException as error:
            status.note_failure(error, moves)
            raise

    def render(self, world: int = 0) -> Array:
        return self.env.render(world)

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        where: ArrayLike | None = None,
    ) -> list[Any]:
        return self.env.call(name, args, kwargs, where=where)

    def get_attr(self, name: str, *, where: ArrayLike | None = None) -> list[Any]:
        return self.env.get_attr(name, where=where)

    def set_attr(
        self,
        name: str,
        value: Any,
        *,
        where: ArrayLike | None = None,
        create: bool = False,
        each: bool = False,
    ) -> None:
        # An Env whose own `set_attr` has no `create` can still set what exists.
        self.env.set_attr(name, value, where=where, each=each, **({"create": True} if create else {}))

    def close(self) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> Env:
        return self.env.unwrapped

    @cached_property
    def _call_status(self) -> Status:
        return self.env._call_status

    @cached_property
    def _depth(self) -> int:  # type: ignore[override]
        return self.env._depth + 1

    def _stack(self) -> list[Env]:
        # A wrapper may step `env` through further wrappers of its own.
        depth, layers = self._depth, list[Env]()
        for inner in (self.env, *filter(self._shares_stack, list(vars(self).values()))):
            if inner is not self and inner._depth <= depth and inner not in layers:
                layers += [layer for layer in inner._stack() if layer not in layers]
        return [*layers, self]

    def _note_restore(self) -> None:
        status = self._call_status
        self._stops_at_reset, self._resets_known, self._cut_worlds = status.stops, status.resets, None

    @cached_property
    def __all(self) -> Tensor:
        return self.__as_inner(np.frombuffer(b"\1" * self.env.spec.num_envs, bool))

    def _require_in_step(self) -> None:
        """Refuse a step of a stopped stack, or after a reset that this wrapper's state has missed."""
        self._call_status.check_step(self._stops_at_reset)
        has_state = self.spec.counts_episodes or self.row_state or self.world_state
        if has_state and self._stops_at_reset is not None and self._resets_known != self._call_status.resets:
            raise UsageError(BYPASSED)

    def __as_inner(self, where: Array) -> Tensor:
        return where if self.env.spec.device is None else to_device(where, self.env.spec.device)

    def __output(self, status: Status, step: Step, reset_where: Tensor | None, seeds: Seeds) -> Step:
        """An inner Step, after `on_step`, or after `on_reset` if `reset_where` is given."""
        status.moves += 1
        if step.raw_reward is step.reward:  # or a hook that changes one in place would change both
            step.raw_reward = step.reward.copy() if type(step.reward) is ndarray else copy(step.reward)
        done, is_numpy = step.world_done, type(step.world_done) is ndarray
        before = done.tobytes() if is_numpy else freeze(done)
        status.refusal = IN_HOOK
        step = self.on_step(step) if reset_where is None else self.on_reset(step, reset_where, seeds)
        if (
            type(step) is not Step
            or step.world_done is not done
            or not (done.tobytes() == before if is_numpy else is_unchanged(done, before))
        ):
            self.__check_output(step, thaw(before))
        elif is_numpy and reset_where is None:
            # Usually one of the two flags is clear, and the other is `world_done`.
            terminated, truncated = step.terminated.tobytes(), step.truncated.tobytes()
            if not (terminated == before and 1 not in truncated) and (1 in terminated or truncated != before):
                self.__check_ends(step)
        status.refusal, status.world_done = None, before
        return step

    def __check_output(self, step: Step, done: Tensor) -> None:
        """Refuse what a hook has returned if it is no Step, or ends a world or an episode that goes on."""
        hook = f"a hook of {type(self).__name__}"
        if not isinstance(step, Step):
            raise UsageError(f"{hook} returned {type(step).__name__}, not a Step")
        if not np.array_equal(to_numpy(step.world_done), to_numpy(done)):
            raise UsageError(f"{hook} changed `world_done`, which it cannot do: override `step` instead")
        self.__check_ends(step)

    def __check_ends(self, step: Step) -> None:
        goes_on = to_numpy((step.terminated | step.truncated) & step.acting).reshape(len(step.world_done), -1)
        if has_any(goes_on) and has_any(goes_on[~to_numpy(step.world_done)]):
            raise UsageError(
                f"a hook of {type(self).__name__} ended an episode that goes on: override `step`, and end "
                "its world"
            )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        names = ("step", "reset", "step_and_reset", "on_actions", "on_step", "on_reset")
        own = {name for name in names if getattr(cls, name) is not getattr(Wrapper, name)}
        if calls := own.intersection(names[:3]):
            cls.__overrides_calls = any(unwrap(getattr(cls, x)) is not getattr(Wrapper, x) for x in names[:2])
            cls._hooks = frozenset(own - calls)
            guard_wrapper(cls, cls._hooks)
