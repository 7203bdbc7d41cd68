"""DI-engine's DQN reaches the flag on MountainCar. It needs the extra `ding`.

python examples/ding_mountain_car.py [SEED]
"""

import sys

import numpy as np
import torch
from ding.entry import serial_pipeline
from easydict import EasyDict

import gymbal
from gymbal import transforms as T


def cars(num_envs: int) -> gymbal.Env:
    """Repeated actions let random play reach the flag. Rescale enlarges the speed, which is below 0.07."""
    env = gymbal.ActionRepeat(gymbal.make("compiled:MountainCar-v0", num_envs), 8)
    return gymbal.Transformed(env, [T.Rescale("observation"), T.Scale("reward", 1 / 80)])


def main(seed: int = 0, steps: int = 30_000, episodes: int = 100) -> tuple[float, float]:
    torch.set_num_threads(1)
    gymbal.to_ding(cars, name="cars")
    config = {
        "exp_name": f"out/ding_mountain_car_{seed}",
        "env": {
            "collector_env_num": 16,
            "evaluator_env_num": 20,
            "n_evaluator_episode": 20,
            "stop_value": -115,
        },
        "policy": {
            "model": {"obs_shape": 2, "action_shape": 3, "encoder_hidden_size_list": [64, 64]},
            "nstep": 3,
            "discount_factor": 0.98,
            "collect": {"n_sample": 96},
            "learn": {
                "update_per_collect": 12,
                "batch_size": 64,
                "learning_rate": 2e-3,
                "target_update_freq": 50,
            },
            "eval": {"evaluator": {"eval_freq": 200}},
            "other": {"eps": {"type": "linear", "start": 1.0, "end": 0.05, "decay": steps // 3}},
        },
    }
    # The same name as the type of env manager gives the collector and the evaluator a batch each.
    names = {"env": "cars", "env_manager": "cars", "policy": "dqn", "replay_buffer": "naive"}
    types = {part: {"type": name} for part, name in names.items()}
    policy = serial_pipeline((EasyDict(config), EasyDict(types)), seed=seed, max_env_step=steps).eval_mode

    def greedy(step: gymbal.Step) -> np.ndarray:
        chosen = policy.forward(dict(enumerate(torch.from_numpy(step.observation))))
        return np.array([each["action"].item() for each in chosen.values()])

    with cars(20) as env:
        trained, random = (
            gymbal.evaluate(env, each, episodes, seed=seed + 1000)
            for each in (greedy, gymbal.random_policy(env.spec, seed))
        )
    for name, report in (("DQN", trained), ("random", random)):
        score, share = report.returns.mean(), report.terminated.mean()
        print(f"{name}: return {score:.1f}, and the flag in {share:.0%} of {episodes} episodes")
    return float(trained.returns.mean()), float(random.returns.mean())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
