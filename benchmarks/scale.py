"""python -m benchmarks.scale: both engines with many workers, and first-ready stepping."""

import statistics
import time
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from gymnasium import Env, spaces

import gymbal
from benchmarks.contest import report
from examples.loopback import local_ray
from gymbal.cli.timing import Runner, measure_rates, ratio

SECONDS = 0.5
WORLDS = (8, 32)


class Sleeper(Env):
    """It sleeps through its step, so that two cores can stand in for many. One step in 20 takes `rarely`."""

    action_space = spaces.Discrete(2)

    def __init__(self, seconds: float = 0, rarely: float | None = None, size: int = 16) -> None:
        self.seconds, self.rarely = seconds, seconds if rarely is None else rarely
        self.observation_space, self.view = spaces.Box(0, 255, (size,), np.uint8), np.zeros(size, np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.steps = 0
        return self.view, {}

    def step(self, action: int) -> Any:
        if self.seconds:
            self.spend(self.rarely if self.np_random.random() < 1 / 20 else self.seconds)
        self.steps += 1
        return self.view, 1.0, self.steps == 100, False, {}

    def spend(self, seconds: float) -> None:
        time.sleep(seconds)


class Spinner(Sleeper):
    """A simulator that spends its step on a core, not asleep."""

    def spend(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            pass


class Arrivals(Runner):
    """A runner that counts the transitions that have arrived, and not calls."""

    transitions = 1

    def __init__(self, stack: ExitStack, source: Any, num_envs: int, **options: Any) -> None:
        self.env = stack.enter_context(gymbal.AutoReset(gymbal.make(source, num_envs, **options)))
        self.env.reset(seed=0)
        self.calls, self.cpu = 0, 0.0

    def time(self, steps: int) -> float:
        actions, arrived = np.zeros(self.env.spec.rows, np.int64), 0
        began, cpu = time.perf_counter(), time.process_time()
        while arrived < steps:
            arrived += int(np.count_nonzero(self.env.step(actions).valid))
            self.calls += 1
        self.cpu += time.process_time() - cpu
        return (time.perf_counter() - began) * steps / arrived


class SleepingActor:
    """A bare Ray actor that sleeps."""

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


def bare_actors(stack: ExitStack, worlds: int, count: int = 8) -> Runner:
    """The ceiling on Ray: actors that only sleep as long as one of eight workers would, without gymbal."""
    import ray

    actors = [ray.remote(enable_task_events=False)(SleepingActor).remote() for _ in range(count)]
    for actor in actors:
        stack.callback(ray.kill, actor)
    seconds = repeat(0.005 * worlds / 8)
    return Runner(lambda each: ray.get([actor.sleep.remote(each) for actor in actors]), seconds, worlds)


def many_workers(engine: str, rounds: int) -> None:
    for worlds in WORLDS:
        with ExitStack() as stack:
            run = partial(Arrivals, stack, partial(Sleeper, 0.005), worlds, engine=engine)
            runners: dict[str, Runner] = {"8": run(workers=8), "one worker": run(workers=1)}
            if engine == "ray":
                runners["8 bare actors"] = bare_actors(stack, worlds)
            rates = measure_rates(runners, rounds, SECONDS)
        report(f"{engine}: 8 workers, {worlds} worlds that sleep 5 ms", rates)


def actors_of_processes(rounds: int) -> None:
    with ExitStack() as stack:
        run = partial(Arrivals, stack, partial(Sleeper, 0.005), 8, engine="ray")
        runners: dict[str, Runner] = {
            "2 x 4": run(workers=2, processes_per_actor=4),
            "one worker": run(workers=1),
            "2 bare actors": bare_actors(stack, 8, count=2),
        }
        rates = measure_rates(runners, rounds, SECONDS)
    report("ray: 2 actors of 4 processes, 8 worlds that sleep 5 ms", rates)


def first_ready(engine: str, rounds: int) -> None:
    for worlds in WORLDS:
        with ExitStack() as stack:
            run = partial(Arrivals, stack, partial(Sleeper, 0.001, 0.03), worlds, engine=engine, workers=8)
            rates = measure_rates({"4": run(wait_for=4), "lockstep": run()}, rounds, SECONDS)
        report(f"{engine}: wait_for=4 of 8 workers, {worlds} worlds that sleep 1 ms, or rarely 30", rates)


def call_cost(engine: str, rounds: int) -> None:
    print(f"\n{engine}: one call, with a world that does nothing in each worker")
    for workers, size in (1, 16), (2, 16), (8, 16), (1, 10**6):
        with ExitStack() as stack:
            runner = Arrivals(stack, partial(Sleeper, size=size), workers, engine=engine, workers=workers)
            wall = workers / statistics.median(measure_rates({"": runner}, rounds, SECONDS / 2)[""])
        print(
            f"  workers={workers}, {size:,} bytes each: {wall * 1e6:,.0f} us, "
            f"and {runner.cpu / runner.calls * 1e6:,.0f} us of the caller's CPU",
            flush=True,
        )


def break_even(rounds: int) -> None:
    print("\nray: workers=2 against workers=0, by the time of one step of 16 busy worlds with workers=0")
    for milliseconds in (1, 2, 4, 8, 16, 64):
        with ExitStack() as stack:
            run = partial(Arrivals, stack, partial(Spinner, milliseconds / 16e3), 16)
            two, none = measure_rates(
                {"2": run(engine="ray", workers=2), "0": run()}, rounds, SECONDS / 2
            ).values()
        print(f"  {16e3 / statistics.median(none):5.1f} ms: {ratio(two, none):.2f}x", flush=True)


def main(rounds: int = 15) -> None:
    parts = many_workers, first_ready, call_cost
    for part in parts:
        part("process", rounds)
    with local_ray():
        for part in parts:
            part("ray", rounds)
        actors_of_processes(rounds)
        break_even(rounds)


if __name__ == "__main__":
    main()
