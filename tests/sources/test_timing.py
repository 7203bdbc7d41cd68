"""`spec.render_fps` and `spec.max_episode_steps` count the steps that the caller takes."""

import gymnasium
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import AtariPreprocessing, MaxAndSkipObservation, TimeLimit

import gymbal


def timing(source, **env_kwargs):
    with gymbal.make(source, env_kwargs=env_kwargs or None) as env:
        return env.spec.render_fps, env.spec.max_episode_steps


def skipping():
    """CartPole takes 50 steps a second, and at most 500."""
    return MaxAndSkipObservation(gymnasium.make("CartPole-v1"), 4)


@pytest.mark.both
def test_gymnasiums_frame_skip_makes_the_steps_longer_and_fewer():
    assert timing(skipping) == (12.5, 125)
    assert timing(TimeLimit(MaxAndSkipObservation(skipping(), 2), 70)) == (6.25, 63)


def test_a_wrapper_that_states_its_own_rate_is_believed():
    env = skipping()
    env.metadata = {"render_fps": 12.5}
    assert timing(TimeLimit(env, 70)) == (12.5, 70)


@pytest.mark.parametrize("vector", [SyncVectorEnv, pytest.param(AsyncVectorEnv, marks=pytest.mark.slow)])
def test_a_frame_skip_inside_a_vector_env_counts(vector):
    assert timing(VectorWrapper(vector([skipping] * 2)))[0] == 12.5


@pytest.mark.needs("ale-py", "stable-baselines3")
def test_an_atari_step_lasts_its_frames_of_a_sixtieth_of_a_second():
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    game = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
    sources = "atari:Pong-v5", "ale_py:ALE/Pong-v5", AtariPreprocessing(game, frame_skip=3)
    assert [timing(source)[0] for source in sources] == [15, 15, 20]
    assert timing(AtariWrapper(game, frame_skip=5))[0] == 12
    assert timing(gymnasium.make_vec("ALE/Pong-v5", 1, frameskip=2))[0] == 30


@pytest.mark.needs("envpool", "mujoco")
def test_envpools_frame_skip_sets_its_rate():
    assert timing("envpool:Pong-v5", frame_skip=2)[0] == 30
    for name in "Hopper", "InvertedPendulum":
        with gymnasium.make(f"{name}-v5", frame_skip=2) as twin:
            assert timing(f"envpool:{name}-v4", frame_skip=2)[0] == pytest.approx(1 / twin.unwrapped.dt)


@pytest.mark.needs("dm-control", "shimmy")
def test_dm_controls_rate_holds_under_an_action_repeat_and_under_shimmy():
    from dm_control import suite
    from dm_control.suite.wrappers import action_scale
    from shimmy import DmControlCompatibilityV0

    class ActionRepeatWrapper(action_scale.Wrapper):  # as Acme and DrQ name it
        _num_repeats = 4

    assert timing(ActionRepeatWrapper(suite.load("cartpole", "swingup"), -1, 1))[0] == 25
    assert timing(TimeLimit(DmControlCompatibilityV0(suite.load("cartpole", "swingup")), 9))[0] == 100


@pytest.mark.needs("pettingzoo", "mpe2")
def test_pettingzoos_frame_skip_counts():
    from mpe2 import simple_v3
    from pettingzoo.utils.wrappers.frame_skip import FrameSkipParallelV1

    rate, limit = timing(simple_v3.parallel_env())
    assert timing(FrameSkipParallelV1(simple_v3.parallel_env(), 5)) == (rate / 5, limit / 5)


@pytest.mark.needs("di-engine")
def test_the_action_repeat_of_di_engine_counts_over_old_gym():
    import gym
    from ding.envs import ActionRepeatWrapper

    assert timing(ActionRepeatWrapper(gym.make("MountainCar-v0"), 2)) == (15, 100)


@pytest.mark.needs("mani-skill")
def test_maniskills_action_repeat_counts():
    from mani_skill.utils.wrappers.action_repeat import ActionRepeatWrapper

    from tests.sources.robots import sliders

    assert timing(ActionRepeatWrapper(sliders(), 2)) == (10, 2)
