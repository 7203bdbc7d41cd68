"""Runs that a referee watches, what each row saw in them, and what they leave running."""

import time
from contextlib import suppress

import numpy as np
import psutil

from gymbal.testing.referee import Referee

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


def _watched(env):
    referee, steps = Referee(env.spec), []

    def note(step, where, is_reset=False):
        referee.watch(step, where, is_reset)
        steps.append(step)
        return (
            note(env.reset(where=step.world_done), step.world_done, True) if step.world_done.any() else step
        )

    everywhere = np.ones(env.spec.num_envs, bool)
    return note, steps, note(env.reset(seed=7), everywhere, True)


def play(env, rounds, before=None):
    """Every Step of so many rounds. `before[n]` is called ahead of round n."""
    note, steps, step = _watched(env)
    for count in range(rounds):
        (before or {}).get(count, lambda: None)()
        choices = np.full(env.spec.rows, count % 2) if step.legal is None else step.legal.argmax(axis=1)
        step = note(env.step(choices), np.ones(env.spec.num_envs, bool))
    return steps


def play_freely(env, length, share=1):
    """Until each story has this length. A world is in `share` of the steps, and acts on what it sees."""
    (note, steps, step), rng = _watched(env), np.random.default_rng(0)
    while sum(step.valid.astype(int) for step in steps).min() < length:
        where = rng.random(env.spec.num_envs) < share
        choices = (
            (step.observation[:, 0] > 0).astype(int) if step.legal is None else step.legal.argmax(axis=1)
        )
        step = note(env.step(choices, where=where), where)
    return steps


def story(steps, row):
    return [
        (s.observation[row].tolist(), s.reward[row], s.first[row], s.terminated[row], s.truncated[row])
        for s in steps
        if s.valid[row]
    ]


def crashes(steps):
    return [np.flatnonzero(step.crashed).tolist() for step in steps if step.crashed.any()]
