"""The description of a compiled simulator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.batch.layout import Layout
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError

_RESERVED = ("steps", "state", "uniform", "normal", "max_episode_steps", "render_mode")


@dataclass(frozen=True, kw_only=True, eq=False)
class Simulator:
    """One world, as plain scalar Python. `gymbal.make(simulator, num_envs)` compiles it into a batch.

    Each function takes `world`. It has a float64 attribute for each name in `state`, `parameters` and
    `options`; `steps`, the steps since its reset; and a generator of its own, behind
    `world.uniform(low, high)` and `world.normal(mean, deviation)`.

    >>> import gymbal
    >>> def reset(world):
    ...     world.x = world.uniform(0.0, 1.0)
    >>> def step(world, action):
    ...     world.x += world.stride if action == 1 else -world.stride
    ...     return -1.0, world.x > 2.0
    >>> walk = Simulator(
    ...     observation_space=spaces.Box(-np.inf, np.inf, (1,)),
    ...     action_space=spaces.Discrete(2),
    ...     state=["x"],
    ...     parameters={"stride": 0.5},
    ...     reset=reset,
    ...     step=step,
    ...     observe=lambda world: (world.x,),
    ... )
    >>> with gymbal.make(walk, env_kwargs=[{}, {"stride": 3.0}]) as env:
    ...     start = env.reset(seed=0)
    ...     env.step([1, 1]).terminated.tolist()
    [False, True]
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    state: Sequence[str]
    reset: Callable[[Any], None]
    step: Callable[[Any, Any], tuple[float, bool]]
    """`(world, action) -> (reward, terminated)`. The action is a number, or a flat tuple of them."""
    observe: Callable[[Any], Any]
    """`world ->` a number, or a flat tuple of them."""
    parameters: Mapping[str, float] = field(default_factory=dict)
    """What `env_kwargs` may set, with the defaults."""
    options: Mapping[str, float] = field(default_factory=dict)
    """What a reset's `options` may set for the length of that reset, with the defaults."""
    reward_space: spaces.Space[Any] = field(default_factory=lambda: spaces.Box(-np.inf, np.inf, ()))
    """What one step may pay: a Box of shape ()."""
    max_episode_steps: int | None = None
    render: Callable[[Any], Array] | None = None
    """`world ->` H x W x 3 uint8. It is not compiled."""
    render_fps: float | None = None

    def __post_init__(self) -> None:
        for role, space in (("observation", self.observation_space), ("action", self.action_space)):
            if not Layout(role, space).is_flat or space.dtype == np.float16:
                raise UsageError(f"a compiled simulator's {role} must be one array, and not float16: {space}")
        if not isinstance(self.reward_space, spaces.Box) or self.reward_space.shape != ():
            raise UsageError(f"reward_space must be a Box of shape (), not {self.reward_space}")
        if isinstance(self.state, str):
            raise UsageError(f"state must be a list of names, not the one string {self.state!r}")
        names = [*self.state, *self.parameters, *self.options]
        for name in names:
            if not str(name).isidentifier() or name[0] == "_" or name in _RESERVED or names.count(name) > 1:
                raise UsageError(
                    f"{name!r} cannot name an attribute of a world: it must be an identifier, be used once, "
                    f"not start with '_', and be none of {', '.join(_RESERVED)}"
                )
        for name, value in (*self.parameters.items(), *self.options.items()):
            check_number(name, value)
        for role in ("reset", "step", "observe"):
            function = getattr(self, role)
            if not inspect.isfunction(getattr(function, "py_func", function)):
                raise UsageError(f"{role} must be a plain function, not {type(function).__name__}")
        if self.max_episode_steps is not None:
            check_int("max_episode_steps", self.max_episode_steps, 1)


def check_number(name: str, value: Any) -> float:
    if not isinstance(value, Real | np.bool_) or value != value:
        raise UsageError(f"{name} must be a number, not {value!r}")
    return float(value)
