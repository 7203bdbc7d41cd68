"""What a learner gains: SB3 collects rollouts through `to_sb3`, and from its own DummyVecEnv."""

from contextlib import closing
from functools import partial
from itertools import cycle
from typing import Any

import gymnasium

import gymbal
from benchmarks.contest import Contest, report
from gymbal.cli.timing import Runner, measure_rates

_HORIZON = 32
# A rollout takes tens of milliseconds, so a round needs longer than the usual to hold enough of them.
_SECONDS = 0.5


def _collector(env: Any) -> Runner:
    """All of PPO's `learn` but the updates: the policy, the env, the buffer and the advantages."""
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", env, n_steps=_HORIZON, seed=0, device="cpu")
    _, callback = model._setup_learn(_HORIZON * env.num_envs)
    collect = partial(model.collect_rollouts, env, callback, model.rollout_buffer)
    return Runner(collect, cycle([_HORIZON]), _HORIZON * env.num_envs)


def main(rounds: int) -> None:
    from stable_baselines3.common.vec_env import DummyVecEnv

    with Contest(64) as contest:
        # The peer goes without Monitor and Gymnasium's checker, though `to_sb3` counts episodes and checks.
        bare = partial(gymnasium.make, "CartPole-v1", disable_env_checker=True)
        for source in ("CartPole-v1", "compiled:CartPole-v1"):
            envs = {
                "gymbal": gymbal.to_sb3(gymbal.make(source, contest.num_envs)),
                "SB3 Dummy": DummyVecEnv([bare] * contest.num_envs),
            }
            runners = {name: _collector(contest.enter_context(closing(env))) for name, env in envs.items()}
            report(f"SB3's PPO collects rollouts, 64 of {source}", measure_rates(runners, rounds, _SECONDS))
