"""Simulators that fail when a test has armed them. A rebuilt one is not armed."""

import random
import sys
import time

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

from gymbal.testing import Counter

KILLED = "exited with status 15" if sys.platform == "win32" else "was killed by SIGKILL"
"""How gymbal reports a process that psutil has killed."""


def raise_error(*_):
    raise ValueError("the arm fell off")


def hang(*_):
    time.sleep(600)


def die(*_):
    psutil.Process().kill()


def not_a_number(result):
    return np.full(1, np.nan, np.float32), *result[1:]


def too_wide(result):
    return np.zeros(4, np.float32), *result[1:]


class Armed:
    """`arm(method, fault)` passes the next result of that method through `fault`."""

    pending_fault = None, None

    def arm(self, method, fault):
        self.pending_fault = method, fault

    def do(self, function):
        return function()

    def _apply_fault(self, method, result):
        if self.pending_fault[0] != method:
            return result
        fault, self.pending_fault = self.pending_fault[1], (None, None)
        return fault(result)

    def reset(self, *args, **kwargs):
        return self._apply_fault("reset", super().reset(*args, **kwargs))

    def step(self, *args, **kwargs):
        return self._apply_fault("step", super().step(*args, **kwargs))

    def render(self, *args):
        return self._apply_fault("render", super().render(*args))


class ArmedCounter(Armed, Counter):
    pass


class Walk(gymnasium.Env):
    """A random walk that the actions push. It ends at random."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal(size=1).astype(np.float32)
        return self.place, {}

    def step(self, action):
        self.place = np.float32(self.place + action + self.np_random.normal())
        return self.place, 1.0, self.np_random.random() < 0.15, False, {"push": int(action)}


class ArmedWalk(Armed, Walk):
    pass


class Uneven(ArmedWalk):
    """Its steps take different times, which no seed decides."""

    def step(self, action):
        time.sleep(random.SystemRandom().choice([0, 0, 0.001, 0.01]))
        return super().step(action)


class Gate:
    """`wait` is a fault that holds its simulator until the test opens the gate."""

    def __init__(self, path):
        self.path = path
        self.open = path.touch

    def wait(self, result):
        while not self.path.exists():
            time.sleep(0.005)
        return result


def only(world, count=4):
    return np.arange(count) == world


def arm(env, world, method, fault):
    env.call("arm", [method, fault], where=only(world, env.spec.num_envs))
