"""skrl's PPO on compiled CartPoles, through Gymnasium's vector API. It needs skrl.

python examples/skrl_cart_pole.py [SEED]
"""

import sys

import torch
from skrl.agents.torch.ppo import PPO, PPO_CFG
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from skrl.utils.model_instantiators.torch import categorical_model, deterministic_model

import gymbal

TASK, WORLDS, HORIZON = "compiled:CartPole-v1", 64, 32


def train(env: gymbal.Env, seed: int, steps: int) -> PPO:
    set_seed(seed)  # skrl gives it to `reset` too
    # In next-step mode, skrl would store each restart as a transition.
    envs = wrap_env(gymbal.to_gymnasium(env, "same_step"), verbose=False)
    spaces = {"observation_space": envs.observation_space, "action_space": envs.action_space}
    network = [{"name": "net", "input": "OBSERVATIONS", "layers": [64, 64], "activations": "tanh"}]
    models = {
        "policy": categorical_model(**spaces, device=envs.device, network=network, output="ACTIONS"),
        "value": deterministic_model(**spaces, device=envs.device, network=network, output="ONE"),
    }
    settings = PPO_CFG(rollouts=HORIZON, learning_epochs=8, mini_batches=4, discount_factor=0.98)
    settings.value_clip = 0
    settings.experiment.directory = "out/skrl"
    settings.experiment.write_interval = settings.experiment.checkpoint_interval = 0
    memory = RandomMemory(memory_size=HORIZON, num_envs=envs.num_envs, device=envs.device)
    agent = PPO(models=models, memory=memory, cfg=settings, device=envs.device, **spaces)
    run = {
        "timesteps": steps,
        "headless": True,
        "disable_progressbar": True,
        "close_environment_at_exit": False,
    }
    SequentialTrainer(env=envs, agents=agent, cfg=run).train()
    return agent


def main(seed: int = 0, steps: int = 1600) -> float:
    torch.set_num_threads(1)
    with gymbal.make(TASK, WORLDS) as env:
        agent = train(env, seed, steps)

        @torch.no_grad()
        def greedy(step: gymbal.Step):
            inputs = {"observations": torch.as_tensor(step.observation, device=agent.device)}
            return agent.policy.compute(inputs, role="policy")[0].argmax(dim=1).cpu().numpy()

        score, chance = (
            gymbal.evaluate(env, policy, WORLDS, seed=1000 + seed).returns.mean()
            for policy in (greedy, gymbal.random_policy(env.spec, seed))
        )
    print(f"mean return: {score:.1f}, and {chance:.1f} at random")
    return score


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
