"""Tianshou's multi-agent algorithms, on games with known answers."""

import importlib

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.testing import Nim

pytestmark = pytest.mark.needs("tianshou", "pettingzoo")


def collected(algorithm, envs, **amount):
    from tianshou.data import Collector, VectorReplayBuffer

    envs.seed(0)
    buffer = VectorReplayBuffer(100 * len(envs), len(envs))
    Collector(algorithm, envs, buffer).collect(reset_before_collect=True, **amount)
    return buffer


def test_two_dqns_learn_which_moves_of_nim_win_and_which_lose():
    import torch
    from tianshou.algorithm import DQN
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.multiagent.marl import MultiAgentOffPolicyAlgorithm
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.utils.torch_utils import policy_within_training_step

    class Table(torch.nn.Embedding):
        def forward(self, obs, state=None, info=None):
            return super().forward(torch.as_tensor(obs).ravel()), state

    envs = gymbal.to_tianshou(gymbal.make(Nim(16, stones=3)))
    tables = [Table.from_pretrained(torch.zeros(4, 3), freeze=False) for _ in envs.agents]
    players = [
        DQN(
            policy=DiscreteQLearningPolicy(model=table, action_space=envs.action_space[0]),
            optim=AdamOptimizerFactory(lr=0.1),
            n_step_return_horizon=2,
        )
        for table in tables
    ]
    algorithm = MultiAgentOffPolicyAlgorithm(algorithms=players, env=envs)
    buffer = collected(algorithm, envs, n_episode=64, random=True)
    with policy_within_training_step(algorithm.policy):
        for _ in range(15):
            algorithm.update(buffer, sample_size=0)
    first, second = (table.weight.detach().numpy() for table in tables)
    # To take all of a pile wins, and to leave one stone loses.
    assert np.sign([first[3, 2], first[3, 1], second[2, 1], second[2, 0]]).tolist() == [1, -1, 1, -1]


def test_an_on_policy_algorithm_pays_each_player_of_a_continuous_game_its_own_rewards():
    import torch
    from tianshou.algorithm import Reinforce
    from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
    from tianshou.algorithm.multiagent.marl import MultiAgentOnPolicyAlgorithm
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.continuous import ContinuousActorProbabilistic
    from tianshou.utils.torch_utils import policy_within_training_step

    from tests.sources.games import Knockout

    class ContinuousKnockout(Knockout):
        def action_space(self, agent):
            return spaces.Box(-1, 1, (1,))

        def step(self, action):
            return super().step(None if action is None else 1)

    def player():
        actor = ContinuousActorProbabilistic(
            preprocess_net=Net(state_shape=2), action_shape=1, unbounded=True
        )
        policy = ProbabilisticActorPolicy(
            actor=actor,
            dist_fn=lambda moments: torch.distributions.Independent(torch.distributions.Normal(*moments), 1),
            action_space=envs.action_space[0],
        )
        return Reinforce(policy=policy, optim=AdamOptimizerFactory(lr=0.1), gamma=1.0)

    envs = gymbal.to_tianshou(gymbal.make(ContinuousKnockout, 2))
    algorithm = MultiAgentOnPolicyAlgorithm(algorithms=[player() for _ in envs.agents], env=envs)
    buffer = collected(algorithm, envs, n_episode=2)
    data = buffer.sample(0)[0]
    assert data.obs.agent_id.tolist() == envs.agents[:2] * 2
    assert data.rew.tolist() == [[1, 10, 10], [0, 1, 10]] * 2
    before = torch.nn.utils.parameters_to_vector(algorithm.parameters()).clone()
    with policy_within_training_step(algorithm.policy):
        algorithm.update(buffer, batch_size=2, repeat=1)
    assert (torch.nn.utils.parameters_to_vector(algorithm.parameters()) != before).any()


def test_the_example_runs():
    trained, random = importlib.import_module("examples.tianshou_tictactoe").main(steps=320, games=48)
    assert 0 < min(trained, random) <= max(trained, random) < 1
