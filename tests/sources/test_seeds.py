"""Large seeds, and seeds that reach nothing."""

import warnings

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal.testing.compare import require_equal

LARGE = 3_000_000_000, 2**70 + 5


def needs(package, *values):
    return pytest.param(*values, marks=pytest.mark.needs(package), id=package)


@pytest.mark.parametrize("seed", LARGE)
def test_a_large_seed_replays_gymnasiums(seed):
    with gymbal.make("CartPole-v1", 2) as env:
        assert (
            env.reset(seed=seed).observation[0] == gymnasium.make("CartPole-v1").reset(seed=seed)[0]
        ).all()


def ale():
    return gymnasium.make_vec("ale_py:ALE/Pong-v5", 1)


def sliders():
    from tests.sources.robots import sliders

    return gymbal.ToNumpy(gymbal.make(sliders()))


def pick_cube():
    from tests.sources.robots import pick_cube

    return gymbal.ToNumpy(gymbal.make(pick_cube()))


@pytest.mark.parametrize(
    "source",
    [
        needs("envpool", "envpool:CartPole-v1"),
        needs("ale-py", ale),
        needs("dm-control", "dm_control:cartpole/swingup"),
        needs("gym", "gym:MountainCar-v0"),
        needs("mpe2", "pettingzoo:mpe/simple-v3"),
        needs("di-engine", "ding:cartpole"),
        needs("flatland-rl", "flatland:sparse"),
        needs("mani-skill", sliders),
        needs("mani-skill", pick_cube),
    ],
)
def test_every_kind_takes_a_seed_of_any_size(source):
    with gymbal.make(source) as env:
        for seed in LARGE:
            require_equal(env.reset(seed=seed).observation, env.reset(seed=seed).observation, "the start")


@pytest.mark.needs("envpool")
def test_a_seed_too_large_for_its_simulator_does_not_repeat_a_small_one():
    with gymbal.make("envpool:CartPole-v1", 2) as env:
        small, large = env.reset(seed=[5, 5 + 2**31]).observation
    assert (small != large).all()


@pytest.mark.both
@pytest.mark.needs("gym")
def test_a_seed_that_an_old_gym_env_cannot_take_is_reported():
    import gym

    class Unseeded(gym.Env):
        observation_space = action_space = gym.spaces.Box(0, 1, (1,), float)

        def reset(self):
            return np.random.default_rng().random(1)

    class Seeded(Unseeded):
        def reset(self):
            return self.np_random.random(1)

    with gymbal.make(Unseeded) as env, pytest.warns(UserWarning, match="the seed did not reach Unseeded"):
        env.reset(seed=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        gymbal.make(Unseeded).reset()
        with gymbal.make(Seeded) as env:
            assert env.reset(seed=0).observation == env.reset(seed=0).observation
