"""rsl-rl's PPO on 256 compiled Pendulums. It needs the extra `rsl-rl`, and logs to out/rsl_rl_ppo.

python examples/rsl_rl_ppo.py [SEED]
"""

import sys

import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import gymbal
from gymbal import transforms as T

TASK, WORLDS = "compiled:Pendulum-v1", 256


def main(seed: int = 0, iterations: int = 80, episodes: int = 100) -> float:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    network = {"class_name": "MLPModel", "hidden_dims": [64, 64], "obs_normalization": True}
    config = {
        "num_steps_per_env": 24,
        "save_interval": iterations,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": "PPO", "gamma": 0.95, "entropy_coef": 0.0},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
    }
    # rsl-rl does not bound its actions. It logs the scaled reward, and as Episode/return the raw one.
    pipeline = gymbal.Pipeline([T.Clip("action"), T.Scale("reward", 0.1)])
    with gymbal.Transformed(gymbal.make(TASK, WORLDS), pipeline) as worlds:
        runner = OnPolicyRunner(gymbal.to_rsl_rl(worlds, seed=seed), config, f"out/rsl_rl_ppo/{seed}")
        runner.learn(iterations, init_at_random_ep_len=True)
    actor = runner.get_inference_policy()

    def trained(step: gymbal.Step) -> torch.Tensor:
        return actor(TensorDict(policy=step.observation))

    with gymbal.ToTorch(gymbal.Transformed(gymbal.make(TASK, episodes), pipeline)) as test:
        score, chance = (
            float(gymbal.evaluate(test, policy, episodes, seed=seed + 1).returns.mean())
            for policy in (trained, gymbal.random_policy(test.spec, seed))
        )
    print(f"mean return of {episodes} episodes: {score:.1f}; random: {chance:.1f}")
    return score


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
