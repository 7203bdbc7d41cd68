import pytest

import gymbal
from gymbal.testing import Counter

pytestmark = pytest.mark.needs("skrl")


def test_skrl_stores_true_episodes():
    from examples.skrl_cart_pole import train

    env = gymbal.make(Counter, env_kwargs=[{"end": "terminated"}, {"end": "truncated"}])
    agent = train(env, seed=0, steps=6)
    stored = {name: tensor[:6, :, 0].T.tolist() for name, tensor in agent.memory.tensors.items()}
    assert stored["observations"] == [[0, 1, 2, 100, 101, 102]] * 2
    assert stored["terminated"] == [[False, False, True] * 2, [False] * 6]
    assert stored["truncated"] == [[False] * 6, [False, False, True] * 2]


def test_skrls_seed_reaches_each_world():
    from examples.skrl_cart_pole import train

    env = gymbal.make(Counter, 2)
    train(env, seed=5, steps=1)
    assert env.get_attr("np_random_seed") == [5, 6]


def test_the_example_learns_in_a_few_updates():
    from examples.skrl_cart_pole import main

    assert main(steps=128) > 50  # random play scores 22
