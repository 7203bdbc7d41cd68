"""SB3's attribute calls, by row."""

import threading

import gymnasium
import pytest

import gymbal
from gymbal.testing import Counter
from tests.toys import Relay, counters

pytestmark = pytest.mark.needs("stable-baselines3")


class Tally(Relay):
    """One simulator for two worlds, which counts its calls."""

    def __init__(self):
        super().__init__(2)
        self.calls = 0

    def add(self, amount, *, times=1):
        self.calls += amount * times
        return self.calls


class Locked(Counter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def test_attributes_are_read_and_set_by_index_in_any_order():
    env = gymbal.to_sb3(counters(2, 3, 4))
    assert env.get_attr("length", [2, 0, 2, -2]) == [4, 2, 4, 3]
    assert (env.get_attr("length", 1), env.get_attr("length", [])) == ([3], [])
    env.set_attr("length", 9, iter([2, 0]))
    assert env.get_attr("length") == [9, 3, 9]
    env.reset()
    assert env.env_method("_observe", indices=range(2)) == [[0], [0]]
    with pytest.raises(IndexError):
        env.get_attr("length", 3)


def test_the_rows_of_a_world_share_its_simulator():
    from tests.sources.games import Script

    env = gymbal.to_sb3(gymbal.make(lambda: Script({"a": (0, 2), "b": (0, 2)}), 3))
    env.set_attr("truncates", "a", 3)
    assert env.get_attr("truncates", [4, 2, 0, 3]) == [(), "a", (), "a"]


def test_a_simulator_of_several_worlds_is_asked_once_and_answers_for_all_of_its_rows():
    assert gymbal.to_sb3(Tally(), dead="pad").env_method("add", 2, times=3) == [6] * 4
    env = gymbal.to_sb3(gymbal.make(Tally, 6), dead="pad")
    assert env.env_method("add", 1, indices=[11]) == [1]
    assert env.env_method("add", 10, indices=[9, 0, 3, 10]) == [11, 10, 10, 11]
    assert env.get_attr("calls") == [10] * 4 + [0] * 4 + [11] * 4


@pytest.mark.parametrize("source", ["Pendulum-v1", "compiled:Pendulum-v1"])
@pytest.mark.parametrize("name", ["nothing", "action_masks"])
def test_what_is_not_there_is_an_attribute_error(source, name):
    env = gymbal.to_sb3(gymbal.make(source, 2))
    assert env.has_attr("g")
    assert not env.has_attr(name)
    for ask in (env.get_attr, env.env_method):
        with pytest.raises(AttributeError):
            ask(name)


def test_an_attribute_that_cannot_leave_its_worker_is_there_all_the_same():
    with gymbal.make(Locked, 1, workers=1) as inner:
        env = gymbal.to_sb3(inner)
        assert env.has_attr("lock")
        assert not env.has_attr("key")


def test_it_is_wrapped_in_a_monitor_and_in_gymbals_own_wrappers():
    from stable_baselines3.common.monitor import Monitor

    env = gymbal.to_sb3(gymbal.ActionRepeat(gymbal.TimeLimit(counters(2, 3), 5), 2))
    assert env.env_is_wrapped(Monitor) == [True, True]
    assert env.env_is_wrapped(gymbal.TimeLimit, 1) == [True]
    assert env.env_is_wrapped(gymnasium.wrappers.ClipAction) == [False, False]


class Reach(gymnasium.Env):
    place = gymnasium.spaces.Box(-9, 9, (1,))
    parts = dict.fromkeys(["achieved_goal", "desired_goal", "observation"], place)
    observation_space, action_space = gymnasium.spaces.Dict(parts), place

    def compute_reward(self, achieved, desired, info):
        return -abs(achieved - desired)


@pytest.mark.parametrize("key", ["reward", "observation", "observation.desired_goal"])
@pytest.mark.parametrize("wrap", [gymbal.Transformed, lambda env, stage: gymbal.Chunked(env, 2, stage)])
def test_hindsight_rewards_are_refused_where_the_pipeline_has_other_units(key, wrap):
    def scaling(key):
        return gymbal.to_sb3(wrap(gymbal.make(Reach), gymbal.transforms.Scale(key, 2)))

    assert scaling("observation.observation").env_method("compute_reward", 1, 3, {}) == [-2]
    with pytest.raises(gymbal.UsageError, match=f"HER .* changes {key}"):
        scaling(key).env_method("compute_reward", 1, 3, {})


def test_hindsight_rewards_are_refused_under_a_pipeline_in_a_factory():
    inner = gymbal.make(lambda: gymbal.Transformed(gymbal.make(Reach), gymbal.transforms.Scale("reward", 2)))
    with pytest.raises(gymbal.UsageError, match=r"HER .* changes reward"):
        gymbal.to_sb3(inner).env_method("compute_reward", 1, 3, {})


def test_hindsight_rewards_are_refused_once_a_users_wrapper_has_changed_a_reward():
    class Bonus(gymbal.Wrapper):
        def on_step(self, step):
            step.reward += step.valid & ~step.first
            return step

    env = gymbal.to_sb3(Bonus(counters(3)))
    env.reset(), env.step([0])
    with pytest.raises(gymbal.UsageError, match=r"HER .* changes reward"):
        env.env_method("compute_reward", 1, 3, {})


def test_a_learner_may_set_a_new_attribute():
    env = gymbal.to_sb3(counters(2, 3))
    env.set_attr("level", 4)
    assert env.get_attr("level") == [4, 4]
