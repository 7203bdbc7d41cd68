"""The base of the adapters for simulators of one world and several agents."""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.tree import Tree
from gymbal.batch.results import REWARD, flag, stack, stack_masks
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.spec import Spec
from gymbal.sources._common.adapter import Adapter
from gymbal.sources._common.padding import Padding

_ABSENT, _PLAYING, _HELD, _GONE = range(4)
"""An agent's status: it has not joined, it plays, its last step is held back, or it has had that step."""


class Turn(NamedTuple):
    """One valid step of one agent."""

    agent: int
    observation: Tree
    mask: Any
    reward: float
    first: bool
    terminated: bool
    truncated: bool
    info: Info


class Game(Adapter, ABC):
    """An adapter for one world of several agents, who may take turns, join late and leave early.

    A subclass writes `_reset(seed, options)` and `_step(actions)`, whose dict has the action of each acting
    agent by its id. In them it calls `add_rewards`, and then `emit` for each agent who must act or has just
    left. The world is over when nobody must act.

    Args:
        env: The simulator.
        agents: The simulator's own id of each possible agent, mapped to its name, in the order of the rows.
        observation_spaces: A space for each agent. Spaces of different sizes are padded to one.
        action_spaces: A space for each agent, padded in the same way.
        hold_departed: Hold an agent's last step until the world is over, so that it has all of its rewards.
        **facts: Further fields of the `Spec`, such as `turn_based=True` or `masked=True`.
    """

    unsaved = (*Adapter.unsaved, "_ids", "_numbers", "_observations", "_actions", "turns", "move_rewards")

    def __init__(
        self,
        env: Any,
        agents: Mapping[Any, str],
        observation_spaces: Sequence[spaces.Space[Any]],
        action_spaces: Sequence[spaces.Space[Any]],
        *,
        hold_departed: bool = False,
        **facts: Any,
    ) -> None:
        self._ids, names = list(agents), tuple(agents.values())
        if not names or len(set(names)) < len(names):
            raise UsageError(f"a simulator needs agents with different names, not {names}")
        self._numbers = {agent: number for number, agent in enumerate(agents)}
        self._observations = Padding("observation", dict(zip(names, observation_spaces, strict=True)))
        self._actions = Padding("action", dict(zip(names, action_spaces, strict=True)))
        spec = Spec(
            num_envs=1,
            agents=names,
            observation_space=self._observations.space,
            action_space=self._actions.space,
            agent_observation_spaces=tuple(observation_spaces) if self._observations.is_needed else None,
            agent_action_spaces=tuple(action_spaces) if self._actions.is_needed else None,
            holds_departed=hold_departed,
            **facts,
        )
        super().__init__(env, spec)
        is_discrete = isinstance(spec.action_space, spaces.Discrete)
        self._has_plain_masks = spec.masked and is_discrete and not self._actions.is_needed
        self.turns: list[Turn] = []
        """The valid steps of the latest call."""
        self.move_rewards: dict[int, float] = {}
        """The rewards of the latest call, by the agent's number."""
        self.is_over = True
        """Whether the world waits for a reset."""

    @abstractmethod
    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        """Start an episode."""

    @abstractmethod
    def _step(self, actions: dict[Any, Any]) -> None:
        """Make one move. `actions` has an entry for each acting agent, by the simulator's id."""

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        """Start an episode through `_reset`. The batch calls this, and then reads `turns`."""
        count = len(self._ids)
        self._status, self._pending, self._held = [_ABSENT] * count, [0.0] * count, dict[int, Turn]()
        self.turns, self.move_rewards, self._acting = [], {}, list[int]()
        self._reset(seed, options)
        self._finish_move()

    def step(self, actions: Sequence[Any] | Array, start: int) -> None:
        """Make one move through `_step`. `actions` has all rows, and this world's begin at `start`."""
        cut = self._actions.cut if self._actions.is_needed else None
        chosen = {
            self._ids[n]: cut(n, actions[start + n]) if cut else actions[start + n] for n in self._acting
        }
        self.turns, self.move_rewards, self._acting = [], {}, []
        self._step(chosen)
        self._finish_move()

    def in_episode(self) -> list[bool]:
        """Whether each agent has had a first step and no last one."""
        return [not self.is_over and self._status[n] in (_PLAYING, _HELD) for n in range(len(self._ids))]

    def add_rewards(self, rewards: Mapping[Any, Any], *, pending: bool = True) -> None:
        """Record the rewards of this move, which appear in `Step.move_reward`.

        Args:
            rewards: A number for each agent id. Agents that are left out get 0.
            pending: Also add them to the rewards of the agents' next steps. Pass False for a simulator that
                sums rewards itself, and give its sums to `add_pending_reward`.
        """
        for agent, reward in rewards.items():
            if type(reward) is np.ndarray or reward != 0:
                self.move_rewards[self._number(agent)] = _amount(reward)
                if pending:
                    self.add_pending_reward(agent, reward)

    def add_pending_reward(self, agent: Hashable, reward: Any) -> None:
        """Add to the reward of the agent's next step, for a simulator that sums rewards itself."""
        self._pending[self._number(agent)] += _amount(reward)

    def emit(
        self,
        agent: Hashable,
        observation: Tree,
        terminated: bool = False,
        truncated: bool = False,
        mask: Any = None,
        info: Info | None = None,
    ) -> None:
        """Give an agent a step: its last if a flag is set, and otherwise one on which it must act.

        The step has the rewards that were added for the agent since its previous one.

        Args:
            agent: The simulator's id of the agent.
            observation: A value of the agent's own observation space.
            terminated: The agent's episode has ended by the rules.
            truncated: Its episode was cut short.
            mask: Its legal actions, in a Game with `masked=True`. None allows all.
            info: A plain dict for this agent.
        """
        number, is_last = self._number(agent), bool(terminated or truncated)
        status, info = self._status[number], {} if info is None else info
        if not (type(info) is dict or isinstance(info, Mapping)):
            raise SimulatorError(f"the info of {agent} is {reprlib.repr(info)}, not a dict")
        if is_last and status in (_HELD, _GONE):
            return  # some simulators go on listing the dead
        if status == _HELD:
            raise SimulatorError(f"{agent} came back while hold_departed held its last step")
        if status == _GONE and any(turn.agent == number for turn in self.turns):
            raise SimulatorError(
                f"{agent} began anew in the move in which it left: let gymbal do the restarts"
            )
        if self._observations.is_needed:
            observation = self._observations.pad(number, observation)
        first = status != _PLAYING
        if not is_last:
            self._status[number] = _PLAYING
            self._acting.append(number)
            if not self._has_plain_masks:
                mask = self._row_mask(number, mask)
            self.turns.append(
                Turn(number, observation, mask, self._collect(number), first, False, False, info)
            )
            return
        observation, info = copy_containers((observation, info))  # the simulator may reuse them in this move
        last = Turn(number, observation, None, 0.0, first, bool(terminated), bool(truncated), info)
        if self.spec.holds_departed:
            self._status[number], self._held[number] = _HELD, last
        else:
            self._release(last)

    def _number(self, agent: Hashable) -> int:
        if agent not in self._numbers:
            raise SimulatorError(f"{agent!r} is none of the possible agents, {self._ids}")
        return self._numbers[agent]

    def _collect(self, number: int) -> float:
        reward, self._pending[number] = self._pending[number], 0.0
        return reward

    def _release(self, last: Turn) -> None:
        self._status[last.agent] = _GONE
        self.turns.append(last._replace(reward=self._collect(last.agent)))

    def _row_mask(self, number: int, mask: Any) -> Any:
        """The agent's mask as one flat array for the row's action space, or None if all is legal."""
        if not self.spec.masked:
            if mask is not None:
                raise SimulatorError("it gave an action mask, but its Game was not made with masked=True")
            return None
        wide: Any = self.spec.action_space
        if isinstance(wide, spaces.MultiDiscrete):
            return None if mask is None else stack_masks(wide, [mask], [0], "action_mask")[0]
        own: Any = self.spec.action_space_of(self.spec.agents[number])
        padded, start = np.zeros(wide.n, bool), own.start - wide.start
        padded[start : start + own.n] = (
            True if mask is None else stack(flag("action_mask", own.n), [mask], [0])[0]
        )
        return padded

    def _finish_move(self) -> None:
        self.is_over = not self._acting
        if self.is_over:
            for last in self._held.values():
                self._release(last)
        if not (self.is_over or _GONE in self._status):
            return
        for agent, status, pending in zip(self._ids, self._status, self._pending, strict=True):
            if status == _PLAYING and self.is_over:
                raise SimulatorError(f"the world is over, but {agent} was neither terminated nor truncated")
            if pending and status == _GONE:
                raise SimulatorError(
                    f"{agent} was paid {pending:g} after its last step: "
                    "make the batch with hold_departed=True"
                )
            if pending and self.is_over:
                raise SimulatorError(f"{agent} was paid {pending:g}, but never took part")


def _amount(reward: Any) -> float:
    if isinstance(reward, float | int) and abs(reward) < 1e30:
        return float(reward)
    stack(REWARD, [reward], [0])  # it raises unless float32 holds it
    return float(np.asarray(reward).item())
