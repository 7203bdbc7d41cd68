"""A sound batch of arrays with one generator, as a GPU simulator has, and ways to break it."""

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from tests.checks.forms import DISABLED, NEXT_STEP, SAME_STEP
from tests.checks.walks import Walk


class Swarm(VectorEnv):
    num_envs = 4
    single_observation_space, single_action_space = Walk.observation_space, Walk.action_space
    observation_space = batch_space(Walk.observation_space, num_envs)
    action_space = batch_space(Walk.action_space, num_envs)

    def __init__(self, mode=NEXT_STEP, declared=None):
        self.mode, self.metadata = mode, {"autoreset_mode": declared or mode}
        self.place, self.time = np.zeros((self.num_envs, 2)), np.zeros(self.num_envs, int)
        self.ended = np.zeros(self.num_envs, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.restart((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return self.observe(), {}

    def step(self, actions):
        idle, info = self.ended & (self.mode is NEXT_STEP), {}
        self.time += 1
        self.place += self.noise()
        self.place[:, 0] += self.push(actions)
        reward, ends = self.reward() * ~idle, [end & ~idle for end in self.ends()]
        self.ended = ends[0] | ends[1]
        if idle.any():
            self.restart(idle)
        if self.ended.any() and self.mode is SAME_STEP:
            info = self.finish(self.ended.copy())
        return self.observe(), reward, *ends, info

    def finish(self, ended):
        info = {"final_obs": self.observe(), "_final_obs": ended}
        self.restart(ended)
        return info

    def restart(self, where):
        self.place[where], self.time[where] = self.start(where.sum()), 0
        self.ended = self.ended & ~where

    def start(self, count):
        return self.np_random.uniform(-0.1, 0.1, (count, 2))

    def noise(self):
        return self.np_random.uniform(-0.1, 0.1, self.place.shape)

    def push(self, actions):
        return 0.3 * (actions - 1)

    def observe(self):
        return self.place.astype(np.float32)

    def reward(self):
        return np.ones(self.num_envs)

    def ends(self):
        return abs(self.place[:, 0]) > Walk.edge, self.time >= Walk.limit


def swarm(**parts):
    """A Swarm with these parts replaced."""
    return type("Changed", (Swarm,), parts)


def calm(self):
    return 0


def one_draw(self, count=None):
    return self.np_random.uniform(-0.1, 0.1, 2)


class RestartsAllClocks(Swarm):
    def restart(self, where):
        super().restart(where)
        self.time[:] = 0


class RestartsAll(Swarm):
    def restart(self, where):
        super().restart(np.ones_like(where))


class OneBuffer(Swarm):
    buffer = None

    def observe(self):
        self.buffer = super().observe() if self.buffer is None else self.buffer
        self.buffer[:] = self.place
        return self.buffer


class OneFinalBuffer(Swarm):
    kept = None

    def finish(self, ended):
        self.kept = self.observe() if self.kept is None else self.kept
        self.kept[:] = self.place
        return super().finish(ended) | {"final_obs": self.kept}


class NoFinal(Swarm):
    def finish(self, ended):
        self.restart(ended)
        return {}


class LateFinal(Swarm):
    def finish(self, ended):
        return super().finish(ended) | {"final_obs": self.observe()}


class StaleAfterRestart(Swarm):
    """Only its own restarts leave the second number as it was."""

    def finish(self, ended):
        before = self.place[:, 1].copy()
        info = super().finish(ended)
        self.place[:, 1] = before
        return info


class KeepsItsClock(Swarm):
    def finish(self, ended):
        time = self.time.copy()
        info = super().finish(ended)
        self.time = time
        return info


class KeepsItsSpeed(Swarm):
    def reset(self, **arguments):
        self.speed = np.zeros(self.num_envs)
        return super().reset(**arguments)

    def push(self, actions):
        self.speed = np.minimum(self.speed + 0.01, 0.35)
        self.place[:, 1] += self.speed
        return super().push(actions)


MODES = NEXT_STEP, SAME_STEP, DISABLED
FAULTS = {
    "identical-worlds": {
        "one start": swarm(start=one_draw, noise=calm),
        "one start and one noise": swarm(start=one_draw, noise=one_draw),
        "one start, with noise of their own": swarm(start=one_draw),
    },
    "dependent-worlds": {
        "mean reward": swarm(reward=lambda self: np.full(4, self.place.mean())),
        "centred on the batch": swarm(observe=lambda self: np.float32(self.place - self.place.mean(axis=0))),
        "the first action for all": swarm(push=lambda self, actions: 0.3 * (actions[0] - 1)),
        "the last two collide": swarm(reward=lambda self: np.array([1, 1, 1, self.place[2, 0]])),
        "all end together": swarm(ends=lambda self: [np.full(4, end.any()) for end in Swarm.ends(self)]),
        "restarts all": RestartsAll,
        "restarts all clocks": RestartsAllClocks,
    },
    "reused-buffer": {"observation": OneBuffer},
}
SAME_STEP_FAULTS = {
    "reused-buffer": {"final": OneFinalBuffer},
    "lost-last-observation": {"none": NoFinal, "late": LateFinal},
    "leaky-reset": {"stale": StaleAfterRestart, "clock": KeepsItsClock, "speed": KeepsItsSpeed},
}
SOUND = {
    "plain": Swarm,
    "calm": swarm(noise=calm),
    "no chance at all": swarm(start=lambda self, count: 0, noise=calm),
    "no reward": swarm(reward=lambda self: np.zeros(4)),
    "rare gusts": swarm(
        noise=lambda self: Swarm.noise(self) * (self.time[:, None] == 5) if 5 in self.time else 0
    ),
}
