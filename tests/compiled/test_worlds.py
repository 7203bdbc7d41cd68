from dataclasses import replace

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal.compiled.codegen.fingerprint import fingerprint
from gymbal.compiled.worlds import acrobot, cart_pole, mountain_car, pendulum
from gymbal.testing import conformance

pytestmark = pytest.mark.both

IDS = ["CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
IDS += [pytest.param("Acrobot-v1", marks=pytest.mark.slow)]
STATES = {
    "CartPole-v1": ([-2.5, -3, -0.22, -3], [2.5, 3, 0.22, 3]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-60, -8], [60, 8]),
    "Acrobot-v1": ([-4, -4, -13, -29], [4, 4, 13, 29]),
}


@pytest.mark.parametrize("env_id", IDS)
def test_it_conforms(env_id):
    conformance(lambda: gymbal.make(f"compiled:{env_id}", 70, env_kwargs={"max_episode_steps": 13}))


@pytest.mark.parametrize("env_id", IDS)
def test_its_spec_is_gymnasiums_which_declares_no_bounds_for_rewards(env_id):
    theirs = gymbal.make(env_id, 2).spec
    if env_id == "MountainCar-v0":
        theirs = replace(theirs, reward_space=gymnasium.spaces.Box(-1, 0, ()))
    assert gymbal.make(f"compiled:{env_id}", 2).spec == theirs


@pytest.mark.parametrize("env_id", IDS)
def test_one_step_from_any_state_is_gymnasiums(env_id):
    count, oracle = 500, gymnasium.make(env_id).unwrapped
    states = np.random.default_rng(0).uniform(*STATES[env_id], (count, len(STATES[env_id][0])))
    with gymbal.make(f"compiled:{env_id}", count) as env:
        actions = gymbal.random_policy(env.spec, 0)(env.reset(seed=0))
        if actions.dtype.kind == "f":
            actions *= 1.5  # a third lie beyond the bounds
        for world, state in enumerate(states):
            env.set_attr("state", state, where=np.arange(count) == world)
        step, after = env.step(actions), env.get_attr("state")
    for world, state in enumerate(states):
        oracle.reset()
        oracle.state = state.copy()
        _, reward, terminated, _, _ = oracle.step(actions[world])
        np.testing.assert_allclose(after[world], np.array(oracle.state, float), rtol=0, atol=1e-12)
        assert (step.reward[world], step.terminated[world]) == (np.float32(reward), terminated)


@pytest.mark.parametrize(
    ("env_id", "settings", "options"),
    [
        *((env_id, {}, None) for env_id in IDS[:-1]),
        pytest.param("Acrobot-v1", {}, None, marks=pytest.mark.slow),
        ("CartPole-v1", {"sutton_barto_reward": True}, {"low": -0.1, "high": 0.2}),
        ("MountainCar-v0", {"goal_velocity": 0.001}, {"low": 0.4, "high": 0.55}),
        ("Pendulum-v1", {"g": 3.7}, {"x_init": 0.5, "y_init": 0.1}),
    ],
)
def test_the_same_seed_gives_gymnasiums_episodes(env_id, settings, options):
    ours, theirs = (
        gymbal.AutoReset(gymbal.make(source, 6, env_kwargs=settings), options=options)
        for source in (f"compiled:{env_id}", env_id)
    )
    policy, now, oracle = gymbal.random_policy(ours.spec, 1), ours.reset(seed=11), theirs.reset(seed=11)
    for _ in range(ours.spec.max_episode_steps + 50):
        for name in ("observation", "final_observation", "reward", "terminated", "truncated"):
            assert np.abs(np.subtract(getattr(now, name), getattr(oracle, name), dtype=float)).max() <= 1e-5
        actions = policy(now)
        now, oracle = ours.step(actions), theirs.step(actions)


@pytest.mark.slow
def test_the_chaotic_acrobot_keeps_gymnasiums_very_state_until_it_is_up():
    ours, theirs = (gymbal.make(source, 8) for source in ("compiled:Acrobot-v1", "Acrobot-v1"))
    options, rng = {"low": -1.0, "high": 1.0}, np.random.default_rng(0)
    step, _ = (env.reset(seed=0, options=options) for env in (ours, theirs))
    while step.acting.any():
        actions = np.where(rng.random(8) < 0.2, 2 * (step.observation[:, 5] > 0), rng.integers(3, size=8))
        step, oracle = ours.step(actions), theirs.step(actions)
        assert (step.reward.tolist(), step.acting.tolist()) == (
            oracle.reward.tolist(),
            oracle.acting.tolist(),
        )
    assert np.array_equal(ours.get_attr("state"), theirs.get_attr("state"))


@pytest.mark.parametrize("env_id", IDS)
def test_a_picture_follows_its_own_world(env_id):
    with gymbal.make(f"compiled:{env_id}", 2) as env:
        step = env.reset(seed=[3, 3])
        before = env.render(0)
        assert (env.render(1) == before).all()
        for _ in range(8):
            step = env.step(np.zeros((2, *env.spec.action_space.shape)), where=[False, True])
        assert step.valid[1]
        assert (env.render(0) == before).all()
        assert (env.render(1) != before).any()


@pytest.mark.parametrize("module", [acrobot, cart_pole, mountain_car, pendulum])
def test_its_code_can_be_cached_on_disk(module):
    _, is_whole = fingerprint(module.reset, module.step, module.observe, mountain_car.step_continuous)
    assert is_whole


def test_unseeded_worlds_differ():
    starts = [gymbal.make("compiled:CartPole-v1", 100).reset().observation for _ in range(2)]
    assert len(np.unique(np.concatenate(starts), axis=0)) == 200


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_options_that_cannot_start_a_world_are_refused_and_nothing_moves(workers):
    with gymbal.make("compiled:CartPole-v1", 2, workers=workers) as env:
        twin = gymbal.make("compiled:CartPole-v1", 2)
        env.reset(seed=0)
        twin.reset(seed=0)
        for low in (0.1, -np.inf):
            with pytest.raises(gymbal.UsageError, match=r"options .*'high': 0\.05"):
                env.reset(seed=1, options={"low": low})
            assert (env.step([0, 1]).observation == twin.step([0, 1]).observation).all()
            assert (env.reset().observation == twin.reset().observation).all()


@pytest.mark.slow
def test_a_batch_whose_arrays_are_recycled_is_the_same_in_a_worker():
    results = []
    for workers in (0, 1):
        with gymbal.AutoReset(gymbal.make("compiled:CartPole-v1", 12_000, workers=workers)) as env:
            env.reset(seed=0)
            steps = [env.step(np.ones(12_000, int)) for _ in range(12)]
        results.append([(now.observation.tobytes(), now.first.tobytes()) for now in steps])
    assert results[0] == results[1]
    assert steps[9].first.any()
