"""`Step` and `Transition`: what a batch returns."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar

from gymbal.arrays.backend import Array, copy
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.info import Info
from gymbal.arrays.masks import false_like, has_any
from gymbal.arrays.tree import Tree, map_tree

MOVE_REWARD = "move_reward"
"""The key in info of `Step.move_reward`."""
Policy: TypeAlias = Callable[[Any], Tree]
"""A function from a Step or a Transition to actions."""


@dataclass(kw_only=True, slots=True, eq=False)
class Step:
    """What one call of `reset` or `step` did. The arrays are the caller's to keep and to change.

    The valid steps of any row read as ordinary single-agent episodes. There is one step with `first`, any
    number of plain ones, and one with `terminated` or `truncated`.
    """

    observation: Tree
    """`[rows, ...]`, nested as its space is. An invalid row repeats its latest, or has zeros before one."""
    reward: Array
    """`[rows]` float32: earned since this row's previous valid step."""
    valid: Array
    """`[rows]` bool: something happened to this row. An invalid row has reward 0 and no flag."""
    first: Array
    """`[rows]` bool: this step begins the row's episode."""
    terminated: Array
    """`[rows]` bool: the task has ended this episode."""
    truncated: Array
    """`[rows]` bool: the episode was cut short, as by a time limit. A learner bootstraps through that."""
    acting: Array
    """`[rows]` bool: owes an action. True until its world reads one."""
    world_done: Array
    """`[num_envs]` bool: the world is over. True until it is reset."""
    legal: Array | None = None
    """`[rows, action_size]` bool, if `spec.masked`. It binds an acting row, and is all true for others."""
    raw_reward: Array = None  # type: ignore[assignment]
    """`[rows]` float32: the reward before any transform. Left out, it is `reward`."""
    crashed: Array = None  # type: ignore[assignment]
    """`[rows]` bool: a restart of the simulator has truncated this episode. It is no end of the task."""
    info: Info = field(default_factory=dict)
    """name -> `[rows, ...]` array, or a dict of the same kind. `"_name"` marks the rows that have it."""

    def __post_init__(self) -> None:
        if self.raw_reward is None:
            self.raw_reward = self.reward
        # A wrapper that builds its own Step, perhaps of other rows, need not know of crashes.
        crashed, valid, info = self.crashed, self.valid, self.info
        if crashed is None or type(crashed) is not type(valid) or len(crashed) != len(valid):
            reported = info.get("_crash_reason") if info and isinstance(info, dict) else None
            self.crashed = false_like(valid) if reported is None else copy(reported)

    @property
    def move_reward(self) -> Array | None:
        """`[rows]`, with several agents: what this very call paid each row, also one that is not valid."""
        return self.info.get(MOVE_REWARD)


@dataclass(kw_only=True, slots=True, eq=False)
class Transition:
    """What `AutoReset` returns: what to act on next, and the outcome of each row's latest action."""

    observation: Tree
    """`[rows, ...]`: what to act on. Where a world has ended, it is the first of the next episode."""
    legal: Array | None
    """`[rows, action_size]` bool: the actions that `observation` allows, if `spec.masked`."""
    acting: Array
    """`[rows]` bool: the next step reads this row's action."""
    first: Array
    """`[rows]` bool: `observation` begins an episode."""

    valid: Array
    """`[rows]` bool: the row's latest action has its outcome. Only then do the fields below count."""
    reward: Array
    """`[rows]` float32: the reward for that action."""
    raw_reward: Array
    """`[rows]` float32: the same before any transform."""
    terminated: Array
    """`[rows]` bool: the task has ended the episode."""
    truncated: Array
    """`[rows]` bool: the episode was cut short. Bootstrap from `final_observation`."""
    crashed: Array = None  # type: ignore[assignment]
    """`[rows]` bool: it was a restart of the simulator that cut it short."""
    final_observation: Tree
    """`[rows, ...]`: what the action led to, before any restart."""
    info: Info
    """The info of the step, before any restart, in columns as in `Step.info`."""

    world_done: Array
    """`[num_envs]` bool: the world ended in this call, and was restarted."""
    reset_info: Info
    """The info of the worlds that started in this call."""

    def __post_init__(self) -> None:
        if self.crashed is None:
            self.crashed = false_like(self.valid)


Result = TypeVar("Result", Step, Transition)


def map_result(function: Callable[[Any], Any], result: Result) -> Result:
    """A Step or a Transition with `function` applied to each array."""
    mapped = object.__new__(type(result))
    for name in result.__dataclass_fields__:
        value = getattr(result, name)
        setattr(mapped, name, None if value is None else map_tree(function, value))
    if result.raw_reward is result.reward:  # two results might share memory, unknown to a wrapper
        mapped.raw_reward = mapped.reward
    return mapped


def step_fields(step: Step) -> dict[str, Any]:
    """The fields of a Step by name, which make it a tree."""
    return {name: getattr(step, name) for name in Step.__dataclass_fields__}


def begin_episodes(policy: Policy, first: Array) -> None:
    """Tell a policy that has `reset_rows` the rows that begin an episode, so that it can forget the last."""
    if hasattr(policy, "reset_rows") and has_any(to_numpy(first)):
        policy.reset_rows(copy(first))


@cache
def register_pytrees() -> None:
    """Make Step and Transition pytrees. JAX must have been imported."""
    _register_pytree(Step)
    _register_pytree(Transition)


def _register_pytree(cls: type[Result]) -> None:
    trees, names = sys.modules["jax"].tree_util, tuple(cls.__dataclass_fields__)
    keys, values_of = tuple(map(trees.GetAttrKey, names)), attrgetter(*names)

    def unflatten(_: None, values: tuple[Any, ...]) -> Result:
        result = object.__new__(cls)  # JAX also passes leaves that are no arrays, which `__init__` would read
        for name, value in zip(names, values, strict=True):
            setattr(result, name, value)
        return result

    trees.register_pytree_with_keys(
        cls,
        lambda result: (tuple(zip(keys, values_of(result), strict=True)), None),
        unflatten,
        lambda result: (values_of(result), None),
    )


if "jax" in sys.modules:
    register_pytrees()
