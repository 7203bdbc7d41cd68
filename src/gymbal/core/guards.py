"""The guards around the methods that a subclass of `Env` or `Wrapper` overrides.

They give a user's class the guarantees of the base classes, with no code of its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeAlias

from gymbal.arrays.convert import to_numpy
from gymbal.arrays.masks import freeze, is_unchanged, thaw
from gymbal.core.arguments import check_each, check_where
from gymbal.core.each import only_world, reset_in_groups
from gymbal.core.errors import UsageError
from gymbal.core.layers import find_given
from gymbal.core.status import IN_HOOK
from gymbal.core.step import Step

Method: TypeAlias = Callable[..., Any]

_LISTS = list, tuple


def guard_env(cls: type, is_wrapper: bool, is_batch: bool, is_fused: bool) -> None:
    """Make an Env refuse to answer a wrapper's hook, keep its latest Step, and lift a refusal at a reset."""
    for name in ("render", "call", "get_attr"):
        _install(cls, name, _guard_query)
    _install(cls, "set_attr", _guard_set_attr)
    if "__init__" in vars(cls) and not is_batch:
        _install(cls, "__init__", _note_given)
    if not is_wrapper:
        _install(cls, "reset", _guard_plain_reset)
    if not (is_wrapper or is_batch):  # those two keep their Steps themselves
        _install(cls, "step", _guard_plain_step)
        if is_fused:
            _install(cls, "step_and_reset", _guard_plain_pair)


def guard_wrapper(cls: type, hooks: frozenset[str]) -> None:
    """Guard the calls of a wrapper that overrides some of them. `hooks` are those that it overrides."""
    for name, guard in (("reset", _guard_reset), ("step", _guard_step), ("step_and_reset", _guard_step)):
        _install(cls, name, guard)
    for name in hooks:
        _install(cls, name, _count_calls)


def _install(cls: type, name: str, guard: Callable[[Method], Method]) -> None:
    method = getattr(cls, name)
    if getattr(method, "guard", None) is not guard:
        guarded = wraps(method)(guard(method))
        vars(guarded)["guard"] = guard
        setattr(cls, name, guarded)


def _note_given(method: Method) -> Method:
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        if getattr(type(self).__init__, "__wrapped__", None) is method:  # and not a base's constructor
            self._given = find_given(self)

    return init


def _guard_query(method: Method) -> Method:
    def query(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._call_status.refusal is IN_HOOK:
            raise UsageError(IN_HOOK)
        return method(self, *args, **kwargs)

    return query


def _guard_set_attr(method: Method) -> Method:
    """Check the values of `each=True`. A `set_attr` without that argument is called once for each world."""
    takes_each = "each" in inspect.signature(method).parameters

    def set_each(self: Any, name: str, value: Any, *, where: Any = None, **kwargs: Any) -> None:
        chosen = check_where(where, self.spec.num_envs)
        values = check_each(value, chosen)
        if takes_each:
            method(self, name, values, where=where, each=True, **kwargs)
            return
        for world in chosen.nonzero()[0].tolist():
            method(self, name, values[world], where=only_world(world, len(chosen)), **kwargs)

    def set_attr(self: Any, /, *args: Any, each: bool = False, **kwargs: Any) -> Any:
        return (set_each if each else method)(self, *args, **kwargs)

    return _guard_query(set_attr)


def _guard_plain_reset(method: Method) -> Method:
    def reset(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        status = self._call_status
        if status.refusal is IN_HOOK:
            raise UsageError(IN_HOOK)
        if isinstance(kwargs.get("options"), _LISTS) and not self.takes_options_list:
            step = reset_in_groups(self, partial(method, self), **kwargs)
        else:
            step = method(self, *args, **kwargs)
        status.refusal, status.resets = None, status.resets + 1
        if kwargs.get("where") is None:  # each wrapper that is still in use will raise it again
            status.latest.depth = 0
        return step if status.latest.depth else _keep(self, step)

    return reset


def _guard_plain_step(method: Method) -> Method:
    def step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        return result if self._call_status.latest.depth else _keep(self, result)

    return step


def _guard_plain_pair(method: Method) -> Method:
    def step_and_reset(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_split = isinstance(kwargs.get("options"), _LISTS) and not self.takes_options_list
        result = self._default_step_and_reset(*args, **kwargs) if is_split else method(self, *args, **kwargs)
        return result if self._call_status.latest.depth else _keep(self, result)

    return step_and_reset


def _keep(env: Any, result: Any) -> Any:
    """Keep the last Step of a call's result. What is no Step is left for a check further out."""
    step = (result[1] or result[0]) if type(result) is tuple and len(result) == 2 else result
    if type(step) is Step:
        env._keep(step)
    return result


def _count_calls(method: Method) -> Method:
    def hook(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._hook_calls += 1
        return method(self, *args, **kwargs)

    return hook


def _guard_step(method: Method) -> Method:
    def step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        status = self._call_status
        if status.refusal or status.resets != self._resets_known:
            self._require_in_step()
        moves, hook_calls = status.moves, self._hook_calls
        try:
            result = method(self, *args, **kwargs)
            if self._hooks and hook_calls == self._hook_calls:
                _require_no_hook(self, "on_actions", "on_step")
            if self.spec.counts_episodes and isinstance(result, Step):
                _note_cuts(self, result, status.moves != moves)
            status.moves, self._resets_known = status.moves + 1, status.resets
            return _keep(self, result) if self._depth >= status.latest.depth else result
        except BaseException as error:
            status.note_failure(error, moves)
            raise

    return step


def _guard_reset(method: Method) -> Method:
    def reset(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        status = self._call_status
        if status.refusal or status.cut is not None:
            status.check_reset(check_where(kwargs.get("where"), self.spec.num_envs))
        moves, hook_calls, outer_cut = status.moves, self._hook_calls, status.cut
        try:
            if self._cut_worlds is not None:
                status.cut, self._cut_worlds = to_numpy(self._cut_worlds), None
            self._stops_at_reset = status.stops
            step = method(self, *args, **kwargs)
            if self._hooks and hook_calls == self._hook_calls:
                _require_no_hook(self, "on_step", "on_reset")
            if self.spec.counts_episodes and isinstance(step, Step):
                _note_cuts(self, step, status.moves != moves)
            status.moves, status.refusal, self._resets_known = status.moves + 1, None, status.resets
            return _keep(self, step)
        except BaseException as error:
            status.note_failure(error, moves)
            raise
        finally:
            status.cut = outer_cut

    return reset


def _require_no_hook(wrapper: Any, *hooks: str) -> None:
    """A call has run no hook, which is wrong if the wrapper has one of `hooks`."""
    if skipped := sorted(wrapper._hooks.intersection(hooks)):
        wrapper._call_status.moves += 1
        raise UsageError(
            f"{type(wrapper).__name__} has the hook `{skipped[0]}`, which its own step or reset does not "
            "run: call super() in place of `self.env`, or put the hook in a plain Wrapper of its own"
        )


def _note_cuts(wrapper: Any, step: Step, has_moved: bool) -> None:
    """Keep the worlds that are done in `step`, but not in the latest Step of the env inside `wrapper`."""
    status, done = wrapper._call_status, step.world_done
    inner, status.world_done = status.world_done, freeze(done)
    if has_moved and inner is not None and wrapper.env.spec.counts_episodes:
        before: Any = None if is_unchanged(done, inner) else thaw(inner)
        is_comparable = type(before) is type(done) and len(before) == len(done)
        wrapper._cut_worlds = done & ~before if is_comparable else None
