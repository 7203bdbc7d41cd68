"""One world of several agents: who is in it, and what each is owed."""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from gymbal._utils.copying import copy_containers
from gymbal.arrays.tree import Tree
from gymbal.batch.results import REWARD, flag, stack
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Info
from gymbal.sources._common.padding import Padding

Turn: TypeAlias = tuple[int, Tree, Any, float, bool, bool, bool, Info]
"""A row's valid step: the agent, observation, mask or None, reward, first, terminated, truncated and info."""

_ABSENT, _PLAYING, _HELD, _GONE = range(4)


class Game(ABC):
    """An adapter calls `pay` and `show` while it resets or steps. This turns them into `turns` and `paid`.

    `agents` maps the simulator's own ids to names. With `holds`, an agent's last step waits until the world
    is over, so that it has all that the agent is paid.
    """

    def __init__(
        self,
        env: Any,
        agents: Mapping[Any, str],
        observation_spaces: Sequence[spaces.Space[Any]],
        action_spaces: Sequence[spaces.Space[Any]],
        *,
        holds: bool,
        **facts: Any,
    ) -> None:
        self.env, self._holds = env, holds
        self._ids, names = list(agents), tuple(agents.values())
        if not names or len(set(names)) < len(names):
            raise UsageError(f"a simulator needs agents with different names, not {names}")
        self._numbers = {agent: number for number, agent in enumerate(agents)}
        self._seen = Padding("observation", dict(zip(names, observation_spaces, strict=True)))
        self._taken = Padding("action", dict(zip(names, action_spaces, strict=True)))
        self.spec = Spec(
            num_envs=1,
            agents=names,
            observation_space=self._seen.space,
            action_space=self._taken.space,
            agent_observation_spaces=tuple(observation_spaces) if self._seen.is_needed else None,
            agent_action_spaces=tuple(action_spaces) if self._taken.is_needed else None,
            holds_departed=holds,
            **facts,
        )
        self.turns: list[Turn] = []
        self.paid: dict[int, float] = {}
        """What the latest call paid, by the agent's number."""
        self.is_over = True

    @abstractmethod
    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None: ...

    @abstractmethod
    def _step(self, actions: dict[Any, Any]) -> None:
        """`actions` has one for each acting agent, by the simulator's id."""

    @abstractmethod
    def render(self) -> Any: ...

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        count = len(self._ids)
        self._fates, self._owed, self._held = [_ABSENT] * count, [0.0] * count, dict[int, Any]()
        self.turns, self.paid, self._acting = [], {}, list[int]()
        self._reset(seed, options)
        self._settle()

    def step(self, actions: Sequence[Any], start: int) -> None:
        """`actions` has an entry for each agent, from `start` on."""
        cut = self._taken.cut if self._taken.is_needed else None
        chosen = {
            self._ids[n]: cut(n, actions[start + n]) if cut else actions[start + n] for n in self._acting
        }
        self.turns, self.paid, self._acting = [], {}, []
        self._step(chosen)
        self._settle()

    def pay(self, rewards: Mapping[Any, Any], *, is_owed: bool = True) -> None:
        """What this move paid. It goes into the agents' next steps, unless the adapter says so by `owe`."""
        for agent, reward in rewards.items():
            if reward != 0:
                self.paid[self._number(agent)] = _amount(reward)
                if is_owed:
                    self.owe(agent, reward)

    def owe(self, agent: Hashable, reward: Any) -> None:
        self._owed[self._number(agent)] += _amount(reward)

    def show(self, agent: Hashable, observation: Any, mask: Any, ends: tuple[Any, Any], info: Info) -> None:
        """The agent's turn or, if one of the `ends` (terminated, truncated) is set, its last step."""
        number, is_last = self._number(agent), bool(ends[0] or ends[1])
        fate = self._fates[number]
        if not (type(info) is dict or isinstance(info, Mapping)):
            raise SimulatorError(f"the info of {agent} is {reprlib.repr(info)}, not a dict")
        if is_last and fate in (_HELD, _GONE):
            return  # some simulators go on listing the dead
        if fate == _HELD:
            raise SimulatorError(f"{agent} came back while hold_departed held its last step")
        if fate == _GONE and any(turn[0] == number for turn in self.turns):
            raise SimulatorError(
                f"{agent} began anew in the move in which it left: let gymbal do the restarts"
            )
        if self._seen.is_needed:
            observation = self._seen.pad(number, observation)
        if not is_last:
            self._fates[number] = _PLAYING
            self._acting.append(number)
            mask = self._pad_mask(number, mask) if self._taken.is_needed and self.spec.masked else mask
            self._give(number, observation, mask, fate != _PLAYING, False, False, info)
            return
        # The simulator may reuse its arrays before this call is over.
        last = (
            number,
            copy_containers(observation),
            None,
            fate != _PLAYING,
            bool(ends[0]),
            bool(ends[1]),
            copy_containers(info),
        )
        self._fates[number] = _HELD if self._holds else _GONE
        if self._holds:
            self._held[number] = last
        else:
            self._give(*last)

    def has_attr(self, name: str) -> bool:
        return hasattr(self._owner(name), name)

    def get_attr(self, name: str) -> Any:
        return getattr(self._owner(name), name)

    def set_attr(self, name: str, value: Any) -> None:
        setattr(self._owner(name), name, value)

    def close(self) -> None:  # noqa: B027
        """The simulator may have nothing to close."""

    def _owner(self, name: str) -> Any:
        """The layer of the simulator that has this attribute, or that should get it."""
        return self.env

    def _number(self, agent: Hashable) -> int:
        if agent not in self._numbers:
            raise SimulatorError(f"{agent!r} is none of the possible agents, {self._ids}")
        return self._numbers[agent]

    def _give(self, number: int, observation: Tree, mask: Any, *rest: Any) -> None:
        first, terminated, truncated, info = rest
        reward, self._owed[number] = self._owed[number], 0.0
        self.turns.append((number, observation, mask, reward, first, terminated, truncated, info))

    def _pad_mask(self, number: int, mask: Any) -> Any:
        own: Any = self.spec.action_space_of(self.spec.agents[number])
        wide: Any = self.spec.action_space
        padded, start = np.zeros(wide.n, bool), own.start - wide.start
        padded[start : start + own.n] = (
            True if mask is None else stack(flag("action_mask", own.n), [mask], [0])[0]
        )
        return padded

    def _settle(self) -> None:
        self.is_over = not self._acting
        if self.is_over:
            for number, last in self._held.items():
                self._fates[number] = _GONE
                self._give(*last)
        if not (self.is_over or _GONE in self._fates):
            return
        for agent, fate, owed in zip(self._ids, self._fates, self._owed, strict=True):
            if fate == _PLAYING and self.is_over:
                raise SimulatorError(f"the world is over, but {agent} was neither terminated nor truncated")
            if owed and fate == _GONE:
                raise SimulatorError(
                    f"{agent} was paid {owed:g} after its last step: make the batch with hold_departed=True"
                )
            if owed and self.is_over:
                raise SimulatorError(f"{agent} was paid {owed:g}, but never took part")


def _amount(reward: Any) -> float:
    if isinstance(reward, float | int) and abs(reward) < 1e30:
        return float(reward)
    stack(REWARD, [reward], [0])  # it raises unless float32 holds it
    return float(np.asarray(reward).item())
