"""Gymnasium's own simulators, in this process and in two workers."""

from benchmarks.contest import SECONDS, Contest, report
from gymbal.cli.timing import Runner, measure_rates


def _serial_peers(contest: Contest, env_id: str) -> dict[str, Runner]:
    return {"Gymnasium Sync": contest.gymnasium(env_id, "sync"), "SB3 Dummy": contest.sb3(env_id, False)}


def serial(rounds: int) -> None:
    with Contest(64) as contest:
        ours, peers = contest.gymbal("CartPole-v1"), _serial_peers(contest, "CartPole-v1")
        report(
            "CartPole-v1, 64 worlds, workers=0",
            measure_rates({"gymbal": ours, **peers}, rounds, SECONDS),
            list(peers),
        )


def workers(rounds: int) -> None:
    for env_id, num_envs in (("CartPole-v1", 64), ("HalfCheetah-v5", 16)):
        with Contest(num_envs) as contest:
            ours = {"gymbal": contest.gymbal(env_id, workers=2)} | contest.loops(env_id)
            peers = _serial_peers(contest, env_id)
            peers |= {
                "Gymnasium Async": contest.gymnasium(env_id, "async"),
                "SB3 Subproc": contest.sb3(env_id, True),
            }
            native = {"EnvPool, 2 threads": contest.envpool(env_id)}  # its own simulator, in C++
            report(
                f"{env_id}, {num_envs} worlds, workers=2",
                measure_rates(ours | peers | native, rounds, SECONDS),
                list(peers),
            )
