"""A class of one world, in each form that a simulator can have. No form hides a fault."""

from functools import partial

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import AECEnv, ParallelEnv

import gymbal

NEXT_STEP, SAME_STEP, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
COUNT = 2


def stack(observations):
    if isinstance(observations[0], dict):
        return {key: np.array([each[key] for each in observations]) for key in observations[0]}
    return np.array(observations)


class Vector(VectorEnv):
    def __init__(self, world, mode, declared=None):
        self.worlds, self.mode = [world() for _ in range(COUNT)], mode
        self.num_envs, self.metadata = COUNT, {"autoreset_mode": declared or mode}
        self.single_observation_space, self.single_action_space = world.observation_space, world.action_space
        self.observation_space = batch_space(world.observation_space, COUNT)
        self.action_space = batch_space(world.action_space, COUNT)
        self.shown, self.infos, self.ended = [None] * COUNT, [{}] * COUNT, [False] * COUNT

    def reset(self, *, seed=None, options=None):
        for index in np.flatnonzero((options or {}).get("reset_mask", [True] * COUNT)).tolist():
            self.restart(index, self.seed_of(index, seed))
        return self.observe(), self.info()

    def step(self, actions):
        outcomes, finals = np.zeros((3, COUNT)), np.full(COUNT, None)
        for index, action in enumerate(actions):
            if self.ended[index] and self.mode is NEXT_STEP:
                self.restart(index)
                continue
            self.shown[index], *outcomes[:, index], self.infos[index] = self.worlds[index].step(action)
            self.ended[index] = outcomes[1:, index].any()
            if self.ended[index] and self.mode is SAME_STEP:
                finals[index] = self.shown[index]
                self.restart(index)
        return self.observe(), outcomes[0], *outcomes[1:].astype(bool), self.info() | self.final_info(finals)

    def seed_of(self, index, seed):
        return None if seed is None else seed + index

    def restart(self, index, seed=None):
        self.shown[index], self.infos[index] = self.worlds[index].reset(seed=seed)
        self.ended[index] = False

    def observe(self):
        return stack(self.shown)

    def info(self):
        return stack(self.infos)

    def final_info(self, finals):
        has = np.array([final is not None for final in finals])
        return {"final_obs": finals, "_final_obs": has} if has.any() else {}


class Native(gymbal.Env):
    def __init__(self, world):
        self.worlds, self.shown, self.infos = [world() for _ in range(COUNT)], [None] * COUNT, [{}] * COUNT
        self.done = np.zeros(COUNT, bool)
        self.spec = gymbal.Spec(
            num_envs=COUNT,
            observation_space=world.observation_space,
            action_space=world.action_space,
            masked=bool(world().reset(seed=1)[1]) if "info" in vars(world) else False,
        )

    def reset(self, *, seed=None, where=None, options=None):
        where = np.ones(COUNT, bool) if where is None else where
        for index in np.flatnonzero(where):
            self.shown[index], self.infos[index] = self.worlds[index].reset(seed=seed and seed[index])
        self.done = self.done & ~where
        return self.record(where, where, np.zeros((3, COUNT)))

    def step(self, actions, *, where=None):
        valid, outcomes = ~self.done, np.zeros((3, COUNT))
        for index in np.flatnonzero(valid):
            self.shown[index], *outcomes[:, index], self.infos[index] = self.worlds[index].step(
                actions[index]
            )
        self.done = self.done | outcomes[1:].any(axis=0)
        return self.record(valid, np.zeros(COUNT, bool), outcomes)

    def observe(self):
        return stack(self.shown)

    def record(self, valid, first, outcomes):
        return gymbal.Step(
            observation=self.observe(),
            reward=outcomes[0].astype(np.float32),
            valid=valid,
            first=first,
            terminated=outcomes[1] > 0,
            truncated=outcomes[2] > 0,
            acting=~self.done,
            world_done=self.done,
            legal=stack(self.infos)["action_mask"] > 0 if self.spec.masked else None,
        )


class Pair:
    """Two agents, who each walk in a world of that class."""

    possible_agents = ("left", "right")
    metadata = {}  # noqa: RUF012

    def __init__(self, world):
        self.worlds = {agent: world() for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.worlds[agent].observation_space

    def action_space(self, agent):
        return self.worlds[agent].action_space

    def restart(self, seed):
        self.agents = list(self.possible_agents)
        results = {agent: world.reset(seed=seed) for agent, world in self.worlds.items()}
        return [{agent: result[part] for agent, result in results.items()} for part in range(2)]


class Parallel(Pair, ParallelEnv):
    def reset(self, seed=None, options=None):
        return self.restart(seed)

    def step(self, actions):
        results = {agent: self.worlds[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, result in results.items() if not any(result[2:4])]
        return [{agent: result[part] for agent, result in results.items()} for part in range(5)]


class Turns(Pair, AECEnv):
    def reset(self, seed=None, options=None):
        self.shown, self.infos = self.restart(seed)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.agent_selection = self.agents[0]

    def observe(self, agent):
        return self.shown[agent]

    def step(self, action):
        agent, self.rewards = self.agent_selection, {}
        if action is None:
            self.agents.remove(agent)
        else:
            self.shown[agent], reward, *ends, self.infos[agent] = self.worlds[agent].step(action)
            self.rewards[agent] = self._cumulative_rewards[agent] = reward
            self.terminations[agent], self.truncations[agent] = ends
        self.agent_selection = next((other for other in self.agents if other != agent), agent)


FORMS = {
    "single": lambda world: world(),
    "next_step": partial(Vector, mode=NEXT_STEP),
    "same_step": partial(Vector, mode=SAME_STEP),
    "disabled": partial(Vector, mode=DISABLED),
    "native": Native,
    "parallel": Parallel,
    "turns": Turns,
}


def codes(source, steps=600, **options):
    return [finding.code for finding in gymbal.check(source, steps=steps, **options)]
