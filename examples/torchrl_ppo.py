"""TorchRL's PPO on 64 compiled CartPoles. It needs the extra `torchrl`.

python examples/torchrl_ppo.py [SEED]
"""

import sys

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import gymbal
from gymbal import transforms as T

WORLDS, HORIZON, EPOCHS, MINIBATCH, LEARNING_RATE = 64, 64, 4, 512, 3e-3


def main(seed: int = 0, updates: int = 40) -> float:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    worlds = gymbal.Transformed(gymbal.make("compiled:CartPole-v1", WORLDS), T.Scale("reward", 0.1))
    env = gymbal.to_torchrl(worlds)
    env.set_seed(seed)

    logits = MLP(worlds.spec.observation_size, worlds.spec.action_size, num_cells=[64, 64])
    actor = ProbabilisticActor(
        TensorDictModule(logits, ["observation"], ["logits"]),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = ValueOperator(MLP(worlds.spec.observation_size, 1, num_cells=[64, 64]))
    advantage, loss = GAE(gamma=0.99, lmbda=0.95, value_network=critic), ClipPPOLoss(actor, critic)
    optimizer = torch.optim.Adam(loss.parameters())

    frames = WORLDS * HORIZON
    sizes = {"frames_per_batch": frames, "total_frames": updates * frames}
    collector = Collector(env, actor, **sizes, auto_register_policy_transforms=False)
    for update, batch in enumerate(collector):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / updates)
        with torch.no_grad():
            samples = advantage(batch).reshape(-1)
        for _ in range(EPOCHS):
            for picks in torch.randperm(frames).split(MINIBATCH):
                terms = loss(samples[picks])
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                optimizer.step()
        if update % 10 == 0 and len(returns := batch["next", "episode_reward"][batch["next", "done"]]):
            print(f"update {update}: raw return {returns.mean():.1f}")
    collector.shutdown()

    def greedy(step: gymbal.Step) -> torch.Tensor:
        return logits(step.observation).argmax(dim=1)

    with gymbal.ToTorch(gymbal.make("compiled:CartPole-v1", 100)) as test:
        score, chance = (
            float(gymbal.evaluate(test, policy, 100, seed=seed + 1).returns.mean())
            for policy in (greedy, gymbal.random_policy(test.spec, seed))
        )
    print(f"mean return of 100 episodes: {score:.1f}; random: {chance:.1f}")
    return score


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
