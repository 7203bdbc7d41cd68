from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import gymbal
from tests.toys import NESTED

pytestmark = pytest.mark.both


def draw(space, seed=0, legal=None):
    spec = gymbal.Spec(num_envs=3000, observation_space=space, action_space=space)
    return gymbal.random_policy(spec, seed)(SimpleNamespace(legal=legal))


def test_actions_lie_in_their_space():
    half_open = spaces.Box(np.array([0, -np.inf, -np.inf], "f4"), np.array([np.inf, 0, np.inf], "f4"))
    for space in (NESTED, half_open, spaces.Box(-3e38, 3e38, (1,))):
        assert batch_space(space, 3000).contains(draw(space))


def test_it_is_uniform_over_the_legal_actions():
    actions = draw(spaces.Discrete(4, start=5), legal=np.tile([True, False, True, True], (3000, 1)))
    values, counts = np.unique(actions, return_counts=True)
    assert values.tolist() == [5, 7, 8]
    assert (abs(counts - 1000) < 100).all()  # four standard deviations


def test_the_seed_decides_the_actions():
    space = spaces.Box(-1, 1, (2,))
    assert (draw(space, 1) == draw(space, 1)).all()
    assert (draw(space, 1) != draw(space, 2)).all()


def test_each_part_of_a_multidiscrete_action_is_drawn_from_its_own_mask():
    legal = np.tile([True, False, True, False, True], (3000, 1))
    actions = draw(spaces.MultiDiscrete([3, 2], start=[1, 0]), legal=legal)
    assert np.unique(actions, axis=0).tolist() == [[1, 1], [3, 1]]
