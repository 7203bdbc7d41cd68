"""mjlab on the CPU, against its own restarts with the same seed and actions."""

import numpy as np
import pytest

import gymbal
from gymbal.testing import conformance
from tests.trainers.test_rsl_rl import train

pytestmark = pytest.mark.needs("mjlab", "rsl-rl-lib")

TASK = "Mjlab-Cartpole-Balance"
FOUR_STEPS = {"episode_length_s": 0.04, "decimation": 1, "device": "cpu"}


@pytest.fixture(scope="module", autouse=True)
def _quick_compiler():
    import warp

    warp.config.optimization_level = 0  # its kernels then compile in half the time


def carts():
    return gymbal.make(f"mjlab:{TASK}", 3, env_kwargs=FOUR_STEPS)


def raw_carts():
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(TASK)
    config.episode_length_s, config.decimation, config.scene.num_envs = 0.04, 1, 3
    return ManagerBasedRlEnv(config, "cpu")


def test_mjlab_conforms():
    conformance(carts, steps=8)


def test_it_gives_mjlabs_own_steps_and_the_last_observation_and_leaves_torchs_generator_alone():
    import torch

    raw, push = raw_carts(), torch.ones(3, 1)
    raw.reset(seed=7)
    expected = [[x.clone() for x in (obs["actor"], *rest)] for obs, *rest, _ in map(raw.step, [push] * 5)]
    env, shared = gymbal.AutoReset(gymbal.make(raw_carts())), torch.get_rng_state()
    env.reset(seed=7)
    steps = [env.step(push) for _ in expected]
    for now, theirs in zip(steps, expected, strict=True):
        ours = [now.observation["actor"], now.reward, now.terminated, now.truncated]
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    speeds = [now.final_observation["actor"][0, 3] for now in steps]
    assert steps[3].truncated.all()
    assert speeds[2] < speeds[3] > speeds[4]  # the pushed cart is fastest at its last step
    assert torch.equal(shared, torch.get_rng_state())


def test_each_world_has_its_own_model_which_a_snapshot_keeps():
    env, new, push = gymbal.ToNumpy(carts()), gymbal.ToNumpy(carts()), np.ones((3, 1))
    env.reset(seed=0)
    light = env.snapshot()
    usual = env.step(push).observation["actor"]
    env.restore(light)
    env.set_attr("body_mass", 2 * env.get_attr("body_mass")[1], where=[False, True, False])
    new.restore(env.snapshot())
    heavy = env.step(push).observation["actor"]
    assert np.isclose(heavy, usual, rtol=0, atol=1e-6).all(axis=1).tolist() == [True, False, True]
    np.testing.assert_array_equal(new.step(push).observation["actor"], heavy)
    env.restore(light)
    np.testing.assert_array_equal(env.step(push).observation["actor"], usual)
    with pytest.raises(gymbal.SnapshotError, match="cannot branch"):
        env.restore(light, worlds=[0, 0, 0])


def test_rsl_rl_trains_on_it_with_its_critic_group_and_time_outs():
    import torch

    env = gymbal.to_rsl_rl(carts(), seed=0)
    time_outs = [env.step(torch.zeros(3, 1))[3]["time_outs"].all().item() for _ in range(4)]
    assert time_outs == [False, False, False, True]
    train(env, 5, critic="critic")
    assert env.episode_length_buf.tolist() == [1, 1, 1]
