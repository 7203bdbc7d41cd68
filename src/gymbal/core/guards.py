"""The guards around the methods that a subclass of `Env` or `Wrapper` overrides.

They give a user's class the guarantees of the base classes, with no code of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeAlias

import numpy as np

from gymbal.arrays.backend import Tensor
from gymbal.arrays.convert import to_numpy
from gymbal.core.arguments import check_where
from gymbal.core.errors import UsageError
from gymbal.core.status import IN_HOOK, Status
from gymbal.core.step import Step

Method: TypeAlias = Callable[..., Any]


def guard_queries(cls: type) -> None:
    """Make an Env refuse to answer a wrapper's hook."""
    for name in ("render", "call", "get_attr", "set_attr"):
        _install(cls, name, _guard_query)


def guard_overrides(cls: type) -> None:
    """Make a wrapper's own calls stop the stack if they fail halfway, and note the episodes they cut."""
    _install(cls, "reset", _guard_reset)
    _install(cls, "step", _guard_step)
    _install(cls, "step_and_reset", _guard_step)


def as_mask(world_done: bytes | Tensor) -> Tensor:
    """`Status.world_done` as an array. That of a NumPy batch is kept as bytes, which nobody can change."""
    return np.frombuffer(world_done, bool) if isinstance(world_done, bytes) else world_done


def _install(cls: type, name: str, guard: Callable[[Method], Method]) -> None:
    method = getattr(cls, name)
    if not hasattr(method, "is_guarded"):
        guarded = wraps(method)(guard(method))
        vars(guarded)["is_guarded"] = True
        setattr(cls, name, guarded)


def _guard_query(method: Method) -> Method:
    def query(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._call_status.refusal is IN_HOOK:
            raise UsageError(IN_HOOK)
        return method(self, *args, **kwargs)

    return query


def _guard_step(method: Method) -> Method:
    def step(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        status = self._call_status
        if status.refusal:
            raise UsageError(status.refusal)
        moves = status.moves
        try:
            result = method(self, *args, **kwargs)
            if self.spec.counts_episodes and isinstance(result, Step):
                _note_cuts(self, status, result, status.moves != moves)
            status.moves += 1
            return result
        except BaseException as error:
            status.note_failure(error, moves)
            raise

    return step


def _guard_reset(method: Method) -> Method:
    def reset(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        status = self._call_status
        if status.refusal or status.cut is not None:
            status.check_reset(check_where(kwargs.get("where"), self.spec.num_envs))
        moves, outer_cut = status.moves, status.cut
        try:
            if self._cut_worlds is not None:
                status.cut, self._cut_worlds = to_numpy(self._cut_worlds), None
            step = method(self, *args, **kwargs)
            if self.spec.counts_episodes and isinstance(step, Step):
                _note_cuts(self, status, step, status.moves != moves)
            status.moves, status.refusal = status.moves + 1, None
            return step
        except BaseException as error:
            status.note_failure(error, moves)
            raise
        finally:
            status.cut = outer_cut

    return reset


def _note_cuts(wrapper: Any, status: Status, step: Step, has_moved: bool) -> None:
    """Keep the worlds that are done in `step`, but not in the latest Step of the env inside `wrapper`."""
    inner, done = status.world_done, step.world_done
    status.world_done = outer = done.tobytes() if type(done) is np.ndarray else done
    if not (has_moved and wrapper.env.spec.counts_episodes):
        return
    is_comparable = type(inner) is type(outer) and len(as_mask(inner)) == len(done)
    is_same = inner is outer or (type(outer) is bytes and inner == outer)
    wrapper._cut_worlds = done & ~as_mask(inner) if not is_same and is_comparable else None
