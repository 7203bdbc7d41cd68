"""One world as DI-engine's BaseEnv."""

import random
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import transforms as T
from gymbal.testing import Counter, Nim
from tests.toys import NESTED, Echo, Relay, Says, counters, frames
from tests.trainers.test_tianshou import CrashedInInfo

pytestmark = [pytest.mark.needs("di-engine"), pytest.mark.filterwarnings("ignore")]

car = partial(gymbal.make, "compiled:MountainCar-v0")


def episode(env, steps=3):
    """Its observations under random actions."""
    return np.array([env.reset(), *(env.step(env.random_action()).obs for _ in range(steps))]).tobytes()


@pytest.mark.parametrize("end", ["terminated", "truncated", "both"])
def test_an_episode_has_its_last_observation_flag_and_raw_return(end):
    from ding.envs import BaseEnv, BaseEnvTimestep

    env = gymbal.to_ding(gymbal.Transformed(gymbal.make(Counter(3, end)), [T.Scale("reward", 0.5)]))
    assert isinstance(env, BaseEnv)
    for start in (0, 100):
        first, steps = env.reset(), [env.step(np.array([1])) for _ in range(3)]
        assert [first.item()] + [step.obs.item() for step in steps] == [start + n for n in range(4)]
        assert all(type(step) is BaseEnvTimestep and type(step.done) is bool for step in steps)
        assert [step.done for step in steps] == [False, False, True]
        assert {(step.reward.shape, step.reward.dtype.name, step.reward[0]) for step in steps} == {
            ((1,), "float32", 0.5)
        }
        last = {"eval_episode_return": 3, "TimeLimit.truncated": end == "truncated"}
        assert [step.info for step in steps] == [{}, {}, last]
    with pytest.raises(gymbal.UsageError, match="reset it"):
        env.step(np.array([1]))


def test_the_three_spaces_are_the_specs_in_old_gyms_classes():
    import gym

    env = gymbal.to_ding(car)
    assert env.observation_space == gym.spaces.Box(np.float32([-1.2, -0.07]), np.float32([0.6, 0.07]))
    assert env.action_space == gym.spaces.Discrete(3)
    assert env.reward_space == gym.spaces.Box(-1, 0, (1,), np.float32)
    assert (env.random_action().shape, env.random_action().dtype) == ((1,), np.int64)
    assert "Discrete(3)" in repr(env) == str(env)


@pytest.mark.parametrize(
    "factory",
    [
        car,
        partial(gymbal.make, "Pendulum-v1"),
        partial(gymbal.make, "FrozenLake-v1"),
        lambda: gymbal.ToTorch(counters(3)),
        lambda: gymbal.make(Echo(NESTED)),
        lambda: gymbal.make(Echo(spaces.MultiDiscrete([2, 3]))),
        lambda: gymbal.make(Echo(spaces.Box(-1, 1, (2,), np.float64))),
    ],
)
def test_di_engines_own_checks_pass(factory):
    from ding.envs.env import env_implementation_check as checks

    checks.check_all(gymbal.to_ding(factory))
    checks.demonstrate_correct_procedure(lambda cfg: gymbal.to_ding(factory))


def test_a_dynamic_seed_gives_fresh_and_repeatable_episodes_even_across_a_close():
    runs = []
    for seed in (4, 4, 5):
        env = gymbal.to_ding(car)
        env.seed(seed)
        runs.append([episode(env) for _ in range(100)])
        env.close()
        runs[-1] += [episode(env), episode(env)]
    assert runs[0] == runs[1]
    assert len({*runs[0], *runs[2]}) == 204


def test_a_fixed_seed_gives_gymnasiums_episode_each_time():
    env = gymbal.to_ding(car)
    env.seed(4, dynamic_seed=False)
    np.testing.assert_array_equal(env.reset(), gymnasium.make("MountainCar-v0").reset(seed=4)[0])
    played = [episode(env, 20), episode(env, 20)]
    env.close()
    assert played == [episode(env, 20)] * 2


def test_the_global_generators_are_neither_seeded_nor_drawn_from():
    env, before = gymbal.to_ding(car), (np.random.get_state(), random.getstate())  # noqa: NPY002
    env.seed(4)
    episode(env), episode(env), env.close()
    np.testing.assert_equal((np.random.get_state(), random.getstate()), before)  # noqa: NPY002


def test_a_factory_is_called_only_when_needed_and_again_after_a_close():
    made = []
    env = gymbal.to_ding(lambda: made.append(counters(3)) or made[-1])
    env.seed(0), env.enable_save_replay(), repr(env), env.close()
    assert not made
    assert env.action_space.n == 2
    env.reset(), env.reset(), env.close(), env.close()
    with pytest.raises(gymbal.UsageError, match="closed"):
        made.pop().reset()
    with pytest.raises(gymbal.UsageError, match="call reset"):
        env.step(np.array([0]))
    assert not made
    assert env.reset() == 0
    assert len(made) == 1


@pytest.mark.parametrize("has_started", [False, True])
def test_a_live_env_is_closed_for_good(has_started):
    env = gymbal.to_ding(counters(3))
    if has_started:
        env.reset()
    env.close()
    with pytest.raises(gymbal.UsageError, match="closed"):
        env.reset()


@pytest.mark.parametrize("has_started", [False, True])
def test_each_episode_is_filmed_in_the_latest_folder(has_started):
    env = gymbal.to_ding(partial(counters, 3))
    if has_started:
        episode(env, 1)
    env.enable_save_replay()
    episode(env), env.close(), episode(env)
    env.enable_save_replay(replay_path="other")
    episode(env)
    films = [*Path("video").iterdir(), *Path("other").iterdir()]
    assert [film.parent.name for film in films] == ["video", "video", "other"]
    for film in films:
        assert [frame.mean() for frame in frames(film)] == pytest.approx([0, 10, 20, 30], abs=3)


def test_info_keeps_what_di_engine_can_turn_into_tensors():
    env = gymbal.to_ding(gymbal.make(Says(info={"cost": 2, "word": "a", "more": {"thing": object()}})))
    env.reset()
    assert env.step(0).info == {"cost": 2, "word": "a", "more": {}}


def test_an_episode_in_which_a_car_has_crashed_is_not_abnormal():
    env = gymbal.to_ding(CrashedInInfo(counters(1)))
    env.reset()
    assert env.step(0).info == {"crashed": True, "eval_episode_return": 1, "TimeLimit.truncated": False}


def test_choices_count_from_0_and_the_simulator_gets_its_own_numbers():
    simulator = Counter()
    simulator.action_space = spaces.Discrete(3, start=-1)
    env = gymbal.to_ding(gymbal.make(simulator))
    env.reset()
    for choice in range(3):
        env.step(np.array([choice]))
    assert (env.action_space.start, simulator.actions) == (0, [-1, 0, 1])


def test_options_reach_the_simulator():
    assert gymbal.to_ding(car).reset(low=-0.3, high=-0.3)[0] == np.float32(-0.3)


def test_a_mask_that_appears_later_is_refused():
    from tests.sources.games import Script

    env = gymbal.to_ding(gymbal.make(Script({"a": (0, 2)}, info={"action_mask": [1, 0]})))
    with pytest.raises(gymbal.UsageError, match="`legal` mask"):
        env.reset()


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (Counter, {}, "gymbal.make"),
        (lambda: Counter, {}, "gymbal.make"),
        (Nim, {}, "Versus"),
        (lambda: Nim, {}, "Versus"),
        (lambda: gymbal.Versus(Nim(), lambda step: np.zeros(2, int)), {}, "`legal` mask"),
        (lambda: partial(counters, 3, 3), {}, "made 2 worlds"),
        (lambda: Relay, {}, "one agent"),
        (lambda: car, {"dead": "skip"}, "value of dead"),
        (lambda: car, {"name": 3}, "must be a string"),
        (lambda: car, {"name": "base"}, "another name"),
    ],
)
def test_what_di_engine_cannot_take_is_refused(build, arguments, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.to_ding(build(), **arguments).reset()
