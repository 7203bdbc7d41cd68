"""Tianshou's multi-agent DQN learns tic-tac-toe against its own random player.

It needs the extras `tianshou` and `pettingzoo`.

python examples/tianshou_tictactoe.py [SEED]
"""

import logging
import sys
from collections.abc import Callable

import numpy as np
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.multiagent.marl import MultiAgentOffPolicyAlgorithm
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.algorithm.random import MARLRandomDiscreteMaskedOffPolicyAlgorithm
from tianshou.data import Batch, Collector, VectorReplayBuffer
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

import gymbal

GAME, WORLDS = "pettingzoo:classic/tictactoe-v3", 16


def win_rate(policy: Callable | None, games: int, seed: int) -> float:
    """The share of games won as the second player, against random play."""
    game = gymbal.make(GAME, WORLDS)
    with gymbal.Versus(game, gymbal.random_policy(game.spec, seed), seat=1) as env:
        policy = policy or gymbal.random_policy(env.spec, seed + 1)
        return float((gymbal.evaluate(env, policy, games, seed=seed).returns > 0).mean())


def main(seed: int = 0, steps: int = 16_000, games: int = 1000) -> tuple[float, float]:
    np.random.seed(seed)  # noqa: NPY002 (Tianshou explores with it)
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    logging.getLogger("tianshou.data.stats").setLevel(logging.ERROR)  # it warns of each vector of returns
    envs = gymbal.to_tianshou(gymbal.make(GAME, WORLDS))
    envs.seed(seed)
    moves = envs.action_space[0]
    model = Net(state_shape=envs.observation_space[0].shape, action_shape=moves.n, hidden_sizes=[128, 128])
    learner = DQN(
        policy=DiscreteQLearningPolicy(model=model, action_space=moves, eps_training=0.2),
        optim=AdamOptimizerFactory(lr=1e-3),
        gamma=0.9,
        n_step_return_horizon=2,  # its own move and the reply
        target_update_freq=100,
    )
    players = [MARLRandomDiscreteMaskedOffPolicyAlgorithm(moves), learner]
    algorithm = MultiAgentOffPolicyAlgorithm(algorithms=players, env=envs)
    algorithm.run_training(
        OffPolicyTrainerParams(
            training_collector=Collector(algorithm, envs, VectorReplayBuffer(steps, WORLDS), True),
            max_epochs=1,
            epoch_num_steps=steps,
            collection_step_num_env_steps=10 * WORLDS,
            update_step_num_gradient_steps_per_sample=0.1,
            batch_size=256,
            multi_agent_return_reduction=lambda returns: returns[:, 1],
            show_progress=False,
            verbose=False,
        )
    )
    envs.close()

    def greedy(step: gymbal.Step) -> np.ndarray:
        return learner.policy(Batch(obs={"obs": step.observation, "mask": step.legal}, info={})).act

    trained, random = win_rate(greedy, games, seed), win_rate(None, games, seed)
    print(f"as the second player, it wins {trained:.1%} of {games} games; random play wins {random:.1%}")
    return trained, random


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
