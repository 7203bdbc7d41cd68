"""PPO on Hopper, with normalisers and workers. Kill it at any moment and start it again: it ends with the
same weights as a run that was never stopped. It needs torch and the extra `mujoco`.

python examples/resume.py [SEED]
"""

import hashlib
import os
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.distributions import Independent, Normal

import gymbal
from gymbal import transforms as T

if __package__:
    from examples.ppo import CLIP, GAMMA, advantages, network
else:
    from ppo import CLIP, GAMMA, advantages, network

TASK, WORLDS, WORKERS = "Hopper-v5", 16, 2
EPOCHS, MINIBATCH, LEARNING_RATE = 8, 256, 1e-3


class Agent(nn.Module):
    """A Gaussian policy, its critic and their optimizer."""

    def __init__(self, spec: gymbal.Spec) -> None:
        super().__init__()
        self.actor = network(spec.observation_size, spec.action_size)
        self.critic = network(spec.observation_size, 1)
        self.log_std = nn.Parameter(torch.full([spec.action_size], -0.5))
        self.optimizer = torch.optim.Adam(self.parameters(), LEARNING_RATE)

    def policy(self, obs: Tensor) -> Independent:
        return Independent(Normal(self.actor(obs), self.log_std.exp()), 1)

    def value(self, obs: Tensor) -> Tensor:
        return self.critic(obs)[..., 0]


def save(folder: Path, update: int, agent: Agent, env: gymbal.AutoReset) -> None:
    """Write the env's file under a new name, and only then replace the learner's, which names it.

    So whenever a kill comes, the learner's file and the env's file that it names are of the same update.
    """
    env.snapshot().save(current := folder / f"env-{update}.safetensors")
    tensors = {"update": torch.tensor(update), "generator": torch.get_rng_state(), **agent.state_dict()}
    for name, weight in agent.named_parameters():
        tensors |= {f"{name}/{key}": value for key, value in agent.optimizer.state[weight].items()}
    with (folder / "learner.partial").open("wb") as file:
        file.write(safetensors.torch.save(tensors))
        file.flush()
        os.fsync(file.fileno())
    os.replace(folder / "learner.partial", folder / "learner.safetensors")
    for old in set(folder.glob("env-*")) - {current}:
        old.unlink()


def load(folder: Path, agent: Agent, env: gymbal.AutoReset) -> tuple[int, gymbal.Transition]:
    """Bring back the latest checkpoint. Returns its number of updates, and what to act on next."""
    tensors = safetensors.torch.load((folder / "learner.safetensors").read_bytes())
    agent.load_state_dict({name: tensors[name] for name in agent.state_dict()})
    for name, weight in agent.named_parameters():
        agent.optimizer.state[weight] = {x: tensors[f"{name}/{x}"] for x in ("step", "exp_avg", "exp_avg_sq")}
    torch.set_rng_state(tensors["generator"])
    update = int(tensors["update"])
    return update, env.restore(gymbal.Snapshot.load(folder / f"env-{update}.safetensors"))


def improve(agent: Agent, env: gymbal.AutoReset, now: gymbal.Transition, horizon: int) -> gymbal.Transition:
    """One update of PPO. Returns what to act on next."""
    with torch.no_grad():
        rollout = []
        for _ in range(horizon):
            obs = now.observation
            action = agent.policy(torch.from_numpy(obs)).sample().numpy()
            now = env.step(action)
            rollout.append((obs, action, now.reward, now.final_observation, now.terminated, now.truncated))
        obs, action, reward, final, terminated, truncated = (
            torch.from_numpy(np.stack(column)) for column in zip(*rollout, strict=True)
        )
        value, old = agent.value(obs), agent.policy(obs).log_prob(action)
        advantage = advantages(reward, value, agent.value(final), terminated, terminated | truncated)
    samples = [column.flatten(0, 1) for column in (obs, action, old, advantage, advantage + value)]
    for _ in range(EPOCHS):
        for picks in torch.randperm(WORLDS * horizon).split(MINIBATCH):
            obs, action, old, advantage, target = (column[picks] for column in samples)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (agent.policy(obs).log_prob(action) - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            agent.optimizer.zero_grad()
            ((agent.value(obs) - target).square() - gain).mean().backward()
            agent.optimizer.step()
    return now


def mean_returns(agent: Agent, pipeline: gymbal.Pipeline, episodes: int, seed: int) -> list[float]:
    """The mean returns of the agent and of random play."""

    def trained(step: gymbal.Step) -> np.ndarray:
        return agent.actor(torch.from_numpy(step.observation)).detach().numpy()

    with gymbal.Transformed(gymbal.make(TASK, episodes), pipeline) as env:
        policies = trained, gymbal.random_policy(env.spec, seed)
        return [float(gymbal.evaluate(env, each, episodes, seed=seed).returns.mean()) for each in policies]


def main(seed: int = 0, updates: int = 100, horizon: int = 128, episodes: int = 20) -> str:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    (folder := Path(f"out/resume/seed-{seed}")).mkdir(parents=True, exist_ok=True)
    pipeline = gymbal.Pipeline(
        [T.RunningNormalize("observation"), T.NormalizeReward(GAMMA), T.Clip("action")]
    )
    worlds = gymbal.make(TASK, WORLDS, workers=WORKERS)
    with gymbal.AutoReset(gymbal.Transformed(worlds, pipeline, learn=True)) as env:
        agent = Agent(env.spec)
        if (folder / "learner.safetensors").exists():
            done, now = load(folder, agent, env)
            print(f"resumed after update {done} of {updates}")
        else:
            done, now = 0, env.reset(seed=seed)
        for update in range(done, updates):
            agent.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / updates)
            now = improve(agent, env, now, horizon)
            save(folder, update + 1, agent, env)
    score, random = mean_returns(agent, pipeline, episodes, seed + 1000)
    checksum = hashlib.sha256(safetensors.torch.save(agent.state_dict())).hexdigest()[:16]
    print(f"mean return of {episodes} episodes of {TASK}: {score:.0f} (random: {random:.0f})")
    print(f"checksum of the weights: {checksum}")
    return checksum


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
