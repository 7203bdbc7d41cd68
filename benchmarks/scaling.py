"""Time and memory for each world as a batch grows, and memory as a run goes on."""

import statistics
import tracemalloc

import psutil

from benchmarks.contest import SECONDS, Contest
from gymbal.cli.timing import measure_rates

MIB = 2**20


def main(rounds: int) -> None:
    print("\nFor each world, at 4,096 and 40,960 worlds")
    for source in ("compiled:CartPole-v1", "compiled:MountainCar-v0", "CartPole-v1"):
        with Contest(4096) as small, Contest(40960) as large:
            rates = measure_rates(
                {"small": small.gymbal(source), "large": large.gymbal(source)}, rounds, SECONDS
            )
        times = " and ".join(f"{1e9 / statistics.median(each):,.1f}" for each in rates.values())
        sizes = " and ".join(f"{_bytes_each(source, num_envs):,.0f}" for num_envs in (4096, 40960))
        print(f"  {source}: {times} ns a step, {sizes} bytes", flush=True)
    print("\nGrowth of resident memory, with any workers, over a million calls of step")
    for source, num_envs, workers in (
        ("compiled:CartPole-v1", 64, 0),
        ("CartPole-v1", 2, 0),
        ("CartPole-v1", 2, 2),
    ):
        with Contest(num_envs) as contest:
            runner = contest.gymbal(source, workers)
            runner.time(5000)
            before = _resident()
            runner.time(1_000_000)
            print(f"  {source}, workers={workers}: {(_resident() - before) / MIB:+.2f} MiB", flush=True)


def _bytes_each(source: str, num_envs: int) -> float:
    """The peak of what Python and NumPy allocate."""
    tracemalloc.start()
    with Contest(num_envs) as contest:
        runner = contest.gymbal(source)
        runner.actions = iter([next(runner.actions)] * 3)  # or the drawn actions would count
        tracemalloc.reset_peak()
        runner.time(3)
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / num_envs


def _resident() -> int:
    process = psutil.Process()
    return sum(each.memory_info().rss for each in (process, *process.children()))
