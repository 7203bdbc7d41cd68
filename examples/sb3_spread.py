"""One PPO policy, shared by the three agents of simple_spread, learns to cover the landmarks.

It needs the extras `sb3` and `pettingzoo`.

python examples/sb3_spread.py [SEED]
"""

import sys

import numpy as np
import torch
from stable_baselines3 import PPO

import gymbal
from gymbal import transforms as T

TASK, WORLDS, GAMMA = "pettingzoo:mpe/simple_spread-v4", 32, 0.9


def main(seed: int = 0, steps: int = 150_000, episodes: int = 200) -> float:
    """Train for `steps`, counting those of all agents, and give an agent's mean return."""
    torch.set_num_threads(1)
    pipeline = [T.RunningNormalize("observation"), T.NormalizeReward(GAMMA)]
    with gymbal.Transformed(gymbal.make(TASK, WORLDS), pipeline, learn=True) as env:
        # Each agent is one of SB3's envs. An episode ends by its time limit, so PPO bootstraps through it.
        settings = {"n_steps": 50, "batch_size": 600, "n_epochs": 6, "learning_rate": 2e-3, "gamma": GAMMA}
        model = PPO("MlpPolicy", gymbal.to_sb3(env), gae_lambda=0.8, seed=seed, device="cpu", **settings)
        model.learn(steps)

        def trained(step: gymbal.Step) -> np.ndarray:
            return model.predict(step.observation, deterministic=True)[0]

        score, random = (
            float(gymbal.evaluate(env, policy, episodes, seed=seed + 1000).returns.mean())
            for policy in (trained, gymbal.random_policy(env.spec, seed))
        )
    print(
        f"an agent's mean return in {episodes} episodes of simple_spread: {score:.1f} (random: {random:.1f})"
    )
    return score


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
