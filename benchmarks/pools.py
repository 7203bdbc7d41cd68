"""What gymbal's contract costs on top of EnvPool and of ALE's vector env."""

from contextlib import closing

from benchmarks.contest import Contest, report
from gymbal.cli.timing import measure_rates, next_step_runner

# A step takes milliseconds here, so a round needs longer than the usual to hold enough of them.
_SECONDS = 1.0


def main(rounds: int) -> None:
    from ale_py.vector_env import AtariVectorEnv

    with Contest(16) as contest:
        runners = {"gymbal": contest.gymbal("envpool:Pong-v5", num_threads=2)}
        runners["EnvPool, 2 threads"] = contest.envpool("Pong-v5")
        report("envpool:Pong-v5, 16 worlds", measure_rates(runners, rounds, _SECONDS))
    with Contest(16) as contest:
        runners = {"gymbal": contest.gymbal(AtariVectorEnv("pong", 16, num_threads=2))}
        alone = contest.enter_context(closing(AtariVectorEnv("pong", 16, num_threads=2)))
        alone.reset(seed=0)
        runners["ALE's vector env, 2 threads"] = next_step_runner(alone, contest.actions)
        report("ALE's vector env of Pong, 16 worlds", measure_rates(runners, rounds, _SECONDS))
