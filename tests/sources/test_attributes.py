"""`get_attr`, `set_attr` and `call` reach the real object in every kind of simulator, or refuse."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

import gymbal
from gymbal.testing import Counter


def equipped(env, core=None):
    (core or env).rig = SimpleNamespace(arm=SimpleNamespace(mass=1, weigh=lambda g: 2 * g))
    return env


def single():
    return gymnasium.wrappers.TimeLimit(equipped(Counter()), 9)


def game():
    from pettingzoo.utils.wrappers import OrderEnforcingWrapper

    from tests.sources.games import Knockout

    return OrderEnforcingWrapper(equipped(Knockout()))


def old_gym():
    import gym

    env = gym.make("MountainCar-v0")
    return equipped(env, env.unwrapped)


def dm_env():
    from dm_control import suite
    from dm_control.suite.wrappers import action_scale

    return action_scale.Wrapper(equipped(suite.load("cartpole", "swingup")), -1, 1)


def ding():
    from ding.envs import DingEnvWrapper

    return DingEnvWrapper(old_gym())


def flatland():
    from gymbal.sources.flatland.source import find

    return equipped(find("sparse", {"tree": "library"})())


def maniskill():
    from tests.sources.robots import sliders

    env = sliders()
    return equipped(env, env.unwrapped)


KINDS = [
    single,
    pytest.param(lambda: VectorWrapper(SyncVectorEnv([single] * 2)), id="vector"),
    pytest.param(game, marks=pytest.mark.needs("pettingzoo")),
    pytest.param(old_gym, marks=pytest.mark.needs("gym")),
    pytest.param(dm_env, marks=pytest.mark.needs("dm-control")),
    pytest.param(ding, marks=pytest.mark.needs("di-engine")),
    pytest.param(flatland, marks=pytest.mark.needs("flatland-rl")),
    pytest.param(maniskill, marks=pytest.mark.needs("mani-skill")),
]


@pytest.mark.parametrize("make", KINDS)
def test_a_dotted_name_is_followed_and_only_create_makes_a_new_one(make):
    with gymbal.make(make) as env:
        env.set_attr("rig.arm.mass", 3)
        assert {rig.arm.mass for rig in env.get_attr("rig")} == set(env.get_attr("rig.arm.mass")) == {3}
        assert set(env.call("rig.arm.weigh", [5])) == {10}
        for name in "gravty", "rig.arm.mas":
            with pytest.raises(gymbal.UsageError, match=f"no attribute '{name}'.*create=True"):
                env.set_attr(name, 1)
            env.set_attr(name, 7, create=True)
            assert set(env.get_attr(name)) == {7}
        with pytest.raises(gymbal.UsageError, match=r"no attribute 'rig\.leg'"):
            env.set_attr("rig.leg.mass", 1, create=True)


@pytest.mark.needs("mujoco")
def test_a_dotted_name_changes_mujocos_physics():
    with gymbal.make("Hopper-v5", 2) as env:
        env.reset(seed=[0, 0])
        env.set_attr("model.opt.gravity", np.array([0, 0, 9.81]), where=[False, True])
        falling, rising = env.step(np.zeros((2, 3))).observation[:, 6]
    assert rising - falling == pytest.approx(2 * 9.81 * 0.008, rel=1e-3)


def test_a_name_that_one_world_lacks_changes_no_world():
    with gymbal.make([single, Counter]) as env:
        with pytest.raises(gymbal.UsageError, match="no attribute"):
            env.set_attr("rig.arm.mass", 3)
        assert env.get_attr("rig.arm.mass", where=[True, False]) == [1]


def test_a_write_to_a_copy_is_refused():
    class Copies(Counter):
        settings = property(lambda self: SimpleNamespace(mass=1))

    with gymbal.make(Copies) as env, pytest.raises(gymbal.UsageError, match="a new copy at each look"):
        env.set_attr("settings.mass", 2)


def test_a_write_that_would_reach_a_world_that_was_not_chosen_is_refused():
    class Shares(Counter):
        settings = SimpleNamespace(mass=1)

    with gymbal.make(Shares, 2) as env:
        with pytest.raises(gymbal.UsageError, match="world 1 shares the object 'settings'"):
            env.set_attr("settings.mass", 2, where=[True, False])
        assert env.get_attr("settings.mass") == [1, 1]


@pytest.mark.slow
def test_an_async_vector_env_reads_a_dotted_name_and_refuses_to_set_one():
    with gymbal.make(AsyncVectorEnv([Counter] * 2)) as env:
        assert env.get_attr("action_space.n") == [2, 2]
        with pytest.raises(gymbal.UsageError, match="cannot reach into 'action_space'"):
            env.set_attr("action_space.n", 3)
