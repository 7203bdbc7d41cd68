"""`Spec`: the fixed facts of a batch."""

from __future__ import annotations

import sys
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.core.errors import UsageError, unknown
from gymbal.core.step import register_pytrees
from gymbal.core.text import require_no_text, with_plain_text


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The fixed facts of a batch: its size, its spaces, and what its simulator can do.

    A *world* is one running copy of a simulator, and a *row* is one agent in one world. Agent `a` of world
    `w` is row `w * len(agents) + a`. A wrapper changes a spec with `dataclasses.replace`.
    """

    num_envs: int
    """The number of worlds."""
    observation_space: spaces.Space[Any]
    """The space of one row's observation."""
    action_space: spaces.Space[Any]
    """The space of one row's action."""
    agents: tuple[str, ...] = ("agent",)
    """The names of each world's agents, in the order of their rows."""
    reward_space: spaces.Space[Any] = field(default_factory=lambda: spaces.Box(-np.inf, np.inf, ()))
    """The bounds of one row's reward."""
    max_episode_steps: int | None = None
    """The time limit of a world, if it is known."""
    turn_based: bool = False
    """The agents move in turns, so only some rows of a world act in a step."""
    masked: bool = False
    """Steps carry `legal`."""
    mask_is_optional: bool = False
    """The simulator declares no mask, but may give one. Until it does, `legal` only rules out padding."""
    can_pause: bool = True
    """A live world can be left out of a step. Otherwise that abandons it until it is reset."""
    can_idle: bool = True
    """Without `can_pause`: a finished world can wait out a step, and keep its next episode."""
    can_reset: bool = True
    """Chosen worlds can restart at any time."""
    can_reseed: bool = True
    """Some worlds can be seeded without the others."""
    first_ready: bool = False
    """A step may return before some worlds have moved. Their rows are neither valid nor acting until then."""
    device: Any = None
    """The torch or JAX device of the arrays in a Step, or None for NumPy arrays."""
    render_fps: float | None = None
    """The steps in a second of the simulator's time."""
    holds_departed: bool = False
    """The last step of an agent who has left waits until its world is over."""
    agent_observation_spaces: tuple[spaces.Space[Any], ...] | None = None
    """Each agent's own space, if they differ. The row's space is then padded to hold them all."""
    agent_action_spaces: tuple[spaces.Space[Any], ...] | None = None
    """The same for actions."""
    counts_episodes: bool = False
    """A layer counts, films or records episodes, so a wrapper around it must not cut them short."""
    learns: bool = False
    """A layer learns from the steps, as running moments do. A copy of it elsewhere would learn apart."""
    changed_keys: tuple[str, ...] = ()
    """What layers have changed, as dotted keys under `observation`, `action` and `reward`."""
    reward_gain: float = 1.0
    """The factor from `raw_reward` to `reward`, or 0 if a layer has changed it in another way."""

    def __post_init__(self) -> None:
        if "jax" in sys.modules:  # it may have been imported after gymbal
            register_pytrees()
        if self.num_envs < 1 or not self.agents:
            raise UsageError(f"a batch needs a world and an agent, not {self.num_envs} and {self.agents}")
        if self.masked and not isinstance(self.action_space, spaces.Discrete | spaces.MultiDiscrete):
            raise UsageError(
                f"a mask needs a Discrete or MultiDiscrete action space, not {self.action_space}"
            )
        object.__setattr__(self, "observation_space", with_plain_text(self.observation_space))
        if own := self.agent_observation_spaces:
            object.__setattr__(self, "agent_observation_spaces", tuple(map(with_plain_text, own)))

    def observation_space_of(self, agent: str) -> spaces.Space[Any]:
        """The observation space of the agent of this name, without padding."""
        return self._own(agent, self.agent_observation_spaces, self.observation_space)

    def action_space_of(self, agent: str) -> spaces.Space[Any]:
        """The action space of the agent of this name, without padding."""
        return self._own(agent, self.agent_action_spaces, self.action_space)

    def _own(
        self, agent: str, own: tuple[spaces.Space[Any], ...] | None, shared: spaces.Space[Any]
    ) -> spaces.Space[Any]:
        if agent not in self.agents:
            raise unknown("agent", str(agent), self.agents)
        return shared if own is None else own[self.agents.index(agent)]

    @property
    def rows(self) -> int:
        """The length of a Step's arrays: `num_envs * len(agents)`."""
        return self.num_envs * len(self.agents)

    @property
    def observation_size(self) -> int:
        """The length of one row's flattened observation. `Discrete(n)` counts as n."""
        require_no_text(self.observation_space, "a flat vector")
        return spaces.flatdim(self.observation_space)

    @property
    def action_size(self) -> int:
        """The length of one row's flattened action. `Discrete(n)` counts as n."""
        return spaces.flatdim(self.action_space)

    @cached_property
    def settings(self) -> dict[str, str]:
        """The facts that a snapshot and the batch that it is restored into must share, as text."""
        return {
            "observation_space": _describe(self.observation_space),
            "action_space": _describe(self.action_space),
            "agents": str(list(self.agents)),
            "max_episode_steps": str(self.max_episode_steps),
            "masked": str(bool(self.masked)),
            "turn_based": str(bool(self.turn_based)),
        }


def _describe(space: Any) -> str:
    """A space as text. Its `repr` leaves bounds out, and differs among versions of Gymnasium."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{name}: {_describe(part)}' for name, part in space.items())})"
    if isinstance(space, spaces.Tuple):
        return f"Tuple({', '.join(map(_describe, space))})"
    parts = [str(space.shape), str(space.dtype)] if space.shape else []
    for name in ("low", "high", "n", "nvec", "start"):
        if hasattr(space, name):
            values = np.ravel(getattr(space, name)).astype(float)
            is_uniform = values.size and (values == values[0]).all()
            parts.append(
                f"{name}={values[0]:.9g}" if is_uniform else f"{name}=#{zlib.crc32(values.data):08x}"
            )
    return f"{type(space).__name__}({', '.join(parts)})"
