"""What gymbal's contract costs on top of EnvPool."""

from benchmarks.contest import Contest, report
from gymbal.cli.race import race

# A step takes milliseconds here, so a round needs longer than the usual to hold enough of them.
_SECONDS = 1.0


def main(rounds: int) -> None:
    with Contest(16) as contest:
        runners = {"gymbal": contest.gymbal("envpool:Pong-v5", num_threads=2)}
        runners["EnvPool, 2 threads"] = contest.envpool("Pong-v5")
        report("envpool:Pong-v5, 16 worlds", race(runners, rounds, _SECONDS))
