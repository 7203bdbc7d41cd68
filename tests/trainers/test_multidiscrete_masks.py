"""The mask of a MultiDiscrete action reaches each learner, or is refused. RLlib's is in `rllib_cases.py`."""

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.trainers._common.choices import legal_space
from tests.trainers.simulators import MaskedMultiDiscrete

LEGAL = [[0, 0], [1, 1], [2, 0]]


@pytest.mark.needs("sb3-contrib")
def test_maskable_ppo_takes_only_legal_actions_and_plain_ppo_is_refused():
    from sb3_contrib import MaskablePPO
    from stable_baselines3 import PPO

    from tests.trainers.test_sb3 import ppo

    buffer = ppo(MaskablePPO, gymbal.to_sb3(MaskedMultiDiscrete(1, start=(4, -1)))).rollout_buffer
    assert buffer.actions.tolist() == LEGAL * 2
    with pytest.raises(gymbal.UsageError, match=r"is illegal.*MaskablePPO"):
        ppo(PPO, gymbal.to_sb3(MaskedMultiDiscrete(4)))


def test_gymnasium_has_it_in_info_and_a_single_env_samples_by_it():
    assert (
        gymbal.to_gymnasium(MaskedMultiDiscrete(2)).reset()[1]["action_mask"].tolist()
        == [[1, 0, 0, 1, 0]] * 2
    )
    env = gymbal.to_gymnasium(MaskedMultiDiscrete(1, start=(4, -1)), single=True)
    env.reset()
    for legal in LEGAL:
        action = env.action_space.sample()
        assert (action - [4, -1]).tolist() == legal
        env.step(action)


def test_a_space_of_two_axes_samples_by_a_flat_mask():
    space = legal_space(spaces.MultiDiscrete([[2, 3], [2, 2]]))
    space.legal = np.array([0, 1, 0, 0, 1, 1, 0, 0, 1], bool)
    assert space.sample().tolist() == [[1, 2], [0, 1]]


@pytest.mark.needs("tianshou")
def test_tianshou_has_it_in_the_observation_and_samples_by_it():
    envs = gymbal.to_tianshou(MaskedMultiDiscrete(2))
    observations, _ = envs.reset()
    assert observations[0]["mask"] == [1, 0, 0, 1, 0]
    for legal in LEGAL:
        actions = [space.sample() for space in envs.action_space]
        assert np.array(actions).tolist() == [legal] * 2
        envs.step(actions)


@pytest.mark.needs("torchrl")
def test_torchrls_random_actions_obey_it():
    assert gymbal.to_torchrl(gymbal.make(MaskedMultiDiscrete(2))).rollout(3)["action"].tolist() == [LEGAL] * 2


@pytest.mark.slow
def test_pettingzoo_has_it_in_the_form_that_the_space_samples_by():
    game = gymbal.to_pettingzoo(MaskedMultiDiscrete())
    observations, _ = game.reset()
    for legal in LEGAL:
        assert observations["agent"] in game.observation_space("agent")
        action = game.action_space("agent").sample(observations["agent"]["action_mask"])
        assert action.tolist() == legal
        with pytest.raises(gymbal.UsageError, match="is illegal"):
            game.step({"agent": [action[0], 1 - action[1]]})
        observations, *_ = game.step({"agent": action})


@pytest.mark.parametrize(
    "adapt",
    [
        pytest.param(gymbal.to_rsl_rl, marks=pytest.mark.needs("rsl-rl-lib")),
        pytest.param(gymbal.to_ding, marks=pytest.mark.needs("di-engine")),
    ],
)
def test_a_learner_without_masks_refuses_it(adapt):
    with pytest.raises(gymbal.UsageError, match="`legal` mask"):
        adapt(MaskedMultiDiscrete())
