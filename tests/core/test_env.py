import copy
import pickle
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.core.arguments import world_seeds
from gymbal.testing import Nim
from tests.toys import NESTED, Relay, counters


def test_a_spec_derives_its_sizes():
    spec = gymbal.Spec(
        num_envs=3, agents=("a", "b"), observation_space=NESTED, action_space=spaces.Discrete(4)
    )
    assert (spec.rows, spec.observation_size, spec.action_size) == (6, 6 + 3 + 4 + 8 + 4, 4)


def test_raw_reward_is_by_default_the_reward():
    step = Relay().reset()
    assert step.raw_reward is step.reward


def test_one_seed_spreads_over_the_worlds_and_nearby_runs_share_none():
    assert world_seeds(5, 3) == [5, (5 + 2654435761) % 2**31, (5 + 2 * 2654435761) % 2**31]
    assert len({*world_seeds(5, 4096), *world_seeds(6, 4096)}) == 8192


@pytest.mark.parametrize("seed", [-1, 1.5, "7", True, [1], [1, -2], [1, 2.0]])
def test_a_bad_seed_is_refused(seed):
    with counters(3, 3) as env, pytest.raises(gymbal.UsageError, match="seed"):
        env.reset(seed=seed)


@pytest.mark.parametrize("where", [[0, 1], [True], True, [[True], [True, False]]])
def test_where_must_be_a_mask(where):
    with counters(3, 3) as env, pytest.raises(gymbal.UsageError, match=r"bool mask of shape \(2,\)"):
        env.reset(where=where)


def test_calls_out_of_order_say_what_is_wrong():
    env = counters(3)
    for stepper in (env, gymbal.AutoReset(env)):
        with pytest.raises(gymbal.UsageError, match="before reset"):
            stepper.step([0])
    env.reset()
    env.close()
    for call in (lambda: gymbal.AutoReset(env).step([0]), env.render, lambda: env.get_attr("steps")):
        with pytest.raises(gymbal.UsageError, match="closed"):
            call()


def test_a_world_that_was_never_reset_waits():
    with counters(3, 3) as env:
        env.reset(where=[True, False])
        step = env.step([0, 0])
    assert step.observation.tolist() == [[1], [0]]
    assert step.valid.tolist() == step.acting.tolist() == [True, False]
    assert step.world_done.tolist() == [False, True]


def test_a_wrapper_forwards_no_unknown_attribute():
    inner = Nim(stones=4)
    wrapper = gymbal.Monitor(gymbal.Wrapper(inner))
    assert not hasattr(wrapper, "stones")
    assert wrapper.get_attr("stones") == [4]
    assert wrapper.unwrapped is inner


def test_a_simulator_error_crosses_processes_whole():
    error = pickle.loads(pickle.dumps(gymbal.SimulatorError("it fell", 3, "Traceback")))
    assert (error.world, error.traceback, str(error)) == (3, "Traceback", "world 3: it fell\n\nTraceback")


@pytest.mark.parametrize("source", ["CartPole-v1", "compiled:CartPole-v1"])
def test_the_callers_global_generator_is_untouched(source):
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    with gymbal.make(source, 2) as env:
        gymbal.evaluate(env, gymbal.random_policy(env.spec), 2)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


@pytest.mark.parametrize("build", [Nim, lambda: counters(3)])
@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [(0, None, "args must be a list"), ("ab", None, "args must be a list"), ([0], [1], "kwargs must be")],
)
def test_the_arguments_of_a_call_come_in_a_list_and_a_dict(build, args, kwargs, message):
    with build() as env, pytest.raises(gymbal.UsageError, match=message):
        env.call("step", args, kwargs)


def test_a_copy_of_a_batch_is_refused_with_a_way_out():
    with pytest.raises(gymbal.UsageError, match="cannot be copied: make another"):
        copy.deepcopy(gymbal.Monitor(gymbal.make("CartPole-v1")))


@pytest.mark.both
@pytest.mark.parametrize("seed", [2**31, 3_000_000_000, 2**64 + 1])
def test_a_large_seed_replays_gymnasiums_and_shares_no_world_with_a_small_one(seed):
    with gymbal.make("CartPole-v1", 3) as env:
        large, small = (env.reset(seed=each).observation for each in (seed, seed % 2**31))
    assert large[0].tolist() == gymnasium.make("CartPole-v1").reset(seed=seed)[0].tolist()
    assert (large != small).all()


def test_an_envs_attributes_follow_dots_and_are_made_only_on_request():
    source = Nim()
    source.rules = types.SimpleNamespace(most=3)
    env = gymbal.Monitor(gymbal.make(source))
    env.set_attr("rules.most", 2)
    assert env.get_attr("rules.most") == [source.rules.most] == [2]
    for name in "stone", "rules.least", "rule.most":
        with pytest.raises(gymbal.UsageError, match="attribute"):
            env.set_attr(name, 1)
    env.set_attr("rules.least", 1, create=True)
    assert source.rules.least == 1
