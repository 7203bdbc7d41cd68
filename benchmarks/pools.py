"""What gymbal's contract costs on top of EnvPool."""

from contextlib import closing

import gymbal
from benchmarks.contest import Contest, report
from gymbal.cli.race import gymbal_runner, next_step_runner, race

# A step takes milliseconds here, so a round needs longer than the usual to hold enough of them.
_SECONDS = 1.0


def main(rounds: int) -> None:
    import envpool

    with Contest(16) as contest:
        env = contest.enter_context(gymbal.make("envpool:Pong-v5", 16, env_kwargs={"num_threads": 2}))
        pool = contest.enter_context(closing(envpool.make_gymnasium("Pong-v5", num_envs=16, num_threads=2)))
        ours, actions = gymbal_runner(env)
        pool.reset()
        theirs = next_step_runner(pool, [each.astype("int32") for each in actions], seconds=1.5)
        runners = {"gymbal": ours, "EnvPool, 2 threads": theirs}
        report("envpool:Pong-v5, 16 worlds", race(runners, rounds, _SECONDS))
