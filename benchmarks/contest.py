"""The runners of gymbal and its peers, and how a result is printed and kept."""

import json
import mmap
import multiprocessing
import os
import statistics
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import gymnasium

import gymbal
from gymbal.cli.timing import Runner, gymbal_runner, next_step_runner, ratio

SECONDS = 0.2
Rates = dict[str, list[float]]
RESULTS = Path("out/bench.json")
"""title -> peer -> the latest paired ratios, for the chart."""
FASTEST = "the fastest peer on the same simulator"


class Contest(ExitStack):
    """Builds runners of `num_envs` worlds, which share their actions, and closes them."""

    def __init__(self, num_envs: int) -> None:
        super().__init__()
        self.num_envs = num_envs
        self.actions: list[Any] = []

    def gymbal(self, source: Any, workers: int = 0, **settings: Any) -> Runner:
        runner, self.actions = gymbal_runner(
            self.enter_context(gymbal.make(source, self.num_envs, env_kwargs=settings, workers=workers))
        )
        return runner

    def gymnasium(self, env_id: str, mode: str) -> Runner:
        unchecked = {} if mode == "vector_entry_point" else {"disable_env_checker": True}
        env = self.enter_context(closing(gymnasium.make_vec(env_id, self.num_envs, mode, **unchecked)))
        env.reset(seed=0)
        return next_step_runner(env, self.actions)

    def sb3(self, env_id: str, in_processes: bool) -> Runner:
        from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

        makers = [partial(gymnasium.make, env_id, disable_env_checker=True)] * self.num_envs
        env = self.enter_context(
            closing(SubprocVecEnv(makers, "fork") if in_processes else DummyVecEnv(makers))
        )
        env.reset()
        return Runner(env.step, cycle(self.actions), self.num_envs)

    def envpool(self, env_id: str, **settings: Any) -> Runner:
        import envpool

        env = self.enter_context(
            closing(envpool.make_gymnasium(env_id, num_envs=self.num_envs, num_threads=2, **settings))
        )
        env.reset()
        return next_step_runner(env, [_for_envpool(each) for each in self.actions], seconds=1.5)

    def loops(self, env_id: str) -> dict[str, Runner]:
        """The ceilings for two workers: two processes that step half of the worlds each, and send nothing.

        Free loops never wait. Loops in step wait for each other after every step, as a batch must.
        """
        runners: dict[str, Runner] = {}
        for name, counts in (
            ("two free loops", None),
            ("two loops in step", memoryview(mmap.mmap(-1, 16)).cast("q")),
        ):
            pipes = [self.serve(partial(_loop, env_id, self.num_envs // 2, counts, i)) for i in range(2)]
            runners[name] = _Loops(pipes, self.num_envs)
        return runners

    def serve(self, function: Callable[[Any], None]) -> Any:
        """Run `function(pipe)` in a process until the contest ends, and return the pipe's other end."""
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=function, args=(theirs,), daemon=True)
        process.start()
        self.callback(process.join)
        self.callback(process.terminate)
        return ours


def _for_envpool(actions: Any) -> Any:
    return actions.astype("float64" if actions.dtype.kind == "f" else "int32")


class _Loops(Runner):
    def __init__(self, pipes: list[Any], transitions: int) -> None:
        self._pipes, self.transitions = pipes, transitions

    def time(self, steps: int) -> float:
        for pipe in self._pipes:
            pipe.send(steps)
        return statistics.harmonic_mean([pipe.recv() for pipe in self._pipes])


def _loop(env_id: str, num_envs: int, counts: Any, index: int, pipe: Any) -> None:
    runner, _ = gymbal_runner(gymbal.make(env_id, num_envs))
    step = runner.step

    def step_and_wait(actions: Any) -> None:
        step(actions)
        counts[index] += 1
        while counts[1 - index] < counts[index]:
            os.sched_yield()

    runner.step = step if counts is None else step_and_wait
    while True:
        pipe.send(runner.time(pipe.recv()))


def report(title: str, rates: Rates, peers: list[str] | None = None) -> None:
    """The first of `rates` beside each other one, and beside the fastest of `peers`."""
    (_, ours), *others = rates.items()
    print(f"\n{title}: {statistics.median(ours):,.0f} steps a second")
    kept = {}
    for name, theirs in others:
        kept[name] = paired = sorted(one / other for one, other in zip(ours, theirs, strict=True))
        middle = f"middle half {paired[len(paired) // 4]:.2f} to {paired[-1 - len(paired) // 4]:.2f}"
        print(f"  {ratio(ours, theirs):8.2f}x {name} ({statistics.median(theirs):,.0f}; {middle})")
    if peers:
        kept[FASTEST] = min(map(kept.get, peers), key=statistics.median)
        print(f"  {statistics.median(kept[FASTEST]):8.2f}x {FASTEST}", flush=True)
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(read_results() | {title: kept}))


def read_results() -> dict[str, Rates]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
