"""PettingZoo's two forms of a game: in turns (AEC) and parallel."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from gymbal.arrays.tree import Tree
from gymbal.core.env import Env
from gymbal.core.errors import UsageError, unknown
from gymbal.core.step import Info
from gymbal.trainers._common.agent_dict import AgentDictEnv, Turn
from gymbal.trainers._common.attributes import describe_rendering
from gymbal.trainers._common.refusals import declares_mask

_PLACEHOLDER = "options"
"""PettingZoo's checkers reset with this made-up option, and some simulators refuse any that they lack."""


class _Game:
    """What the two forms share."""

    def __init__(self, env: Env) -> None:
        self._world = world = AgentDictEnv(env, "to_pettingzoo")
        spec = world.spec
        self.possible_agents = list(spec.agents)
        self.agents: list[str] = []
        self.render_mode, rendering = describe_rendering(env)
        self.metadata = {**rendering, "name": "gymbal", "is_parallelizable": not spec.turn_based}
        self.observation_spaces, self.action_spaces = dict(world.observation_spaces), world.action_spaces
        for agent, own in world.observation_spaces.items() if declares_mask(spec) else ():
            mask = spaces.Box(0, 1, (self.action_spaces[agent].n,), np.int8)
            self.observation_spaces[agent] = spaces.Dict({**_as_parts(own), "action_mask": mask})
        self._witness = spec.agents[0]
        """An agent who saw the latest step."""
        row_space: Any = spec.observation_space
        self._has_critic = isinstance(row_space, spaces.Dict) and "critic" in row_space.spaces
        with suppress(UsageError):
            self.state_space = row_space["critic"] if self._has_critic else env.get_attr("state_space")[0]

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[self._known(agent)]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[self._known(agent)]

    def state(self) -> Any:
        """The observation's key `critic`, or else the simulator's own state."""
        if self._has_critic:
            return self._world.observe(self._witness)["critic"]
        if not hasattr(self, "state_space"):
            raise NotImplementedError("the observation has no key 'critic', and the simulator no state_space")
        return self._world.env.call("state")[0]

    def render(self) -> Any:
        return self._world.env.render()

    def close(self) -> None:
        self._world.env.close()

    def _known(self, agent: str) -> str:
        if agent not in self.action_spaces:
            raise unknown("agent", str(agent), self.possible_agents)
        return agent

    def _observe(self, agent: str) -> Tree:
        world = self._world
        seen, legal = world.observe(agent), world.legal(agent)
        if legal is None or not declares_mask(world.spec):
            return seen
        return {**_as_parts(seen), "action_mask": (legal & (agent in world.acting)).astype(np.int8)}

    def _begin(self, seed: int | None, options: dict[str, Any] | None) -> dict[str, Turn]:
        is_placeholder = isinstance(options, dict) and list(options) == [_PLACEHOLDER]
        turns = self._world.reset(seed, None if is_placeholder else options)
        # The players of a turn-based game are there before their first turn.
        self.agents = list(self.possible_agents) if self._world.spec.turn_based else []
        turns = self._admit(turns)
        # Callers seed the spaces of `agents`, which would leave a late joiner's random actions to chance.
        for row, (agent, space) in enumerate(self.action_spaces.items()):
            if seed is not None and agent not in self.agents and space._np_random is None:
                space.seed(int(np.random.SeedSequence([seed, row, 1]).generate_state(1)[0]))
        return turns

    def _admit(self, turns: dict[str, Turn]) -> dict[str, Turn]:
        """Put newcomers into `agents`, and complete their turns."""
        world = self._world
        self.agents = [agent for agent in self.possible_agents if agent in turns or agent in self.agents]
        self._witness = next(iter(turns), self._witness)
        for agent in world.acting if world.spec.mask_is_optional else ():
            if agent in turns and (legal := world.legal(agent)) is not None and not legal.all():
                turns[agent].info.setdefault("action_mask", legal.astype(np.int8))
        if world.is_over:  # also for a player whose turn never came
            return {agent: turns.get(agent) or Turn(0.0, True, True, False, {}) for agent in self.agents}
        return turns


class GymbalAECEnv(_Game, AECEnv):  # type: ignore[misc]
    """Agents who act at once take turns, and the world moves when the last of them has chosen."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        turns = self._begin(seed, options)
        self.rewards: dict[str, float] = {}
        self._cumulative_rewards: dict[str, float] = {}
        self.terminations: dict[str, bool] = {}
        self.truncations: dict[str, bool] = {}
        self.infos: dict[str, Info] = {}
        self._chosen: dict[str, Tree] = {}
        self._note(turns)
        self._select(0)

    def step(self, action: Tree) -> None:
        world = self._world
        if not self.agents:
            world.require_live()
        agent = self.agent_selection
        if self._has_left(agent):
            if action is not None:
                raise UsageError(f"{agent} has had its last step, so its action must be None")
            self.agents.remove(agent)
            for table in (
                self.rewards,
                self._cumulative_rewards,
                self.terminations,
                self.truncations,
                self.infos,
            ):
                del table[agent]
            self._clear_rewards()
            self._select(0)
            return
        chosen = {**self._chosen, agent: world.check(agent, action)}
        turns = world.step(chosen) if len(chosen) == len(world.acting) else None
        self._cumulative_rewards[agent] = 0.0
        if turns is None:
            self._chosen = chosen
            self._clear_rewards()
        else:
            self._chosen = {}
            self._note(self._admit(turns))
        self._select(self.agents.index(agent) + 1 if world.spec.turn_based else 0)

    def observe(self, agent: str) -> Tree:
        return self._observe(agent)

    def _note(self, turns: dict[str, Turn]) -> None:
        for agent in self.agents:
            so_far = self._cumulative_rewards.get(agent, 0.0)
            if turn := turns.get(agent):
                # A turn's reward is all since the agent's last one, and some of it has been shown already.
                self.rewards[agent], self.infos[agent] = turn.reward - so_far, turn.info
            else:
                self.rewards[agent] = self._world.paid.get(agent, 0.0)
                self.infos.setdefault(agent, {})
            self._cumulative_rewards[agent] = so_far + self.rewards[agent]
            self.terminations[agent] = turn is not None and turn.terminated
            self.truncations[agent] = turn is not None and turn.truncated

    def _select(self, start: int) -> None:
        """Those who have left come first, from `agents[start]` on."""
        leaving = [agent for agent in self.agents[start:] + self.agents[:start] if self._has_left(agent)]
        if due := leaving or [agent for agent in self._world.acting if agent not in self._chosen]:
            self.agent_selection: str = due[0]

    def _has_left(self, agent: str) -> bool:
        return self.terminations[agent] or self.truncations[agent]


class GymbalParallelEnv(_Game, ParallelEnv):  # type: ignore[misc]
    """An agent who is there but owes no action sees its latest observation again, and is not listened to."""

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Tree], dict[str, Info]]:
        turns = self._begin(seed, options)
        # An agent who is gone before anyone has acted takes no part.
        self.agents = [agent for agent in self.agents if not (agent in turns and turns[agent].is_last)]
        self._owed: dict[str, float] = {}
        observations, self._owed, _, _, infos = self._report(turns)
        return observations, infos

    def step(self, actions: Mapping[str, Tree]) -> tuple[dict[str, Any], ...]:
        return self._report(self._admit(self._world.step(actions)))

    def _report(self, turns: dict[str, Turn]) -> tuple[dict[str, Any], ...]:
        world = self._world
        shown = {
            agent: turns.get(agent) or Turn(0.0, False, False, False, {"waiting": True})
            for agent in self.agents
        }
        self.agents = [agent for agent, turn in shown.items() if not turn.is_last]
        # PettingZoo's own parallel form of a turn-based game names the mover like this.
        mover = {"active_agent": world.acting[0]} if world.spec.turn_based and world.acting else {}
        return (
            {agent: self._observe(agent) for agent in shown},
            {agent: turn.reward + self._owed.pop(agent, 0.0) for agent, turn in shown.items()},
            {agent: turn.terminated for agent, turn in shown.items()},
            {agent: turn.truncated for agent, turn in shown.items()},
            {agent: turn.info | mover for agent, turn in shown.items()},
        )


def _as_parts(seen: Any) -> dict[str, Any]:
    """What stands beside the mask, of an observation or of its space."""
    has_key = isinstance(seen, Mapping) and "observation" in list(seen)
    return dict(seen) if has_key else {"observation": seen}
