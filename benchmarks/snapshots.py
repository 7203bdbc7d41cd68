"""What snapshots cost: in steps of the same batch, and in time and bytes as the worlds grow."""

import statistics
from collections.abc import Callable
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory

import gymbal
from benchmarks.contest import SECONDS
from gymbal.cli.timing import Runner, gymbal_runner, measure_rates, ratio

BRANCHES = 4096


def main(rounds: int) -> None:
    for source in ("compiled:CartPole-v1", "compiled:Pendulum-v1"):
        _branching(source, rounds)
    for workers in (0, 2):
        _hoppers(workers, rounds)
    for source in ("compiled:CartPole-v1", "CartPole-v1"):
        print(f"\n{source}: milliseconds, and the size of the file")
        for num_envs in (16, 256, 4096):
            _growth(source, num_envs, rounds)
    print("\nHopper-v5: milliseconds, and the size of the file")
    for num_envs in (16, 256):  # 4,096 models would take gigabytes
        _growth("Hopper-v5", num_envs, rounds)


def _branching(source: str, rounds: int) -> None:
    with gymbal.make(source) as one, gymbal.make(source, BRANCHES) as many:
        one.reset(seed=0)
        saved, worlds = one.snapshot(), [0] * BRANCHES
        calls = {
            "restore": lambda: many.restore(saved, worlds=worlds),
            "restore with a seed": lambda: many.restore(saved, worlds=worlds, seed=1),
            "snapshot and restore": lambda: many.restore(one.snapshot(), worlds=worlds),
        }
        with gymbal.make(source, BRANCHES) as stepped:
            _in_steps(f"{source}, one world into {BRANCHES:,}", stepped, calls, rounds)


def _hoppers(workers: int, rounds: int) -> None:
    with gymbal.make("Hopper-v5", 16, workers=workers) as env:
        saved = _played(env).snapshot()
        calls = {
            "snapshot": env.snapshot,
            "restore": lambda: env.restore(saved),
            "snapshot and restore": lambda: env.restore(env.snapshot()),
        }
        with gymbal.make("Hopper-v5", 16, workers=workers) as stepped:
            _in_steps(f"Hopper-v5, 16 worlds, workers={workers}", stepped, calls, rounds)


def _growth(source: str, num_envs: int, rounds: int) -> None:
    with gymbal.make(source, num_envs) as env, TemporaryDirectory() as folder:
        saved, path = _played(env).snapshot(), Path(folder) / "snapshot.safetensors"
        saved.save(path)
        calls = {
            "snapshot": env.snapshot,
            "restore": lambda: env.restore(saved),
            "save": lambda: saved.save(path),
            "load": lambda: gymbal.Snapshot.load(path),
        }
        rates = measure_rates(_runners(calls), min(rounds, 5), SECONDS / 4)
        times = ", ".join(f"{name} {1000 / statistics.median(each):,.2f}" for name, each in rates.items())
        size = path.stat().st_size
        print(f"  {num_envs:5,} worlds: {times}; {size:,} bytes, {size // num_envs:,} a world", flush=True)


def _in_steps(title: str, stepped: gymbal.Env, calls: dict[str, Callable[[], object]], rounds: int) -> None:
    """Print what each call costs, in steps of `stepped` under AutoReset."""
    step = gymbal_runner(stepped)[0]
    step.transitions = 1
    rates = measure_rates({"step": step, **_runners(calls)}, rounds, SECONDS)
    print(f"\n{title}: a step takes {1e6 / statistics.median(rates['step']):,.0f} microseconds")
    for name in calls:
        print(f"  {ratio(rates['step'], rates[name]):8.2f} steps for {name}", flush=True)


def _runners(calls: dict[str, Callable[[], object]]) -> dict[str, Runner]:
    return {name: Runner(lambda call: call(), repeat(call), 1) for name, call in calls.items()}


def _played(env: gymbal.Env) -> gymbal.Env:
    gymbal_runner(env)[0].time(10)
    return env
