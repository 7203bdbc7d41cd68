"""RLlib's PPO on Flatland, with one policy for all trains. Ray stays on this machine.

It needs the extras `rllib` and `flatland`.

python examples/rllib_flatland.py [SEED]
"""

import sys
import warnings
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Discrete

import gymbal
from gymbal import transforms as T

if __package__:
    from examples.loopback import local_ray
else:
    from loopback import local_ray

MAP = {"size": 25, "trains": 3, "cities": 2, "depth": 1}


class Progress(gymbal.Wrapper):
    """Penalises each step that brings a train no closer. Flatland's own reward stays `raw_reward`.

    The choices are left, forward and right. With "stop" and "do nothing", some runs learn to stand still.
    """

    def __init__(self, env: gymbal.Env) -> None:
        super().__init__(env)
        self.spec = replace(env.spec, action_space=Discrete(3), agent_action_spaces=None)

    def reset(self, **arguments) -> gymbal.Step:
        step = self.env.reset(**arguments)
        self.distance = distance(step)
        return step

    def step(self, actions, **arguments) -> gymbal.Step:
        step = self.env.step(actions + 1, **arguments)
        gain, self.distance = self.distance - distance(step), distance(step)
        return replace(step, reward=step.valid * (gain - 1).clip(-4, 0) / 2)


def distance(step: gymbal.Step) -> np.ndarray:
    """The cells from each train to its target, or 1,000 where no way leads there."""
    return step.observation["distance"][:, 0].clip(0, 1000).astype(np.float32)


def railway(num_envs: int) -> gymbal.Env:
    env = gymbal.make("flatland:sparse", num_envs, env_kwargs=MAP)
    return gymbal.Transformed(Progress(env), T.tree_pipeline(memory=1))


def train(seed: int, iterations: int = 12, batch: int = 500) -> torch.nn.Module:
    """Ray must be running. `batch` counts the steps of worlds."""
    from ray.rllib.algorithms.ppo import PPOConfig

    algorithm = (
        PPOConfig()
        .environment(gymbal.to_rllib(railway))
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8)
        .multi_agent(policies={"train"}, policy_mapping_fn=lambda *_, **__: "train")
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .training(train_batch_size_per_learner=batch, minibatch_size=batch // 4, num_epochs=10)
        .training(lr=3e-3, gamma=0.8, lambda_=0.5, use_kl_loss=False)
        .debugging(seed=seed)
        .build_algo()
    )
    try:
        for _ in range(iterations):
            algorithm.train()
        return algorithm.get_module("train")
    finally:
        algorithm.stop()


def compare(module: torch.nn.Module, seed: int, episodes: int = 48) -> list[gymbal.Report]:
    """The trained policy and a random one, on the same new maps."""

    @torch.no_grad()
    def trained(step: gymbal.Step) -> np.ndarray:
        logits = module.forward_inference({"obs": torch.as_tensor(step.observation)})["action_dist_inputs"]
        return logits.argmax(dim=1).numpy()

    with railway(4) as env:
        policies = trained, gymbal.random_policy(env.spec, seed)
        return [gymbal.evaluate(env, policy, episodes, seed=1000 + seed) for policy in policies]


def main(seed: int = 0) -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="flatland")  # on so small a map, it often moves a city
    with local_ray(num_cpus=1):
        module = train(seed)
    for name, report in zip(["PPO", "random"], compare(module, seed), strict=True):
        arrived, mean = report.success_at_end.mean(), report.returns.mean()
        print(f"{name}: {arrived:.0%} of trains arrive, and their mean return is {mean:.1f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
