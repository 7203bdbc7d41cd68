"""`Env`, the one interface between simulators and learners, and `Wrapper`."""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import Seed, check_where
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Step, Transition


class Env(ABC):
    """A batch of worlds. A subclass need write only `spec`, `reset` and `step`.

    An Env never resets by itself: a finished world waits, its rows invalid, until it is reset.
    `where` is a `[num_envs]` bool mask, and worlds outside it are left alone. No call changes its
    arguments, or changes or reads an array that an earlier call returned.

    >>> import gymbal
    >>> with gymbal.make("CartPole-v1", 4) as env:
    ...     policy = gymbal.random_policy(env.spec)
    ...     step = env.reset(seed=0)
    ...     for _ in range(100):
    ...         step = env.step(policy(step))
    ...         if step.world_done.any():
    ...             step = env.reset(where=step.world_done)
    """

    spec: Spec

    @abstractmethod
    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        """Start new episodes. Those still open in the chosen worlds are abandoned.

        `seed` is an int or None for each world (also under `where`), or one int `s`, which gives world
        `i` the seed `(s + i * 2654435761) % 2**31`. An unseeded world keeps its random stream.
        """

    @abstractmethod
    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        """Move the worlds on. Of `actions` (`[rows, ...]`), exactly the acting rows in `where` are read."""

    def render(self, world: int = 0) -> Array:
        """A picture of one world: H x W x 3, uint8."""
        raise UsageError(f"{type(self).__name__} cannot render")

    # Unless a subclass knows better, it is itself the one simulator behind all of its worlds.

    def call(
        self,
        name: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        where: ArrayLike | None = None,
    ) -> list[Any]:
        """Call a method of each simulator, and list the results."""
        args, kwargs = check_call(args, kwargs)
        return [method(*args, **kwargs) for method in self.get_attr(name, where=where)]

    def get_attr(self, name: str, *, where: ArrayLike | None = None) -> list[Any]:
        """List an attribute of each simulator."""
        if not hasattr(self, name):
            raise UsageError(f"{type(self).__name__} has no attribute {name!r}")
        return [getattr(self, name)] if check_where(where, self.spec.num_envs).any() else []

    def set_attr(self, name: str, value: Any, *, where: ArrayLike | None = None) -> None:
        """Set an attribute of each simulator to the same `value`."""
        chosen = check_where(where, self.spec.num_envs)
        if chosen.all():
            setattr(self, name, value)
        elif chosen.any():
            raise UsageError(f"the worlds of {type(self).__name__} share {name!r}: set it for all of them")

    def close(self) -> None:  # noqa: B027
        """Release everything. It may be called twice."""

    @property
    def unwrapped(self) -> Env:
        """The Env inside all wrappers."""
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step_and_restart(self, actions: Tree) -> Transition | None:
        """`AutoReset.step` in one trip, or None, with nothing moved, to ask for `step` and `reset`.

        It is offered only in lockstep: each world has one row, which acts at every step, and whose
        first step has no reward and is not its last.
        """
        return None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An inherited shortcut would bypass a new `step` or `reset`, be it the class's own or a mixin's.
        names = {"step", "reset", "_step_and_restart"}
        nearest = next(vars(base) for base in cls.__mro__ if names & vars(base).keys())
        if "_step_and_restart" not in nearest:
            cls._step_and_restart = Env._step_and_restart  # type: ignore[method-assign]


def check_call(args: object, kwargs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(args, Sequence) or isinstance(args, str | bytes):
        raise UsageError(f"args must be a list or tuple, not {type(args).__name__}: for one, write [value]")
    kwargs = {} if kwargs is None else kwargs
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise UsageError(f"kwargs must be a dict of names and values, not {reprlib.repr(kwargs)}")
    return tuple(args), dict(kwargs)


def require_env(env: object, user: str) -> None:
    if not isinstance(env, Env):
        is_outermost = isinstance(getattr(env, "env", None), Env)
        way_out = "AutoReset is outermost, so use its `.env`" if is_outermost else "pass it to gymbal.make"
        raise UsageError(f"{user} takes a gymbal Env, not {type(env).__name__}: {way_out}")
    if not isinstance(getattr(env, "spec", None), Spec):
        raise UsageError(f"{type(env).__name__} has no spec: set `self.spec = gymbal.Spec(...)` in __init__")
