"""`Step` and `Transition`: what a batch returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree

Info: TypeAlias = dict[str, Any]
Policy: TypeAlias = Callable[[Any], Tree]
"""A function from a Step or a Transition to actions."""


@dataclass(kw_only=True, slots=True, eq=False)
class Step:
    """What one call of `reset` or `step` did. The arrays are the caller's to keep and to change.

    The law: the valid steps of any row read as ordinary single-agent episodes. There is one step
    with `first`, any number of plain ones, and one with `terminated` or `truncated`.
    """

    observation: Tree
    """An invalid row shows its latest observation again, or zeros before it has one."""
    reward: Array
    """`[rows]` float32: earned since this row's previous valid step."""
    valid: Array
    """`[rows]` bool: something happened to this row. An invalid row has reward 0 and no flag."""
    first: Array
    terminated: Array
    truncated: Array
    acting: Array
    """`[rows]` bool: owes an action. True until its world reads one."""
    world_done: Array
    """`[num_envs]` bool: the world is over. True until it is reset."""
    legal: Array | None = None
    """`[rows, n]` bool, where `spec.masked`. It binds an acting row, and is all true for the others."""
    raw_reward: Array = None  # type: ignore[assignment]
    """The reward before any transform. Left out, it is `reward`."""
    info: Info = field(default_factory=dict)
    """name -> `[rows, ...]` array, or a dict of the same kind. `"_name"` marks the rows that have it."""

    def __post_init__(self) -> None:
        if self.raw_reward is None:
            self.raw_reward = self.reward


@dataclass(kw_only=True, slots=True, eq=False)
class Transition:
    """What `AutoReset` returns: what to act on next, and the outcome of each row's latest action."""

    observation: Tree
    legal: Array | None
    acting: Array
    first: Array
    """`observation` opens an episode."""

    valid: Array
    """This closes an action. Only then do the fields below say anything about the row."""
    reward: Array
    raw_reward: Array
    terminated: Array
    truncated: Array
    final_observation: Tree
    """What the action led to, before any restart."""
    info: Info

    world_done: Array
    """`[num_envs]` bool: the world ended in this call, and was restarted."""
    reset_info: Info
    """The info of the worlds that started in this call."""


def one_row_each(
    observation: Tree, reward: Array, valid: Array, first: Array, ends: Array, live: Array, **more: Any
) -> Step:
    """The Step of worlds of one agent, who acts while its world is `live`. `ends` is `[2, rows]`."""
    return Step(
        observation=observation,
        reward=reward,
        valid=valid,
        first=first,
        terminated=ends[0],
        truncated=ends[1],
        acting=live.copy(),
        world_done=~live,
        **more,
    )


FLAGS = ("terminated", "truncated", "first", "world_done", "valid", "acting")
"""The order of the flags where they are packed into one `[6, rows]` block."""


def unpack_transition(
    observation: Tree,
    final_observation: Tree,
    reward: Array,
    flags: Array,
    legal: Array | None,
    info: Info,
    reset_info: Info,
) -> Transition:
    """A Transition from a block of `FLAGS`, for the hot paths: keyword arguments would triple its cost."""
    now = object.__new__(Transition)
    now.observation = observation
    now.final_observation = final_observation
    now.reward = now.raw_reward = reward
    now.terminated = flags[0]
    now.truncated = flags[1]
    now.first = flags[2]
    now.world_done = flags[3]
    now.valid = flags[4]
    now.acting = flags[5]
    now.legal = legal
    now.info = info
    now.reset_info = reset_info
    return now
