import json

import numpy as np
import pytest
from typer.testing import CliRunner

import gymbal
from gymbal import UsageError
from gymbal.cli import app
from gymbal.core.arguments import world_seeds
from gymbal.testing import conformance

pytestmark = [pytest.mark.needs("envpool"), pytest.mark.filterwarnings("ignore:.*precision lowered")]


def pool(name, num_envs, **kwargs):
    import envpool

    return envpool.make_gymnasium(name, num_envs=num_envs, **kwargs)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_it_conforms(name):
    conformance(lambda: gymbal.make(f"envpool:{name}", 3, env_kwargs={"max_episode_steps": 15}))


def test_an_atari_game_conforms():
    conformance(lambda: gymbal.make("envpool:Freeway-v5", 1, env_kwargs={"max_episode_steps": 4}), steps=6)


def test_a_live_pool_conforms():
    conformance(lambda: gymbal.make(pool("CartPole-v1", 3)))


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("CartPole-v1", {}),
        ("HalfCheetah-v4", {"max_episode_steps": 15}),
        ("Pong-v5", {"max_episode_steps": 15}),
        ("Breakout-v5", {"episodic_life": True}),
    ],
)
def test_it_gives_the_real_steps_of_the_raw_pool(name, kwargs):
    raw, ends = pool(name, 2, seed=world_seeds(5, 2), **kwargs), 0
    with gymbal.AutoReset(gymbal.make(f"envpool:{name}", 2, env_kwargs=kwargs)) as env:
        policy, now = gymbal.random_policy(env.spec, 0), env.reset(seed=5)
        assert np.array_equal(now.observation, raw.reset()[0])
        for _ in range(100):
            actions = policy(now)
            now, (*theirs, info) = env.step(actions), raw.step(actions)
            ours = now.final_observation, now.reward, now.terminated, now.truncated
            assert all(map(np.array_equal, ours, theirs))
            assert np.array_equal(now.info["elapsed_step"], info["elapsed_step"])
            if len(done := np.flatnonzero(now.world_done)):
                assert np.array_equal(now.observation[done], raw.step(actions[done], done)[0])
                ends += len(done)
    assert ends >= 3


def test_a_dict_observation_comes_through_and_mujoco_renders_only_when_asked():
    raw = pool("CartpoleSwingup-v1", 2, seed=[4, 5])
    raw.reset()
    with gymbal.make("envpool:CartpoleSwingup-v1", 2) as env:
        env.reset(seed=[4, 5])
        step, seen = env.step(np.ones((2, 1)), where=[False, True]), raw.step(np.ones((2, 1)))[0]
        assert all(np.array_equal(step.observation[key][1], seen[key][1]) for key in ("position", "velocity"))
        with pytest.raises(UsageError, match="render_mode='rgb_array'"):
            env.render()


def test_a_live_pool_keeps_its_own_seeds_until_it_is_given_others():
    with gymbal.make(pool("CartPole-v1", 3, seed=9)) as env:
        assert np.array_equal(env.reset().observation, pool("CartPole-v1", 3, seed=9).reset()[0])


def test_seeding_one_world_leaves_the_others_alone():
    raw, alone = pool("CartPole-v1", 3, seed=[1, 2, 3]), pool("CartPole-v1", 1, seed=[8])
    raw.reset()
    alone.reset()
    with gymbal.make("envpool:CartPole-v1", 3) as env:
        env.reset(seed=[1, 2, 3])
        env.reset(seed=[None, 8, None], where=[False, True, False])
        expected = raw.step(np.array([0, 1, 1]))[0]
        expected[1] = alone.step(np.array([1]))[0][0]
        assert np.array_equal(env.step([0, 1, 1]).observation, expected)


@pytest.mark.slow
def test_workers_play_the_same_worlds_when_seeded_and_different_ones_when_not():
    with (
        gymbal.make("envpool:CartPole-v1", 4, workers=2) as env,
        gymbal.make("envpool:CartPole-v1", 4) as one,
    ):
        assert len(np.unique(env.reset().observation, axis=0)) == 4
        assert np.array_equal(env.reset(seed=1).observation, one.reset(seed=1).observation)


def test_a_fall_on_the_last_allowed_step_has_both_flags():
    def last_step(**kwargs):
        with gymbal.make("envpool:CartPole-v1", 1, env_kwargs=kwargs) as env:
            step = env.reset(seed=0)
            while not step.world_done[0]:
                step = env.step([1])
        return int(step.info["elapsed_step"][0]), step.terminated[0], step.truncated[0]

    fall, *flags = last_step()
    assert flags == [True, False]
    assert last_step(max_episode_steps=fall) == (fall, True, True)
    assert last_step(max_episode_steps=fall - 1) == (fall - 1, False, True)


def test_it_renders_the_chosen_world_and_tells_its_settings():
    raw = pool("CartPole-v1", 2, seed=[4, 5], render_mode="rgb_array")
    raw.reset()
    with gymbal.make("envpool:CartPole-v1", 2) as env:
        env.reset(seed=[4, 5])
        assert np.array_equal(env.render(1), raw.render(1)[0])
        assert env.get_attr("max_episode_steps") == [500, 500]


def test_what_cannot_apply_is_refused():
    with pytest.raises(UsageError, match="close matches: envpool:Pong-v5"):
        gymbal.make("envpool:Pnog-v5")
    with pytest.raises(UsageError, match="close matches: frame_skip"):
        gymbal.make("envpool:Pong-v5", env_kwargs={"frameskip": 2})
    with pytest.raises(UsageError, match="give the seed to reset"):
        gymbal.make("envpool:CartPole-v1", env_kwargs={"seed": 2})
    with pytest.raises(UsageError, match="without batch_size"):
        gymbal.make(pool("CartPole-v1", 4, batch_size=2))
    with gymbal.make("envpool:CartPole-v1") as env, pytest.raises(UsageError, match="no reset options"):
        env.reset(options={"low": 0})


def test_the_command_runs_an_id():
    done = CliRunner().invoke(app, ["run", "envpool:CartPole-v1", "--envs", "3", "--episodes", "7", "--json"])
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["episodes"] == 7
