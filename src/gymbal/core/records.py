"""What a batch is (`Spec`), and what it returns (`Step`, `Transition`).

A *world* is one running copy of a simulator, and a *row* is one agent in one world. Rows go world by
world: agent `a` of world `w` is row `w * len(agents) + a`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from gymbal.core.errors import UsageError, unknown

Array: TypeAlias = NDArray[Any]
Nest: TypeAlias = Any
"""An array `[rows, ...]`, or dicts and tuples of them, as the space nests."""
Info: TypeAlias = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The fixed facts of a batch. The spaces are those of one row."""

    num_envs: int
    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    agents: tuple[str, ...] = ("agent",)
    reward_space: spaces.Space[Any] = field(default_factory=lambda: spaces.Box(-np.inf, np.inf, ()))
    max_episode_steps: int | None = None
    turn_based: bool = False
    masked: bool = False
    """Steps carry `legal`."""
    mask_is_optional: bool = False
    """The simulator declares no mask, but may give one. Until it does, `legal` only rules out padding."""
    can_pause: bool = True
    """A live world can be left out of a step. Otherwise that abandons it until it is reset."""
    can_reset: bool = True
    """Chosen worlds can restart at any time."""
    can_reseed: bool = True
    """Some worlds can be seeded without the others."""
    first_ready: bool = False
    """A step may return before some worlds have moved. Their rows are neither valid nor acting until then."""
    device: Any = None
    """That of its torch tensors, or None for NumPy arrays."""
    render_fps: float | None = None
    holds_departed: bool = False
    """The last step of an agent who has left waits until its world is over."""
    agent_observation_spaces: tuple[spaces.Space[Any], ...] | None = None
    """Each agent's own, if they differ. The row's space is then padded to hold them all."""
    agent_action_spaces: tuple[spaces.Space[Any], ...] | None = None

    def __post_init__(self) -> None:
        if self.num_envs < 1 or not self.agents:
            raise UsageError(f"a batch needs a world and an agent, not {self.num_envs} and {self.agents}")
        if self.masked and not isinstance(self.action_space, spaces.Discrete):
            raise UsageError(f"an action mask needs a Discrete action space, not {self.action_space}")

    def observation_space_of(self, agent: str) -> spaces.Space[Any]:
        """The agent's own space, without padding."""
        return self._own(agent, self.agent_observation_spaces, self.observation_space)

    def action_space_of(self, agent: str) -> spaces.Space[Any]:
        return self._own(agent, self.agent_action_spaces, self.action_space)

    def _own(self, agent: str, own: tuple[Any, ...] | None, shared: spaces.Space[Any]) -> spaces.Space[Any]:
        if agent not in self.agents:
            raise unknown("agent", str(agent), self.agents)
        return shared if own is None else own[self.agents.index(agent)]

    @property
    def rows(self) -> int:
        return self.num_envs * len(self.agents)

    @property
    def observation_size(self) -> int:
        """The length of one row's flattened observation. `Discrete(n)` counts as n."""
        return spaces.flatdim(self.observation_space)

    @property
    def action_size(self) -> int:
        """The length of one row's flattened action. `Discrete(n)` counts as n."""
        return spaces.flatdim(self.action_space)


@dataclass(kw_only=True, slots=True, eq=False)
class Step:
    """What one call of `reset` or `step` did. The arrays are the caller's to keep and to change.

    The law: the valid steps of any row read as ordinary single-agent episodes. There is one step
    with `first`, any number of plain ones, and one with `terminated` or `truncated`.
    """

    observation: Nest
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

    observation: Nest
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
    final_observation: Nest
    """What the action led to, before any restart."""
    info: Info

    world_done: Array
    """`[num_envs]` bool: the world ended in this call, and was restarted."""
    reset_info: Info
    """The info of the worlds that started in this call."""


def one_row_each(
    observation: Nest, reward: Array, valid: Array, first: Array, ends: Array, live: Array, **more: Any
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
    observation: Nest,
    final_observation: Nest,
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
