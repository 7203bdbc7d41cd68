"""What `on_error="restart"` costs, and a long run in which a worker is killed every second."""

import logging
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count

import numpy as np
import psutil

import gymbal
from benchmarks.contest import SECONDS, report
from gymbal.cli.timing import gymbal_runner, measure_rates

STEPS = 1_000_000


def cost(rounds: int) -> None:
    for source, num_envs, workers in (
        ("CartPole-v1", 64, 0),
        ("CartPole-v1", 64, 2),
        ("HalfCheetah-v5", 16, 2),
    ):
        with ExitStack() as stack:
            envs = {
                f'on_error="{mode}"': stack.enter_context(
                    gymbal.make(source, num_envs, workers=workers, on_error=mode)
                )
                for mode in ("restart", "raise")
            }
            rates = measure_rates(
                {name: gymbal_runner(env)[0] for name, env in envs.items()}, rounds, SECONDS
            )
        report(f"{source}, {num_envs} worlds, workers={workers}, with restarts", rates)


class _Warnings(logging.Handler):
    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += 1


def _kill_every_second(others: set[psutil.Process], stop: threading.Event, kills: list[int]) -> None:
    for turn in count():
        if stop.wait(1):
            return
        if workers := sorted(set(psutil.Process().children()) - others, key=lambda worker: worker.pid):
            with suppress(psutil.NoSuchProcess):
                workers[turn % len(workers)].kill()
                kills.append(turn)


def soak(_: int) -> None:
    """Count each episode and step from the transitions, and check that Monitor's totals agree."""
    me, stop, kills, warnings = psutil.Process(), threading.Event(), list[int](), _Warnings()
    others, descriptors = set(me.children()), me.num_fds()
    killer = threading.Thread(target=_kill_every_second, args=(others, stop, kills))
    logging.getLogger("gymbal").addHandler(warnings)
    monitor = gymbal.Monitor(
        gymbal.make("CartPole-v1", 16, workers=2, on_error="restart", max_restarts=10**6)
    )
    lengths, began = np.zeros(16, int), time.perf_counter()
    started = finished = crashed = steps = counted = lost = 0
    with gymbal.AutoReset(monitor) as env:
        policy, now = gymbal.random_policy(env.spec, 0), env.reset(seed=0)
        killer.start()
        try:
            while steps < STEPS:
                started += int(now.first.sum())
                now = env.step(policy(now))
                assert now.valid.all()
                cut = now.crashed
                whole = (now.terminated | now.truncated) & ~cut
                lengths += ~cut
                steps += int(now.reward.sum())
                finished, crashed = finished + int(whole.sum()), crashed + int(cut.sum())
                counted, lost = counted + int(lengths[whole].sum()), lost + int(lengths[cut].sum())
                lengths[whole | cut] = 0
        finally:
            stop.set()
            killer.join()
            logging.getLogger("gymbal").removeHandler(warnings)
    summary = monitor.summary()
    assert started + int(now.first.sum()) == finished + crashed + 16
    assert (summary["episodes"], summary["crashed"]) == (finished, crashed)
    assert round(summary["return_mean"] * finished) == counted == steps - lost - lengths.sum()
    assert set(me.children()) <= others
    assert me.num_fds() <= descriptors
    print(
        f"\nsoak: {steps:,} steps in {time.perf_counter() - began:.0f} s, {len(kills)} kills and "
        f"{warnings.count} restarts.\n"
        f"  episodes: {finished:,} finished, {crashed:,} crashed, 16 open, none missing"
    )
