"""Old Gym beside the raw env. One stack has 0.25 on NumPy 1, and the other 0.26 on NumPy 2."""

import json
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.testing import conformance

pytestmark = [pytest.mark.needs("gym"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def is_026():
    import gym

    return gym.__version__.startswith("0.26")


def gym_021_env(ending=None, space=None, shown=None):
    """An env as 0.21 had them: `seed()`, a bare observation, four values, and a mode for `render`."""
    import gym

    class Gym021Env(gym.Env):
        metadata = {"render.modes": ["rgb_array"], "video.frames_per_second": 12}  # noqa: RUF012
        observation_space, action_space = space or gym.spaces.Box(0, 1, (1,), float), gym.spaces.Discrete(2)
        rng = None

        def seed(self, seed=None):
            self.rng = np.random.RandomState(seed)

        def reset(self):
            self.count = 0
            return shown or (self.rng or np.random.RandomState()).rand(1)

        def step(self, action):
            self.count += 1
            return (
                shown or self.rng.rand(1),
                1.0,
                self.count == 3,
                dict(ending or {}) if self.count == 3 else {},
            )

        def render(self, mode="human"):
            return np.full((2, 2, 3), self.count, np.uint8) if mode == "rgb_array" else None

    return Gym021Env()


@pytest.mark.parametrize("name", ["CartPole-v1", "MountainCarContinuous-v0"])
def test_an_id_conforms(name):
    conformance(lambda: gymbal.make(f"gym:{name}", 2, env_kwargs={"max_episode_steps": 20}))


def test_the_api_of_021_conforms_and_is_seeded_and_rendered():
    conformance(lambda: gymbal.make(gym_021_env, 2))
    with gymbal.make(gym_021_env()) as env:
        assert env.reset(seed=4).observation[0] == np.random.RandomState(4).rand()
        env.step([0])
        assert (env.render().tolist(), env.spec.render_fps) == (np.ones((2, 2, 3)).tolist(), 12)
        with pytest.raises(gymbal.GymbalError, match="takes no options"):
            env.reset(options={"low": 0})


@pytest.mark.parametrize(("name", "limit"), [("MountainCar-v0", 200), ("CartPole-v1", 500)])
@pytest.mark.parametrize("is_live", [False, True])
def test_it_plays_as_the_raw_env_does(name, limit, is_live):
    import gym

    five = {} if is_026() else {"new_step_api": True}
    raw = gym.make(name, disable_env_checker=True, **five)
    with gymbal.make(gym.make(name, **five) if is_live else f"gym:{name}") as env:
        assert env.spec.max_episode_steps == limit
        policy = gymbal.random_policy(env.spec, 0)
        for seed in (3, None):
            step, start = env.reset(seed=seed), raw.reset(seed=seed)
            np.testing.assert_equal(step.observation[0], start[0] if is_026() else start)
            while not step.world_done[0]:
                step = env.step(actions := policy(step))
                ours = step.observation[0], step.reward[0], step.terminated[0], step.truncated[0]
                np.testing.assert_equal(ours, raw.step(actions[0])[:4])
            assert step.truncated[0] == (name == "MountainCar-v0")


@pytest.mark.parametrize("value", [None, False, True])
def test_only_a_true_time_limit_entry_makes_a_truncation(value):
    with gymbal.make(gym_021_env(None if value is None else {"TimeLimit.truncated": value})) as env:
        env.reset(seed=0)
        *_, step = (env.step([0]) for _ in range(3))
    assert (step.terminated[0], step.truncated[0]) == (not value, bool(value))


def test_nested_spaces_become_gymnasiums_and_a_pair_is_not_taken_for_an_info():
    import gym

    def nested(s):
        parts = {"a": s.MultiBinary(2), "b": s.MultiDiscrete([2, 3]), "c": s.Box(0, 9, (1,), np.uint8)}
        return s.Tuple([s.Discrete(3, start=1), s.Dict(parts)])

    shown = (2, {"a": [0, 1], "b": [1, 2], "c": [7]})
    with gymbal.make(gym_021_env(space=nested(gym.spaces), shown=shown)) as env:
        assert env.spec.observation_space == nested(spaces)
        assert env.reset().observation[1]["c"].tolist() == [[7]]
    with gymbal.make(gym_021_env(space=gym.spaces.Text(3), shown="abc")) as env:
        assert env.reset().observation.tolist() == ["abc"]
    with pytest.raises(gymbal.UsageError, match="observation has the space Sequence"):
        gymbal.make(gym_021_env(space=gym.spaces.Sequence(gym.spaces.Discrete(2))))


def test_the_info_of_a_reset_can_hold_an_action_mask():
    with gymbal.make("gym:Taxi-v3", legal_key="action_mask") as env:
        step = env.reset(seed=0)
        assert step.legal[0].tolist() == env.call("action_mask", (step.observation[0],))[0].tolist()


@pytest.mark.parametrize("kwargs", [{}, {"render_mode": "rgb_array"}])
def test_it_renders_what_the_raw_env_does(kwargs):
    import gym

    raw = gym.make("CartPole-v1", render_mode="rgb_array" if is_026() else "single_rgb_array").unwrapped
    raw.reset(seed=1)
    with gymbal.make("gym:CartPole-v1", env_kwargs=kwargs) as env:
        env.reset(seed=1)
        for _ in range(2):
            np.testing.assert_equal(env.render(), raw.render())


def test_attributes_reach_the_simulator_beneath_its_wrappers():
    import gym

    with gymbal.make(raw := gym.make("CartPole-v1")) as env:
        env.set_attr("gravity", 1.5)
        assert env.get_attr("gravity") == [raw.unwrapped.gravity] == [1.5]
        assert env.get_attr("_max_episode_steps") == [500]


def test_a_worker_knows_an_id_that_the_caller_registered(monkeypatch):
    import gym

    spec = gym.envs.registration.EnvSpec("Mine-v0", "gym.envs.classic_control:PendulumEnv", kwargs={"g": 2.0})
    monkeypatch.setitem(gym.envs.registry, "Mine-v0", spec)
    with gymbal.make("gym:gym.envs:Mine", 2, workers=2) as env:
        assert env.get_attr("g") == [2.0, 2.0]
        with gymbal.make("gym:Mine-v0", 2) as twin:
            seen = [(x.reset(seed=0).observation, x.step([[1.0], [0.0]]).observation) for x in (env, twin)]
    np.testing.assert_equal(*seen)


@pytest.mark.parametrize(
    ("source", "kwargs", "message"),
    [
        ("gym:MountainCar-v9", {}, "close matches: gym:MountainCar-v0"),
        ("gym:no_such_module:Car-v0", {}, "cannot import"),
        ("gym:MountainCar-v0", {"goal_velocty": 1}, "close matches: goal_velocity"),
        ("gym:MountainCar-v0", {"autoreset": True}, "gymbal.AutoReset"),
    ],
)
def test_a_mistake_is_refused_with_the_way_out(source, kwargs, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(source, env_kwargs=kwargs)


def test_the_command_prints_only_its_own_output():
    command = [sys.executable, "-m", "gymbal", "run", "gym:MountainCar-v0", "--episodes", "1", "--json"]
    assert json.loads(subprocess.check_output(command))["length_mean"] == 200
