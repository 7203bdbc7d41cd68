"""Pong with the Atari preset in two workers, beside the two pools that preprocess in C++."""

from contextlib import closing

from benchmarks.contest import Contest, report
from gymbal.cli.timing import measure_rates, next_step_runner

WORLDS = 16
# A step takes milliseconds here, so a round needs longer than the usual to hold enough of them.
_SECONDS = 0.6
_STICKY = {"repeat_action_probability": 0.25}  # as in ALE/Pong-v5. Both pools leave it out by default.


def main(rounds: int) -> None:
    import gymnasium
    from ale_py.vector_env import AtariVectorEnv
    from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

    def preset() -> gymnasium.Env:
        bare = gymnasium.make("ALE/Pong-v5", frameskip=1, obs_type="grayscale", disable_env_checker=True)
        return FrameStackObservation(AtariPreprocessing(bare), 4)

    with Contest(WORLDS) as contest:
        runners = {"gymbal": contest.gymbal("atari:Pong-v5", workers=2)}
        runners |= contest.loops("atari:Pong-v5")
        peers = {
            "Gymnasium Sync": gymnasium.vector.SyncVectorEnv([preset] * WORLDS),
            "Gymnasium Async": gymnasium.vector.AsyncVectorEnv([preset] * WORLDS),
            "ALE's vector env, 2 threads": AtariVectorEnv("pong", WORLDS, num_threads=2, **_STICKY),
        }
        for name, env in peers.items():
            contest.enter_context(closing(env)).reset(seed=0)
            runners[name] = next_step_runner(env, contest.actions)
        runners["EnvPool, 2 threads"] = contest.envpool("Pong-v5", **_STICKY)
        rates = measure_rates(runners, rounds, _SECONDS)
        report(f"atari:Pong-v5, {WORLDS} worlds, workers=2", rates, ["Gymnasium Sync", "Gymnasium Async"])
