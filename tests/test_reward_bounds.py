"""A declared `reward_space` stays true through wrappers, joined batches and shared pipelines."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal import transforms as T
from gymbal.compiled.worlds.mountain_car import MOUNTAIN_CAR
from tests.toys import counters, limited


def paying(low, high):
    return limited(counters(3), reward_space=spaces.Box(low, high, ()))


def bounds(env):
    return env.spec.reward_space.low, env.spec.reward_space.high


@pytest.mark.parametrize(("one", "four"), [((-1, 0), (-4, 0)), ((1, 2), (1, 8)), ((-3, -2), (-12, -2))])
def test_a_repeat_pays_for_one_step_or_for_all(one, four):
    assert bounds(gymbal.ActionRepeat(paying(*one), 4)) == four


def test_a_batch_holds_the_rewards_of_all_its_worlds():
    assert bounds(gymbal.make([lambda: paying(-1, 1), lambda: paying(0, 5)])) == (-1, 5)


def test_a_saved_pipeline_serves_a_simulator_that_declares_other_bounds():
    first = gymbal.Transformed(paying(0, 4), [T.Rescale("reward")])
    assert bounds(first) == (-1, 1)
    first.pipeline.save("pipeline.safetensors")
    second = gymbal.Transformed(counters(3), gymbal.Pipeline.load("pipeline.safetensors"))
    second.reset()
    assert (second.step([0]).reward.item(), bounds(second)) == (-0.5, (-np.inf, np.inf))


def test_a_shared_pipeline_that_leaves_rewards_alone_shows_each_simulators_bounds():
    stages = [T.Scale("observation", 2)]
    shown = [bounds(gymbal.Transformed(env, stages)) for env in (counters(3), paying(0, 4))]
    assert shown == [(-np.inf, np.inf), (0, 4)]


def test_a_compiled_simulator_declares_one_reward():
    with pytest.raises(gymbal.UsageError, match=r"Box of shape \(\)"):
        replace(MOUNTAIN_CAR, reward_space=(-1, 0))
