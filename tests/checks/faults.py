"""Ways to break one world of a Walk, by the finding that each must give."""

import random
from typing import ClassVar

import numpy as np
from gymnasium import spaces

from tests.checks.walks import Masked, Walk, done, still, walk


class OwnGenerator(Walk):
    """It draws from a generator that no seed reaches."""

    def __init__(self, seed=None):
        self.rng = np.random.default_rng(seed)

    def start(self):
        return self.rng.uniform(-0.1, 0.1, 2)


class SeededWhenBuilt(OwnGenerator):
    def __init__(self):
        super().__init__(42)


class SeedsOnlyOnce(Walk):
    def reseed(self, seed):
        if self._np_random is None:
            super().reseed(seed)


class SeedsAfterDrawing(Walk):
    def reset(self, *, seed=None, options=None):
        self.restart()
        self.reseed(seed)
        return self.observe(), {}


class RepeatsItsSeed(Walk):
    def reseed(self, seed):
        self.kept = self.kept if seed is None else seed
        super().reseed(self.kept)


class SeedsNumpy(Walk):
    def reseed(self, seed):
        super().reseed(seed)
        if seed is not None:
            np.random.seed(seed)  # noqa: NPY002

    def start(self):
        return np.random.uniform(-0.1, 0.1, 2)  # noqa: NPY002


class LevelFromGlobal(Walk):
    def __init__(self):
        self.edge = random.uniform(0.5, 1.5)


class SharedClock(Walk):
    clock: ClassVar = [0]
    time = property(lambda self: self.clock[0], lambda self, now: self.clock.__setitem__(0, now))


class SharedGenerator(Walk):
    def reseed(self, seed):
        if seed is not None:
            SharedGenerator._np_random = np.random.default_rng(seed)


_WIND = np.zeros(2)


class SharedByModule(Walk):
    def start(self):
        _WIND[:] = self.np_random.uniform(-0.1, 0.1, 2)
        return np.zeros(2)

    def noise(self):
        return _WIND.copy()


class LaggingCamera(Walk):
    """The first picture is the last one of the episode before."""

    observation_space = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    picture = np.zeros((8, 8, 3), np.uint8)

    def observe(self):
        if self.time:
            self.picture = np.zeros((8, 8, 3), np.uint8)
            self.picture[:, int(4 + 2 * self.place[0])] = 100 + 20 * self.place[1]
        return self.picture.copy()


class KeepsItsSpeed(Walk):
    """No first observation shows it."""

    speed = 0.0

    def noise(self):
        self.speed = 0.5 * self.speed + super().noise()
        return self.speed


class KeepsItsClock(Walk):
    """Only an episode that is cut short leaves it running."""

    time = 0

    def restart(self):
        self.place = self.start()

    def ends(self):
        ends = super().ends()
        self.time *= not any(ends)
        return ends


class KeepsItsBest(Walk):
    """Only the reward shows it."""

    best = 0.0

    def reward(self):
        before, self.best = self.best, max(self.best, self.place[0])
        return self.best - before


class Wears(Walk):
    falls = 0

    def ends(self):
        self.falls += super().ends()[0]
        return super().ends()

    def noise(self):
        return super().noise() / (1 + self.falls)


class OneBuffer(Walk):
    def __init__(self):
        self.buffer = np.zeros(2, np.float32)

    def observe(self):
        self.buffer[:] = self.place
        return self.buffer


class TwoBuffers(Walk):
    def __init__(self):
        self.buffers = np.zeros((2, 2), np.float32)

    def observe(self):
        self.buffers[self.time % 2] = self.place
        return self.buffers[self.time % 2]


class OneDict(Walk):
    observation_space = spaces.Dict({"place": Walk.observation_space})

    def __init__(self):
        self.shown = {}

    def observe(self):
        self.shown["place"] = super().observe()
        return self.shown


class ResetWipesTheLast(Walk):
    def restart(self):
        getattr(self, "shown", np.zeros(2))[:] = 0
        super().restart()

    def observe(self):
        self.shown = super().observe()
        return self.shown


class RestartsItself(Walk):
    def ends(self):
        ends = super().ends()
        if any(ends):
            self.restart()
        return ends


class RestartsAtTheLimit(Walk):
    def ends(self):
        ends = super().ends()
        if ends[1]:
            self.restart()
        return ends


class NoLegalAction(Masked):
    def info(self):
        return {"action_mask": super().info()["action_mask"] * (self.time != 9)}


FAULTS = {
    "seed-ignored": {
        "drops the seed": walk(reseed=lambda self, seed: None),
        "reseeds by a constant": walk(reseed=lambda self, seed: Walk.reseed(self, 7)),
        "own generator": OwnGenerator,
        "seeded when built": SeededWhenBuilt,
        "seeds only once": SeedsOnlyOnce,
        "seeds after drawing": SeedsAfterDrawing,
        "fresh noise": walk(noise=lambda self: np.random.default_rng().uniform(-0.1, 0.1, 2)),
        "samples a space": walk(start=lambda self: self.observation_space.sample() / 100),
        "takes 0 for no seed": walk(reseed=lambda self, seed: Walk.reseed(self, seed or None)),
        "unseeded by a plain reset": walk(
            reseed=lambda s, seed: setattr(s, "np_random", np.random.default_rng(seed))
        ),
    },
    "global-generator": {
        "numpy in reset": walk(start=lambda self: np.random.uniform(-0.1, 0.1, 2)),  # noqa: NPY002
        "python in step": walk(noise=lambda self: random.uniform(-0.1, 0.1)),
        "only at a fall": walk(reward=lambda self: random.random() if self.ends()[0] else 1.0),
        "seeds numpy": SeedsNumpy,
        "when built": LevelFromGlobal,
    },
    "identical-episodes": {"repeats its seed": RepeatsItsSeed},
    "identical-worlds": {
        "a constant without a seed": walk(
            reseed=lambda self, seed: Walk.reseed(self, 0 if seed is None else seed)
        )
    },
    "dependent-worlds": {"clock": SharedClock, "generator": SharedGenerator, "module": SharedByModule},
    "leaky-reset": {
        "camera": LaggingCamera,
        "speed": KeepsItsSpeed,
        "clock": KeepsItsClock,
        "reward": KeepsItsBest,
        "wear": Wears,
    },
    "reused-buffer": {"one": OneBuffer, "two": TwoBuffers, "dict": OneDict, "by reset": ResetWipesTheLast},
    "outside-space": {
        "bounds": walk(observation_space=spaces.Box(-1, 1, (2,))),
        "only the last": walk(observation_space=spaces.Box(np.float32([-1.2, -9]), np.float32([1.2, 9]))),
        "discrete": walk(observation_space=spaces.Discrete(20), observe=lambda self: self.time),
        "shape": walk(observation_space=spaces.Box(-10, 10, (3,))),
    },
    "wrong-dtype": {
        "float64": walk(observe=lambda self: self.place.copy()),
        "only at reset": walk(observe=lambda self: self.place.astype(np.float32 if self.time else float)),
        "float pixels": walk(
            observation_space=spaces.Box(0, 255, (2,), np.uint8), observe=lambda s: s.place + 99
        ),
    },
    "not-finite": {
        "NaN": walk(observe=lambda self: Walk.observe(self) * np.float32(np.nan if self.time == 17 else 1)),
        "infinity": walk(observe=lambda self: Walk.observe(self) + np.float32(np.inf if done(self) else 0)),
        "reward": walk(reward=lambda self: -np.inf if self.ends()[0] else 1.0),
    },
    "lost-last-observation": {
        "always": RestartsItself,
        "at the limit": RestartsAtTheLimit,
        "fixed start": type("Fixed", (RestartsItself,), {"start": still, "noise": still}),
    },
    "limit-as-termination": {
        "one flag": walk(ends=lambda self: (done(self), False)),
        "both flags": walk(ends=lambda self: (done(self), self.time >= self.limit)),
        "the same flags": walk(ends=lambda self: (done(self), done(self))),
        "swapped": walk(ends=lambda self: Walk.ends(self)[::-1]),
        "the only end": walk(ends=lambda self: (self.time >= self.limit, False)),
    },
    "no-legal-action": {
        "later": NoLegalAction,
        "at reset": walk(info=lambda self: {"action_mask": np.zeros(3)}),
    },
}
