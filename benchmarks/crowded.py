"""Two workers that do not have the cores to themselves."""

from typing import Any

import gymbal
from benchmarks.contest import SECONDS, Contest, report
from gymbal.cli.timing import gymbal_runner, measure_rates


def _spin(pipe: Any) -> None:
    pipe.send(None)
    while True:
        pass


def _second_pool(pipe: Any) -> None:
    runner, _ = gymbal_runner(gymbal.make("CartPole-v1", 64, workers=2))
    pipe.send(None)
    while True:
        runner.time(1000)


def main(rounds: int) -> None:
    for name, neighbour in {"a busy process": _spin, "a second pool": _second_pool}.items():
        for env_id, num_envs in (("CartPole-v1", 64), ("HalfCheetah-v5", 16)):
            with Contest(num_envs) as contest:
                contest.serve(neighbour).recv()
                runners = {"gymbal": contest.gymbal(env_id, workers=2)}
                runners["Gymnasium Sync"] = contest.gymnasium(env_id, "sync")
                runners["Gymnasium Async"] = contest.gymnasium(env_id, "async")
                report(
                    f"{env_id}, {num_envs} worlds, workers=2, beside {name}",
                    measure_rates(runners, rounds, SECONDS),
                )
