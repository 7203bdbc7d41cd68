"""Masks and several agents, as TorchRL receives them."""

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.testing import Nim
from tests.toys import Relay
from tests.trainers.test_rsl_rl import on_device
from tests.trainers.test_torchrl import marked, rows

pytestmark = [
    pytest.mark.needs("torchrl"),
    pytest.mark.filterwarnings("ignore:Nested TransformedEnvs"),
]


def nim(worlds=8):
    game = gymbal.make(Nim(worlds))
    return gymbal.Versus(game, gymbal.random_policy(game.spec, 0), seat="second")


def test_random_actions_honour_the_mask_also_under_transforms_and_in_a_collector():
    from torchrl.collectors import Collector
    from torchrl.envs import ActionMask, StepCounter, TransformedEnv, check_env_specs

    for transform in (None, StepCounter(), ActionMask()):
        env = gymbal.to_torchrl(nim())
        env = env if transform is None else TransformedEnv(env, transform)
        check_env_specs(env, break_when_any_done="both")
        rolled = env.rollout(8, break_when_any_done=False)
        collector = Collector(env, env.rand_action, frames_per_batch=64, total_frames=64)
        for batch in (*collector, rolled):
            mask = batch["action_mask"]
            assert mask.sum(-1).tolist() == batch["observation"][..., 0].clamp(max=3).tolist()
            assert mask.gather(-1, batch["action"][..., None]).all()
            assert not mask.all()


def test_a_collector_without_a_policy_is_told_how_to_honour_the_mask():
    from torchrl.collectors import Collector

    with pytest.raises(gymbal.UsageError, match=r"is illegal.*env\.rand_action"):
        list(Collector(gymbal.to_torchrl(nim()), frames_per_batch=800, total_frames=800))


def test_dqn_explores_and_learns_within_the_mask():
    import torch
    from tensordict.nn import TensorDictSequential
    from torchrl.collectors import Collector
    from torchrl.modules import EGreedyModule, QValueActor
    from torchrl.objectives import DQNLoss

    env = gymbal.to_torchrl(nim())
    env.reset()
    table = torch.nn.Sequential(torch.nn.Flatten(0), torch.nn.Embedding(10, 3))
    actor = QValueActor(table, spec=env.action_spec_unbatched, action_mask_key="action_mask")
    explore = EGreedyModule(env.action_spec, eps_init=0.5, action_mask_key="action_mask")
    sizes = {"frames_per_batch": 80, "total_frames": 160, "init_random_frames": 80}
    policy = TensorDictSequential(actor, explore)
    batch = torch.cat(list(Collector(env, policy, **sizes, auto_register_policy_transforms=False))).flatten()
    assert batch["action_mask"].gather(-1, batch["action"][:, None]).all()
    assert 0 < DQNLoss(actor, action_space="categorical")(batch)["loss"] < 100


@pytest.mark.parametrize("place", [lambda env: env, on_device])
def test_agents_are_rows_which_are_padded_on_request_and_reset_by_the_world(place):
    with pytest.raises(gymbal.UsageError, match='dead="pad"'):
        gymbal.to_torchrl(place(gymbal.make(Relay()))).reset()
    env = gymbal.to_torchrl(place(gymbal.make(Relay(2))), dead="pad")
    after = env.rollout(6, break_when_any_done=False)["next"]
    assert rows(after, "observation") == [[1, 2, 0, 0, 3, 1], [0, 2, 3, 4, 5, 0]] * 2
    assert after["episode_reward"][after["done"]].tolist() == [3, 13] * 2
    with pytest.raises(gymbal.UsageError, match=r"`_reset` splits world 1.*choose all 2 rows"):
        env.reset(marked(env, "_reset", True, True, False, True))


@pytest.mark.needs("pettingzoo")
def test_each_agent_has_its_own_flag_mask_and_return():
    from tests.sources.games import Script

    box = spaces.Box(0, 1, (1,))
    own = {"a": (box, spaces.Discrete(2)), "b": (box, spaces.Discrete(4)), "never": (box, spaces.Discrete(4))}
    game = Script({"a": (0, 2), "b": (0, 2), "never": (7, 8)}, {1: {"a": 5}}, own, truncates="b")
    batch = gymbal.to_torchrl(gymbal.make(game), dead="pad").rollout(9)
    last = batch["next"][:, -1]
    assert batch["action_mask"][:2, 0].tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    assert (rows(last, "terminated"), rows(last, "truncated")) == ([[1], [0], [1]], [[0], [1], [0]])
    np.testing.assert_equal(rows(last, "episode_reward"), [[5], [0], [np.nan]])
