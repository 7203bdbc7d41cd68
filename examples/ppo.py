"""PPO on gymbal's own API. It needs torch, and solves CartPole in seconds.

python examples/ppo.py
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

import gymbal

WORLDS, HORIZON, UPDATES, EPOCHS, MINIBATCH = 64, 64, 60, 4, 512
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.2, 3e-3


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def advantages(
    reward: Tensor, value: Tensor, final_value: Tensor, terminated: Tensor, ended: Tensor
) -> Tensor:
    """GAE, on arrays `[time, rows]`. `final_value` is the value of each `final_observation`."""
    # Bootstrap from the last observation after a time-out, but not after a termination.
    td_error = reward + GAMMA * ~terminated * final_value - value
    advantage = td_error.clone()
    # Any end stops the sum, since the next step belongs to another episode.
    for t in reversed(range(len(td_error) - 1)):
        advantage[t] += GAMMA * LAMBDA * ~ended[t] * advantage[t + 1]
    return advantage


def train(env: gymbal.AutoReset, seed: int) -> nn.Module:
    actor = network(env.spec.observation_size, env.spec.action_size)
    critic = network(env.spec.observation_size, 1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
    now = env.reset(seed=seed)
    for update in range(UPDATES):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / UPDATES)
        with torch.no_grad():
            rollout = []
            for _ in range(HORIZON):
                obs = now.observation
                action = Categorical(logits=actor(torch.from_numpy(obs))).sample().numpy()
                now = env.step(action)  # its arrays are ours to keep, without a copy
                rollout.append(
                    (obs, action, now.reward, now.final_observation, now.terminated, now.truncated)
                )
            obs, action, reward, final, terminated, truncated = (
                torch.from_numpy(np.stack(column)) for column in zip(*rollout, strict=True)
            )
            value, final_value = critic(obs)[..., 0], critic(final)[..., 0]
            advantage = advantages(reward, value, final_value, terminated, terminated | truncated)
            old = Categorical(logits=actor(obs)).log_prob(action)
        samples = [column.flatten(0, 1) for column in (obs, action, old, advantage, advantage + value)]
        for _ in range(EPOCHS):
            for picks in torch.randperm(WORLDS * HORIZON).split(MINIBATCH):
                obs, action, old, advantage, target = (column[picks] for column in samples)
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                ratio = (Categorical(logits=actor(obs)).log_prob(action) - old).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
                optimizer.zero_grad()
                ((critic(obs)[:, 0] - target).square() - gain).mean().backward()
                optimizer.step()
    return actor


def mean_return(actor: nn.Module, seed: int) -> float:
    def greedy(step: gymbal.Step) -> np.ndarray:
        return actor(torch.from_numpy(step.observation)).argmax(dim=1).numpy()

    with gymbal.make("CartPole-v1", 20) as env:
        return float(gymbal.evaluate(env, greedy, 100, seed=seed).returns.mean())


def main(seed: int = 0) -> float:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    with gymbal.AutoReset(gymbal.make("compiled:CartPole-v1", WORLDS)) as env:
        score = mean_return(train(env, seed), seed + 1)
    print(f"mean return of 100 episodes in Gymnasium's CartPole-v1: {score:.1f} (475 solves it)")
    return score


if __name__ == "__main__":
    main()
