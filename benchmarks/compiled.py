"""The compiled simulators, beside natively batched ones."""

from benchmarks.contest import SECONDS, Contest, report
from gymbal.cli.race import race


def main(rounds: int) -> None:
    for num_envs in (64, 4096):
        with Contest(num_envs) as contest:
            runners = {"gymbal": contest.gymbal("compiled:CartPole-v1")}
            runners["Gymnasium's NumPy CartPole"] = contest.gymnasium("CartPole-v1", "vector_entry_point")
            report(f"compiled:CartPole-v1, {num_envs:,} worlds", race(runners, rounds, SECONDS))
    with Contest(4096) as contest:
        runners = {"gymbal": contest.gymbal("compiled:MountainCar-v0")}
        runners["EnvPool, 2 threads"] = contest.envpool("MountainCar-v0")
        report("compiled:MountainCar-v0, 4,096 worlds", race(runners, rounds, SECONDS))
