"""SB3's PPO swings a pendulum up. Its pipeline learns alongside, and is saved, reloaded and evaluated.

It needs the extra `sb3`.

python examples/sb3_pipeline.py [SEED]
"""

import sys
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO

import gymbal
from gymbal import transforms as T

WORLDS, GAMMA, FOLDER = 16, 0.97, Path("out/sb3_pipeline")


def train(seed: int, steps: int) -> None:
    pipeline = gymbal.Pipeline(
        [T.RunningNormalize("observation"), T.NormalizeReward(GAMMA), T.Rescale("action")]
    )
    with gymbal.Transformed(gymbal.make("compiled:Pendulum-v1", WORLDS), pipeline, learn=True) as env:
        settings = {"n_steps": 200, "batch_size": 200, "learning_rate": 2e-3, "gamma": GAMMA}
        settings |= {"gae_lambda": 0.8, "ent_coef": 0.005}
        model = PPO("MlpPolicy", gymbal.to_sb3(env), seed=seed, device="cpu", **settings)
        model.learn(steps)
    FOLDER.mkdir(parents=True, exist_ok=True)
    model.save(FOLDER / "model.zip")
    pipeline.save(FOLDER / "pipeline.safetensors")  # the weights are of no use without it


def main(seed: int = 0, steps: int = 120_000, episodes: int = 100) -> float:
    torch.set_num_threads(1)
    train(seed, steps)
    model = PPO.load(FOLDER / "model.zip", device="cpu")
    pipeline = gymbal.Pipeline.load(FOLDER / "pipeline.safetensors")

    def trained(step: gymbal.Step) -> np.ndarray:
        return model.predict(step.observation, deterministic=True)[0]

    # The loaded pipeline stays as it was saved, and the returns are raw.
    with gymbal.Transformed(gymbal.make("Pendulum-v1", min(episodes, 20)), pipeline) as env:
        score, random = (
            float(gymbal.evaluate(env, policy, episodes, seed=seed + 1000).returns.mean())
            for policy in (trained, gymbal.random_policy(env.spec, seed))
        )
    print(
        f"mean return of {episodes} episodes in Gymnasium's Pendulum-v1: {score:.0f} (random: {random:.0f})"
    )
    return score


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
