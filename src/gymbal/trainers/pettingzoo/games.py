"""PettingZoo's two forms of a game: in turns (AEC) and parallel."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.error import Error
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo import AECEnv, ParallelEnv

from gymbal.arrays.info import Info
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import ResetOptions
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.trainers._common.agent_dict import AgentDictEnv, AgentStep
from gymbal.trainers._common.attributes import describe_rendering
from gymbal.trainers._common.choices import gymnasium_mask
from gymbal.trainers._common.infos import set_aside
from gymbal.trainers._common.refusals import declares_mask

_PLACEHOLDER = "options"
"""PettingZoo's checkers reset with this made-up option, and some simulators refuse any that they lack."""


class _Game:
    """The spaces, agents, state and masks, which the two forms share."""

    _first_reward: Literal["shown", "held at reset"]

    def __init__(self, env: Env) -> None:
        self._world = world = AgentDictEnv(env, "to_pettingzoo", self._first_reward)
        spec = world.spec
        self.possible_agents = list(spec.agents)
        self.agents: list[str] = []
        self.render_mode, rendering = describe_rendering(env)
        self.metadata = {**rendering, "name": "gymbal", "is_parallelizable": not spec.turn_based}
        self.observation_spaces, self.action_spaces = dict(world.observation_spaces), world.action_spaces
        if declares_mask(spec):
            for agent, own in world.observation_spaces.items():
                actions = self.action_spaces[agent]
                mask = _mask_space(gymnasium_mask(actions, np.ones(spaces.flatdim(actions))))
                self.observation_spaces[agent] = spaces.Dict({**_as_parts(own), "action_mask": mask})
        self._last_agent = spec.agents[0]
        """An agent who saw the latest step."""
        row_space: Any = spec.observation_space
        self._has_critic = isinstance(row_space, spaces.Dict) and "critic" in row_space.spaces
        with suppress(UsageError):
            self.state_space = row_space["critic"] if self._has_critic else env.get_attr("state_space")[0]

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        self._world.row(agent)  # refuses an unknown name
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        self._world.row(agent)  # refuses an unknown name
        return self.action_spaces[agent]

    def state(self) -> Any:
        """The observation's key `critic`, or else the simulator's own state."""
        if self._has_critic:
            return self._world.observe(self._last_agent)["critic"]
        if not hasattr(self, "state_space"):
            raise NotImplementedError("the observation has no key 'critic', and the simulator no state_space")
        return self._world.env.call("state")[0]

    def render(self) -> Any:
        return self._world.env.render()

    def close(self) -> None:
        self._world.env.close()

    def _observe(self, agent: str) -> Tree:
        world = self._world
        obs, legal = world.observe(agent), world.legal(agent)
        if legal is None or not declares_mask(world.spec):
            return obs
        mask = gymnasium_mask(self.action_spaces[agent], legal & (agent in world.acting))
        return {**_as_parts(obs), "action_mask": mask}

    def _begin(self, seed: int | None, options: ResetOptions) -> dict[str, AgentStep]:
        is_placeholder = isinstance(options, dict) and list(options) == [_PLACEHOLDER]
        steps = self._world.reset(seed, None if is_placeholder else options)
        # The players of a turn-based game are there before their first turn.
        self.agents = list(self.possible_agents) if self._world.spec.turn_based else []
        steps = self._admit(steps)
        # Callers seed the spaces of `agents`, which would leave a late joiner's random actions to chance.
        for row, (agent, space) in enumerate(self.action_spaces.items()):
            if seed is not None and agent not in self.agents and space._np_random is None:
                space.seed(int(np.random.SeedSequence([seed, row, 1]).generate_state(1)[0]))
        return steps

    def _admit(self, steps: dict[str, AgentStep]) -> dict[str, AgentStep]:
        """Put newcomers into `agents`, and complete their steps."""
        world = self._world
        self.agents = [agent for agent in self.possible_agents if agent in steps or agent in self.agents]
        self._last_agent = next(iter(steps), self._last_agent)
        steps = {
            agent: step._replace(info=self._with_mask(agent, step.info)) for agent, step in steps.items()
        }
        if world.is_over:  # also for a player whose turn never came
            return {agent: steps.get(agent) or AgentStep(0.0, True, True, False, {}) for agent in self.agents}
        return steps

    def _with_mask(self, agent: str, info: Info) -> Info:
        """The info of an agent, in which `action_mask` is its true mask: PettingZoo's tools sample by it."""
        world, has_own = self._world, "action_mask" in info
        if agent not in world.acting:
            return info
        if (legal := world.legal(agent)) is None:
            is_usable = not has_own or _takes_mask(self.action_spaces[agent], info["action_mask"])
            return info if is_usable else set_aside(info, ["action_mask"])
        mask = gymnasium_mask(self.action_spaces[agent], legal)
        if has_own and not data_equivalence(info["action_mask"], mask, exact=True):
            info = set_aside(info, ["action_mask"])
        is_needed = has_own or (world.spec.mask_is_optional and not legal.all())
        return {**info, "action_mask": mask} if is_needed else info


class GymbalAECEnv(_Game, AECEnv):  # type: ignore[misc]
    """An `AECEnv`. Agents who act at once take turns, and the world moves when the last has chosen."""

    _first_reward = "shown"

    def reset(self, seed: int | None = None, options: ResetOptions = None) -> None:
        with self._world.guard.call(resets_all=True):
            steps = self._begin(seed, options)
            self.rewards: dict[str, float] = {}
            self._cumulative_rewards: dict[str, float] = {}
            self.terminations: dict[str, bool] = {}
            self.truncations: dict[str, bool] = {}
            self.infos: dict[str, Info] = {}
            self._chosen: dict[str, Tree] = {}
            self._update_tables(steps)
            self._select(0)

    def step(self, action: Tree) -> None:
        with self._world.guard.call():
            if not self.agents:
                self._world.require_live()
            if self._has_left(self.agent_selection):
                self._remove(self.agent_selection, action)
            else:
                self._choose(self.agent_selection, action)

    def observe(self, agent: str) -> Tree:
        observation, world = self._observe(agent), self._world
        # A wrapper may end the game itself, as TerminateIllegalWrapper does, and then asks each player.
        is_waiting = agent not in world.acting and not (agent in self.agents and self._has_left(agent))
        if world.spec.turn_based and is_waiting and agent not in self._up_to_date:
            raise UsageError(
                f"{agent} is waiting, and an Env shows a player the game only at its own turns and at its "
                "end: observe `agent_selection`, or keep what last() gave at this player's turn"
            )
        return observation

    def _remove(self, agent: str, action: Tree) -> None:
        if action is not None:
            raise UsageError(f"{agent} has had its last step, so its action must be None")
        self.agents.remove(agent)
        del self.rewards[agent], self._cumulative_rewards[agent], self.infos[agent]
        del self.terminations[agent], self.truncations[agent]
        self._clear_rewards()
        self._select(0)

    def _choose(self, agent: str, action: Tree) -> None:
        world = self._world
        chosen = {**self._chosen, agent: world.check(agent, action)}
        steps = world.step(chosen) if len(chosen) == len(world.acting) else None
        self._cumulative_rewards[agent] = 0.0
        if steps is None:
            self._chosen = chosen
            self._clear_rewards()
        else:
            self._chosen = {}
            self._update_tables(self._admit(steps))
        self._select(self.agents.index(agent) + 1 if world.spec.turn_based else 0)

    def _update_tables(self, steps: dict[str, AgentStep]) -> None:
        self._up_to_date = set(steps)
        """The agents whose latest observation is of the present position."""
        for agent in self.agents:
            so_far = self._cumulative_rewards.get(agent, 0.0)
            if step := steps.get(agent):
                # A step's reward is all since the agent's last one, and some has been shown already.
                self.rewards[agent], self.infos[agent] = step.reward - so_far, step.info
            else:
                self.rewards[agent] = self._world.move_rewards.get(agent, 0.0)
                self.infos.setdefault(agent, {})
            self._cumulative_rewards[agent] = so_far + self.rewards[agent]
            self.terminations[agent] = step is not None and step.terminated
            self.truncations[agent] = step is not None and step.truncated

    def _select(self, start: int) -> None:
        """Select the next agent. Those who have left come first, from `agents[start]` on."""
        leaving = [agent for agent in self.agents[start:] + self.agents[:start] if self._has_left(agent)]
        if due := leaving or [agent for agent in self._world.acting if agent not in self._chosen]:
            self.agent_selection: str = due[0]

    def _has_left(self, agent: str) -> bool:
        return self.terminations[agent] or self.truncations[agent]


class GymbalParallelEnv(_Game, ParallelEnv):  # type: ignore[misc]
    """A `ParallelEnv`. An agent who owes no action sees its latest observation again, marked `waiting`."""

    _first_reward = "held at reset"  # which returns no rewards

    def reset(
        self, seed: int | None = None, options: ResetOptions = None
    ) -> tuple[dict[str, Tree], dict[str, Info]]:
        with self._world.guard.call(resets_all=True):
            steps = self._begin(seed, options)
            # An agent who is gone before anyone has acted takes no part.
            self.agents = [agent for agent in self.agents if not (agent in steps and steps[agent].is_last)]
            observations, *_, infos = self._report(steps)
            return observations, infos

    def step(self, actions: Mapping[str, Tree]) -> tuple[dict[str, Any], ...]:
        with self._world.guard.call():
            return self._report(self._admit(self._world.step(actions)))

    def _report(self, steps: dict[str, AgentStep]) -> tuple[dict[str, Any], ...]:
        world = self._world
        present = {
            agent: steps.get(agent) or AgentStep(0.0, False, False, False, {}) for agent in self.agents
        }
        self.agents = [agent for agent, step in present.items() if not step.is_last]
        # PettingZoo's own parallel form of a turn-based game names the mover like this.
        mover = {"active_agent": world.acting[0]} if world.spec.turn_based and world.acting else {}
        infos = {agent: set_aside(step.info, ["waiting", *mover]) | mover for agent, step in present.items()}
        for agent in present.keys() - steps.keys():
            infos[agent]["waiting"] = True
        return (
            {agent: self._observe(agent) for agent in present},
            {agent: step.reward for agent, step in present.items()},
            {agent: step.terminated for agent, step in present.items()},
            {agent: step.truncated for agent, step in present.items()},
            infos,
        )


def _as_parts(obs: Any) -> dict[str, Any]:
    """The entries that stand beside the mask, of an observation or of its space."""
    has_key = isinstance(obs, Mapping) and "observation" in list(obs)
    return dict(obs) if has_key else {"observation": obs}


def _mask_space(mask: Tree) -> spaces.Space[Any]:
    if isinstance(mask, tuple):
        return spaces.Tuple(map(_mask_space, mask))
    return spaces.Box(0, 1, mask.shape, np.int8)


def _takes_mask(space: spaces.Space[Any], mask: object) -> bool:
    try:
        deepcopy(space).sample(mask)
    except (AssertionError, TypeError, ValueError, Error):
        return False
    return True
