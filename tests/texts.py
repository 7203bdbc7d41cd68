"""Simulators whose observations have text."""

import gymnasium
import numpy as np
from gymnasium import spaces

import gymbal

LINES = ["go to the red ball", "", "ouvre la porte é 门 🚪", "ends in NUL\0", "half \ud83d", "long " * 9000]
SAID = spaces.Text(50_000, min_length=0, charset=frozenset("".join(LINES)))


class Talker(gymnasium.Env):
    """It shows one of `lines` at random, with its number. An episode ends at random, or by a failure."""

    def __init__(self, lines=LINES, is_flat=False, fails_at=None):
        self.lines, self.is_flat, self.fails_at, self.steps = lines, is_flat, fails_at, 0
        parts = spaces.Dict({"line": spaces.Discrete(len(lines)), "said": SAID})
        self.observation_space, self.action_space = SAID if is_flat else parts, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.fails_at:
            raise RuntimeError("lost for words")
        return self.observe(), float(action), self.np_random.random() < 0.2, False, {}

    def observe(self):
        line = int(self.np_random.integers(len(self.lines)))
        return self.lines[line] if self.is_flat else {"line": line, "said": self.lines[line]}


class TextEnv(gymbal.Env):
    """A user's own Env, whose worlds say the number of their steps in as many letters, up to three."""

    def __init__(self, num_envs=2):
        self.spec = gymbal.Spec(
            num_envs=num_envs, observation_space=spaces.Text(4), action_space=spaces.Discrete(2)
        )
        self.world_state["letters"] = np.zeros(num_envs, int)

    def reset(self, *, seed=None, where=None, options=None):
        where = self._chosen(where)
        self.world_state["letters"][where] = 1
        return self._report(where, where)

    def step(self, actions, *, where=None):
        letters = self.world_state["letters"]
        moving = self._chosen(where) & (letters % 4 > 0)
        letters += moving
        return self._report(moving, np.zeros_like(moving))

    def _chosen(self, where):
        return np.ones(self.spec.num_envs, bool) if where is None else np.array(where)

    def _report(self, valid, first):
        letters = self.world_state["letters"]
        done = letters % 4 == 0
        return gymbal.Step(
            observation=np.array(["a" * count for count in letters]),  # as wide as the longest is now
            reward=np.zeros(len(valid), np.float32),
            valid=valid,
            first=first,
            terminated=valid & done,
            truncated=np.zeros_like(valid),
            acting=~done,
            world_done=done,
        )


def require_matching_lines(observation, rows=slice(None)):
    """A Talker's text is the line that its number names."""
    said = observation["said"]
    assert said.dtype == object
    assert {type(text) for text in said} == {str}
    assert said[rows].tolist() == [LINES[line] for line in observation["line"][rows]]


def debate():
    """A PettingZoo game in turns, whose two agents have different Text spaces."""
    from pettingzoo import ParallelEnv
    from pettingzoo.utils import parallel_to_aec

    class Speakers(ParallelEnv):
        metadata, possible_agents, render_mode = {}, ["short", "long"], None

        def observation_space(self, agent):
            return spaces.Text(9 + len(agent), charset="shortlng")

        def action_space(self, agent):
            return spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            self.agents, self.round = list(self.possible_agents), 1
            return {agent: agent for agent in self.agents}, {agent: {} for agent in self.agents}

        def step(self, actions):
            self.round += 1
            values = (0.0, self.round == 3, False, {})
            said = {agent: agent + "o" * self.round for agent in self.agents}
            self.agents = [] if self.round == 3 else self.agents
            return said, *(dict.fromkeys(said, value) for value in values)

    return parallel_to_aec(Speakers())
