"""A scripted clock, and a policy whose answers arrive when a test says so."""

from threading import Semaphore

import numpy as np


class Clock:
    """A time that moves only when it is set."""

    time = 0.0

    def __call__(self):
        return self.time


class Gated:
    """`function` as a policy. Each call but an episode's first waits for `answer`."""

    def __init__(self, function):
        self.function, self.samples, self.gate, self.is_first = function, [], Semaphore(0), True
        self.entered = Semaphore(0)

    def reset_rows(self, mask):
        self.is_first = True

    def __call__(self, sample):
        if not self.is_first:
            self.entered.release()
            assert self.gate.acquire(timeout=60)
        self.is_first = False
        self.samples.append(sample)
        return self.function(sample)

    def free(self):
        """Let one call end, and do not wait for it."""
        self.gate.release()

    def answer(self, robot):
        self.gate.release()
        robot.wait()


def play(robot, policy, clock, sense, steps, delay):
    """The commands of a loop in which a step takes one second, and a Gated policy `delay` of them."""
    commands = []
    for _ in range(steps):
        commands.append(robot(sense(commands)))
        clock.time += 1
        if robot.pending == delay:
            policy.answer(robot)
    return commands


def ramp(sample, n=6):
    """A chunk that shows its frame in the hundreds, and each action's place in the units."""
    return 100 * sample["observation"][:1] + np.arange(n)[:, None]


def at(x):
    return {"observation": np.float32([x])}
