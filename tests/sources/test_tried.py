"""Meta-World, Gymnasium-Robotics, gym-aloha, highway-env and Crafter, each beside the simulator itself."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

import gymbal
from gymbal.testing.compare import require_equal

pytestmark = pytest.mark.slow


def row(observation, index=0):
    return {name: leaf[index] for name, leaf in observation.items()}


@pytest.mark.needs("metaworld")
def test_a_seed_picks_meta_worlds_goal_among_those_of_its_seed_0_also_in_any_vector_env():
    task, action = {"env_name": "reach-v3", "max_episode_steps": 2}, np.full(4, 0.5, np.float32)
    with gymbal.make("metaworld:Meta-World/MT1", env_kwargs=task) as env:
        steps = [env.reset(seed=7), env.step([action])]
        saved = env.snapshot()
        steps += [env.step([action]), env.reset()]
        env.restore(saved)
        require_equal(
            (env.step([action]).observation, env.reset()), (steps[2].observation, steps[3]), "a restore"
        )
    assert (steps[2].truncated[0], steps[2].terminated[0]) == (True, False)
    own = gymnasium.make("Meta-World/MT1", env_name="reach-v3", seed=0, disable_env_checker=True)
    own.unwrapped.seed(7)
    wanted = [own.reset()[0], own.step(action)[0], own.step(action)[0], own.reset()[0]]
    np.testing.assert_array_equal([step.observation[0] for step in steps], wanted)
    for vector in (
        SyncVectorEnv([lambda: own]),
        VectorWrapper(SyncVectorEnv([lambda: own])),
        AsyncVectorEnv([lambda: own] * 2, context="fork"),
    ):
        with gymbal.make(vector) as env:
            seeds = [7, None][: vector.num_envs]
            starts = [env.reset(seed=seeds).observation[0], env.reset().observation[0]]
            np.testing.assert_array_equal(starts, [wanted[0], wanted[3]])
    own.unwrapped._freeze_rand_vec = False
    with pytest.raises(gymbal.UsageError, match="set the task's seeded_rand_vec to True"):
        gymbal.make(VectorWrapper(SyncVectorEnv([lambda: own]))).reset(seed=7)
    with pytest.raises(gymbal.UsageError, match="make_vec"):
        gymbal.make("metaworld:Meta-World/MT10")


@pytest.mark.needs("gymnasium-robotics")
def test_fetch_gives_its_own_steps_and_its_success():
    name, action = "gymnasium_robotics:FetchReach-v4", np.full(4, 0.5, np.float32)
    with gymbal.make(name) as env, gymnasium.make(name) as own:
        require_equal(row(env.reset(seed=3).observation), own.reset(seed=3)[0], "the start")
        step, (observation, reward, *_) = env.step([action]), own.step(action)
        require_equal(row(step.observation), observation, "a step")
        assert (step.reward[0], step.info["is_success"][0], env.spec.max_episode_steps) == (reward, 0, 50)


@pytest.mark.needs("gym-aloha")
def test_a_seed_fixes_alohas_later_episodes_too():
    name = "gym_aloha:gym_aloha/AlohaTransferCube-v0"
    with gymbal.make(name) as env, gymnasium.make(name, disable_env_checker=True) as own:
        runs = [[env.reset(seed=seed).observation["top"][0] for seed in (3, None)] for _ in range(2)]
        np.testing.assert_array_equal(runs[0][0], own.reset(seed=3)[0]["top"])
    np.testing.assert_array_equal(*runs)
    assert not np.array_equal(*runs[0])


@pytest.mark.needs("highway-env")
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_each_of_highway_envs_vehicles_is_an_agent_that_leaves_by_itself():
    name, actions = "highway_env:intersection-multi-agent-v1", (2, 0)
    with gymbal.make(name) as env, gymnasium.make(name, disable_env_checker=True) as own:
        assert (env.spec.agents, env.spec.render_fps) == (("vehicle_0", "vehicle_1"), 1)
        step, ends = env.reset(seed=0), []
        np.testing.assert_array_equal(step.observation, own.reset(seed=0)[0])
        env.restore(env.snapshot())
        while not step.world_done[0]:
            rows, step = step.acting, env.step(actions)
            *parts, truncated, _ = own.step(actions)
            for ours, theirs in zip((step.observation, step.reward, step.terminated), parts, strict=True):
                np.testing.assert_array_equal(ours[rows], np.array(theirs, ours.dtype)[rows])
            assert step.truncated.any() == truncated
            ends += np.flatnonzero(step.terminated).tolist()
        assert env.render(0).shape == (600, 600, 3)
    assert (ends, step.truncated.tolist()) == ([0], [False, True])


@pytest.mark.needs("crafter")
def test_crafter_takes_its_seed_and_its_length_is_a_truncation():
    import crafter

    arguments = {"area": (24, 24), "length": 9}
    with gymbal.make("crafter:CrafterReward-v1", env_kwargs=arguments) as env:
        steps = [env.reset(seed=4), *(env.step([move]) for move in range(9))]
        np.testing.assert_array_equal(env.render(0), steps[-1].observation[0])
        env.reset()
        env.set_attr("_player.health", 0)
        death = env.step([0])
    own = crafter.Env(seed=4, **arguments)
    wanted = [own.reset(), *(own.step(move)[0] for move in range(9))]
    np.testing.assert_array_equal([step.observation[0] for step in steps], wanted)
    assert [(x.terminated[0], x.truncated[0]) for x in (steps[-1], death)] == [(False, True), (True, False)]


@pytest.mark.needs("crafter")
def test_the_same_creatures_of_crafter_vanish_in_every_copy_and_after_a_restore():
    with gymbal.make("crafter:CrafterReward-v1", 2) as env:
        env.reset(seed=[0, 0])
        env.restore(env.snapshot())
        for _ in range(100):
            np.testing.assert_array_equal(*env.step([0, 0]).info["semantic"])
