"""PettingZoo games whose every number is known."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo import AECEnv, ParallelEnv


class Script(ParallelEnv):
    """`lives` has each agent's steps of joining and leaving, and `pay` maps a step to its rewards.

    An agent sees the time, or with `spaces` a sample of its own space. `actions` has all that it was given.
    """

    metadata: ClassVar = {}
    state_space = Box(0, 99, (1,))

    def __init__(self, lives, pay=None, spaces=None, truncates=(), info=None):
        self.possible_agents, self.lives, self.pay = list(lives), lives, pay or {}
        self.spaces, self.truncates, self.info = spaces, truncates, info or {}

    def observation_space(self, agent):
        return self.spaces[agent][0] if self.spaces else Box(0, 99, (1,))

    def action_space(self, agent):
        return self.spaces[agent][1] if self.spaces else Discrete(2)

    def state(self):
        return [50 + self.time]

    def reset(self, seed=None, options=None):
        self.time, self.actions = 0, []
        observations, *_, infos = self._report()
        return observations, infos

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(
            np.asarray(action) in self.action_space(agent)
            for agent, action in actions.items()
            if np.ndim(action)
        )
        self.actions.append(actions)
        self.time += 1
        return self._report()

    def observe(self, agent):
        space = self.observation_space(agent)
        space.seed(self.time)
        return space.sample() if self.spaces else [self.time]

    def _report(self):
        here = [agent for agent, (begin, end) in self.lives.items() if begin <= self.time <= end]
        self.agents = [agent for agent in here if self.time < self.lives[agent][1]]
        terminations, truncations = (
            {agent: agent not in self.agents and (agent in self.truncates) == kind for agent in here}
            for kind in (False, True)
        )
        observations, infos = {agent: self.observe(agent) for agent in here}, dict.fromkeys(here, self.info)
        return observations, self.pay.get(self.time, {}), terminations, truncations, infos


class Knockout(AECEnv):
    """Three take turns. A move pays the mover 1 and the others 10, and action 1 knocks the mover out.

    The last player left is out too. All see the number of moves in one reused array. The mask is in info.
    """

    metadata: ClassVar = {"render_modes": ["ansi"]}
    possible_agents = (0, 1, 2)

    def observation_space(self, agent):
        return Box(0, np.inf, (2,))

    def action_space(self, agent):
        return Discrete(3)

    def observe(self, agent):
        self.seen[:] = agent, self.moves
        return self.seen

    def render(self):
        return f"{self.moves} moves"

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves, self.seen = [0, 1, 2], 0, 0, np.zeros(2)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = (
            dict.fromkeys(self.agents, False),
            dict.fromkeys(self.agents, False),
        )
        self.infos = {agent: {"action_mask": np.int8([1, 1, 0])} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.moves += 1
        self.rewards, self._cumulative_rewards[mover] = {a: 1 if a == mover else 10 for a in self.agents}, 0
        self._accumulate_rewards()
        self.terminations |= dict.fromkeys(self.agents if len(self.agents) == 2 else [mover], action == 1)
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]
        return self._deads_step_first()


class Market(ParallelEnv):
    """Two agents see the stock, and may only act [stock, 0]. All copies share their array, mask and info."""

    metadata, possible_agents = None, ("buyer", "seller")
    array, mask, info = np.zeros(1, np.float32), (np.zeros(3, np.int8), np.int8([1, 0])), {}

    def __init__(self, in_info):
        self.in_info, self.stock = in_info, 0

    def observation_space(self, agent):
        parts = {"observation": Box(0, 9, (1,)), "action_mask": Tuple([MultiBinary(3), MultiBinary(2)])}
        return parts["observation"] if self.in_info else Dict(parts)

    def action_space(self, agent):
        return MultiDiscrete([3, 2])

    def reset(self, seed=None, options=None):
        self.agents, self.rng = list(self.possible_agents), vars(self).get("rng") or np.random.default_rng()
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        return self._show(int(self.rng.integers(3)) if seed is None else seed % 3)

    def step(self, actions):
        assert all(list(action) == [self.stock, 0] for action in actions.values())
        observations, infos = self._show(int(self.rng.integers(3)))
        ends = dict.fromkeys(self.agents, self.stock == 0)
        self.agents = self.agents if self.stock else []
        return observations, {}, ends, dict.fromkeys(ends, False), infos

    def _show(self, stock):
        self.stock = self.array[0] = stock
        self.mask[0][:] = np.arange(3) == stock
        self.info.clear()
        self.info.update({"stock": stock, "action_mask": self.mask} if self.in_info else {"stock": stock})
        observation = self.array if self.in_info else {"observation": self.array, "action_mask": self.mask}
        return dict.fromkeys(self.agents, observation), dict.fromkeys(self.agents, self.info)
