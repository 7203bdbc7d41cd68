import warnings

import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

import gymbal
from gymbal import UsageError, to_gymnasium
from tests.toys import Echo
from tests.trainers.test_gymnasium import Talker, assert_same

pytestmark = pytest.mark.both


@pytest.mark.slow
@pytest.mark.parametrize("source", ["CartPole-v1", "compiled:Pendulum-v1", Echo, Talker])
def test_a_single_env_passes_check_env(source):
    env = to_gymnasium(gymbal.make(source), single=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_env(env)
    advice = ("infinity", "symmetric", "not having a spec", "unconventional shape", "is an image")
    assert not [each.message for each in caught if not any(word in str(each.message) for word in advice)]


def test_a_single_env_equals_the_original():
    ours, theirs = to_gymnasium(gymbal.make(Talker), single=True), Talker()
    for seed in 3, None, None:
        assert data_equivalence(ours.reset(seed=seed), theirs.reset(seed=seed), exact=True)
        for _ in range(theirs.length):
            assert_same(ours.step(1), theirs.step(1))
    with pytest.raises(UsageError, match="call reset"):
        ours.step(1)


def test_a_masked_env_samples_legal_actions():
    game = gymbal.make("pettingzoo:classic/tictactoe-v3")
    env = to_gymnasium(gymbal.Versus(game, gymbal.random_policy(game.spec, 0)), single=True)
    for seed in range(10):
        (_, info), is_over = env.reset(seed=seed), False
        while not is_over:
            action = env.action_space.sample()
            assert info["action_mask"][action]
            _, _, is_over, _, info = env.step(action)
