"""The timing of batches side by side. Machines are noisy, so they take turns, and paired ratios count."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

import gymbal
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout

_ACTION_BATCHES = 61
_MOST_ACTION_BYTES = 2**26


@dataclass
class Runner:
    """A function to time, with an endless supply of its arguments."""

    step: Callable[[Any], Any]
    actions: Iterator[Tree]
    transitions: float
    """The real transitions in an average step."""

    def time(self, steps: int) -> float:
        step, began = self.step, time.perf_counter()
        for actions in islice(self.actions, steps):
            _held = step(actions)  # as a learner holds one result while it asks for the next
        return time.perf_counter() - began


def draw_actions(spec: gymbal.Spec, now: gymbal.Transition) -> list[Tree]:
    policy, size = gymbal.random_policy(spec, 0), spec.rows * Layout("action", spec.action_space).row_bytes
    return [policy(now) for _ in range(min(_ACTION_BATCHES, 1 + _MOST_ACTION_BYTES // size))]


def gymbal_runner(env: gymbal.Env) -> tuple[Runner, list[Tree]]:
    """A runner through AutoReset, with every check on, and its actions for the peers."""
    auto = gymbal.AutoReset(env)
    actions = draw_actions(env.spec, auto.reset(seed=0))
    return Runner(auto.step, cycle(actions), env.spec.rows), actions


def playing_runner(env: gymbal.Env, seconds: float = 0.3) -> Runner:
    """A runner for masks and turns, whose actions cannot be drawn beforehand. The draws are timed too."""
    auto, policy = gymbal.AutoReset(env), gymbal.random_policy(env.spec, 0)
    now, moves, deadline = auto.reset(seed=0), list[int](), time.perf_counter() + seconds

    def step(_: None) -> None:
        nonlocal now
        now = auto.step(policy(now))

    while not moves or time.perf_counter() < deadline:
        moves.append(int(np.count_nonzero(now.acting)))
        step(None)
    return Runner(step, cycle([None]), statistics.fmean(moves))


def next_step_runner(env: Any, actions: Sequence[Tree], seconds: float = 0.3) -> Runner:
    """A runner for a reset vector env that spends a step on each restart. It counts those steps first."""
    feed, real, deadline = cycle(actions), list[int](), time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        _, _, terminated, truncated, _ = env.step(next(feed))
        real.append(int(np.count_nonzero(~(terminated | truncated))))
    return Runner(env.step, feed, statistics.fmean(real))


def measure_rates(
    runners: Mapping[str, Runner], rounds: int, seconds: float, tick: Callable[[], object] = lambda: None
) -> dict[str, list[float]]:
    """Each runner's transitions a second, in each round of about `seconds`."""
    steps = {name: _calibrate(runner, seconds) for name, runner in runners.items()}
    rates: dict[str, list[float]] = {name: [] for name in runners}
    for count in range(rounds):
        for name in reversed(list(runners)) if count % 2 else runners:
            rates[name].append(runners[name].transitions * steps[name] / runners[name].time(steps[name]))
        tick()
    return rates


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


def _calibrate(runner: Runner, seconds: float) -> int:
    runner.time(1)  # it may compile
    steps = 1
    while (elapsed := runner.time(steps)) < seconds / 4:
        steps *= 2
    return max(1, round(steps * seconds / elapsed))
