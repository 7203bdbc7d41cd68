"""A sound simulator, and sound variants that come close to a fault."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """It strays until it falls off an edge, or its time is up."""

    observation_space = spaces.Box(-10, 10, (2,), np.float32)
    action_space = spaces.Discrete(3)
    limit, edge = 20, 1.2

    def reset(self, *, seed=None, options=None):
        self.reseed(seed)
        self.restart()
        return self.observe(), self.info()

    def step(self, action):
        self.time += 1
        self.place = self.place + np.array([0.3 * (action - 1), 0]) + self.noise()
        ends = self.ends()
        return self.observe(), self.reward(), *ends, self.info()

    def reseed(self, seed):
        super().reset(seed=seed)

    def restart(self):
        self.place, self.time = self.start(), 0

    def start(self):
        return self.np_random.uniform(-0.1, 0.1, 2)

    def noise(self):
        return self.np_random.uniform(-0.1, 0.1, 2)

    def observe(self):
        return self.place.astype(np.float32)

    def reward(self):
        return 1.0

    def ends(self):
        return bool(abs(self.place[0]) > self.edge), self.time >= self.limit

    def info(self):
        return {}


def walk(**parts):
    """A Walk with these parts replaced."""
    return type("Changed", (Walk,), parts)


def still(self):
    return np.zeros(2)


def done(self):
    return any(Walk.ends(self))


class Masked(Walk):
    def info(self):
        return {"action_mask": np.array([self.place[0] > -0.7, 1, 1], np.int8)}

    def step(self, action):
        assert self.info()["action_mask"][action]
        return super().step(action)


class MaskedForSb3(Masked):
    def info(self):
        return {}

    def action_masks(self):
        return super().info()["action_mask"]

    def step(self, action):
        assert self.action_masks()[action]
        return Walk.step(self, action)


def blank_at_a_fall(self):
    return Walk.observe(self) * (not self.ends()[0])


BlankLikeItsStart = walk(start=still, observe=blank_at_a_fall, ends=lambda self: (Walk.ends(self)[0], False))


def dial(self):
    angle = 2 * np.pi * self.time / self.limit
    return np.float32([self.place[0], np.sin(angle), np.cos(angle)])


SOUND = {
    "plain": Walk,
    "fixed start": walk(start=still),
    "no chance at all": walk(start=still, noise=still),
    "two starts": walk(start=lambda self: self.np_random.integers(2) * np.ones(2) / 10, noise=still),
    "masked": Masked,
    "one step": walk(ends=lambda self: (True, False)),
    "endless": walk(ends=lambda self: (False, False), observe=lambda self: np.sin(Walk.observe(self))),
    "blind": walk(observe=lambda self: np.zeros(2, np.float32)),
    "ends at home": walk(ends=lambda self: (self.time > 3 and abs(self.place[0]) < 0.1, self.time >= 20)),
    "blank at the end": walk(observe=blank_at_a_fall),
    "shows its horizon": walk(
        observe=lambda self: np.float32([self.place[0], self.time / 20]),
        ends=lambda self: (done(self), False),
    ),
    "shows a dial": walk(
        observation_space=spaces.Box(-10, 10, (3,)), observe=dial, ends=lambda self: (done(self), False)
    ),
}
