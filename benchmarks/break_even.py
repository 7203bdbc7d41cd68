"""How much a batch's step must cost before two workers pay."""

import statistics
import time
from functools import partial
from typing import Any

from benchmarks.contest import SECONDS, Contest
from gymbal.cli.timing import measure_rates, ratio
from gymbal.testing import Counter


class Busy(Counter):
    """A simulator whose step keeps a core busy for `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(length=100)
        self.seconds = seconds

    def step(self, action: int) -> Any:
        deadline = time.perf_counter() + self.seconds
        while time.perf_counter() < deadline:
            pass
        self.actions.clear()
        return super().step(action)


def main(rounds: int) -> None:
    print("\nworkers=2 against workers=0, by the time of one step of 16 worlds with workers=0")
    for microseconds in (0, 3, 6, 12, 25, 50, 200):
        with Contest(16) as contest:
            source = partial(Busy, microseconds / 1e6)
            two, none = measure_rates(
                {str(w): contest.gymbal(source, w) for w in (2, 0)}, rounds, SECONDS
            ).values()
        print(f"  {16e6 / statistics.median(none):6,.0f} us: {ratio(two, none):.2f}x", flush=True)
