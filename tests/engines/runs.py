"""Runs that are checked step by step, what each row saw in them, and what they leave running."""

import copy
import time
from contextlib import suppress

import numpy as np
import psutil

from gymbal.testing.compare import require_equal
from gymbal.testing.step_checker import StepChecker

NESTED = {"engine": "ray", "workers": 2, "processes_per_actor": 2}
"""The arguments of `make` for two actors of two processes each."""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_the_end(processes, seconds):
    """True if all have ended in time."""
    deadline = time.monotonic() + seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_alive, processes))


def play(env, rounds, before=None):
    """Every Step of so many rounds. `before[n]` is called ahead of round n."""
    run = Run(env)
    step = run.steps[-1]
    for count in range(rounds):
        (before or {}).get(count, lambda: None)()
        choices = np.full(env.spec.rows, count % 2) if step.legal is None else step.legal.argmax(axis=1)
        step = run.restart_after(env.step(choices), run.everywhere)
    return run.steps


def play_freely(env, length, share=1):
    """Until each trajectory has this length. A world is in `share` of the steps, and acts on what it sees."""
    run, rng = Run(env), np.random.default_rng(0)
    step = run.steps[-1]
    while sum(step.valid.astype(int) for step in run.steps).min() < length:
        where = rng.random(env.spec.num_envs) < share
        choices = (
            (step.observation[:, 0] > 0).astype(int) if step.legal is None else step.legal.argmax(axis=1)
        )
        step = run.restart_after(env.step(choices, where=where), where)
    return run.steps


class Run:
    """A run that is checked step by step, and that a copy can continue in another env."""

    def __init__(self, env, seed=7):
        self.env, self.checker, self.steps = env, StepChecker(env.spec), []
        self.everywhere = np.ones(env.spec.num_envs, bool)
        self.note(env.reset(seed=seed), self.everywhere, True)

    def note(self, step, where, is_reset=False):
        self.checker.check(step, where, is_reset)
        self.steps.append(step)

    def restart_after(self, step, where):
        """Note `step`, reset the worlds that are done, and return the latest Step."""
        self.note(step, where)
        while self.steps[-1].world_done.any():
            self.call()
        return self.steps[-1]

    def call(self, is_fused=False):
        """One reset of the worlds that are done, or else one step."""
        latest = self.steps[-1]
        if latest.world_done.any():
            return self.note(self.env.reset(where=latest.world_done), latest.world_done, True)
        actions = (
            (latest.observation[:, 0] > 0).astype(int) if latest.legal is None else latest.legal.argmax(1)
        )
        if not is_fused:
            return self.note(self.env.step(actions), self.everywhere)
        step, start = self.env.step_and_reset(actions)
        self.note(step, self.everywhere)
        return start and self.note(start, step.world_done, True)

    def trajectories(self, length, is_fused=False):
        while sum(step.valid.astype(int) for step in self.steps).min() < length:
            self.call(is_fused)
        return [trajectory(self.steps, row)[:length] for row in range(self.env.spec.rows)]

    def moved_to(self, env, saved):
        other = copy.copy(self)
        other.env, other.checker, other.steps = env, copy.deepcopy(self.checker), [*self.steps]
        require_equal(env.restore(saved), self.steps[-1], "a restore gives the latest Step")
        return other


def trajectory(steps, row):
    return [
        (s.observation[row].tolist(), s.reward[row], s.first[row], s.terminated[row], s.truncated[row])
        for s in steps
        if s.valid[row]
    ]


def crashes(steps):
    return [np.flatnonzero(step.crashed).tolist() for step in steps if step.crashed.any()]
