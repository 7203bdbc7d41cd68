"""A robot of your own learns to run, with a mass and a floor that change in each episode.

It needs the extras `mujoco` and `rsl-rl`, and logs to out/crawler.

python examples/crawler.py [SEED]
"""

import sys
from pathlib import Path

import mujoco
import numpy as np
import torch
from gymnasium import spaces
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import gymbal
from gymbal import transforms as T
from gymbal.compiled import Simulator

WORLDS = 256
MODEL = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("crawler.xml")))
TORSO, FLOOR = MODEL.body("torso").id, MODEL.geom("floor").id
MASS, INERTIA = MODEL.body_mass[TORSO], MODEL.body_inertia[TORSO]


def reset(world):
    load = world.uniform(0.5, 1.5)
    world.model.body_mass[TORSO] = load * MASS
    for axis in range(3):
        world.model.body_inertia[TORSO, axis] = load * INERTIA[axis]
    world.model.geom_friction[FLOOR, 0] = world.uniform(0.5, 1.2)
    for leg in range(4):
        world.data.qpos[7 + leg] = world.uniform(-0.2, 0.2)


def step(world, action):
    for leg in range(4):
        world.data.ctrl[leg] = action[leg]
    before = world.data.qpos[0]
    world.simulate(4)
    is_upside_down = world.data.xmat[TORSO, 8] < 0.0
    return world.data.qpos[0] - before, is_upside_down  # so a return is the metres gained


def observe(world, out):
    for leg in range(4):
        out[leg], out[4 + leg] = world.data.qpos[7 + leg], world.data.qvel[6 + leg]
    for index, reading in enumerate(world.data.sensordata):
        out[8 + index] = reading


CRAWLER = Simulator(
    model=MODEL,
    model_fields=["body_mass", "body_inertia", "geom_friction"],
    observation_space=spaces.Box(-np.inf, np.inf, (8 + MODEL.nsensordata,)),
    action_space=spaces.Box(-1.0, 1.0, (4,)),
    reset=reset,
    step=step,
    observe=observe,
    max_episode_steps=250,
    camera="side",
    render_fps=25,
)


def main(seed: int = 0, iterations: int = 150, episodes: int = 100) -> float:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    network = {"class_name": "MLPModel", "hidden_dims": [64, 64], "obs_normalization": True}
    config = {
        "num_steps_per_env": 24,
        "save_interval": iterations,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", "gamma": 0.97, "entropy_coef": 0.0},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 0.5}},
        "critic": network,
    }
    pipeline = gymbal.Pipeline([T.Clip("action"), T.Scale("reward", 5.0)])
    with gymbal.Transformed(gymbal.make(CRAWLER, WORLDS), pipeline) as worlds:
        runner = OnPolicyRunner(gymbal.to_rsl_rl(worlds, seed=seed), config, f"out/crawler/{seed}")
        runner.learn(iterations, init_at_random_ep_len=True)
    actor = runner.get_inference_policy()

    def trained(step: gymbal.Step) -> torch.Tensor:
        return actor(TensorDict(policy=step.observation))

    with gymbal.ToTorch(gymbal.Transformed(gymbal.make(CRAWLER, episodes), pipeline)) as test:
        score, chance = (
            float(gymbal.evaluate(test, policy, episodes, seed=seed + 1).returns.mean())
            for policy in (trained, gymbal.random_policy(test.spec, seed))
        )
    print(f"metres in 10 seconds, mean of {episodes} episodes: {score:.1f}; random: {chance:.1f}")
    return score


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
