import math
import random
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st
from numba.experimental import jitclass
from numpy.random import rand

import gymbal
from gymbal.compiled import Simulator, cos, sin
from gymbal.testing import conformance


def reset(world):
    world.x = world.uniform(2.0, 5.0)
    world.y = world.normal(1.0, 2.0)


def step(world, action):
    if world.fault == 1:
        raise ValueError("the walker fell")
    world.x += math.nan if world.fault == 2 else world.stride * action[0]
    world.y += action[1]
    return (math.nan if world.fault == 3 else -1.0), world.x > 9


WALK = Simulator(
    observation_space=spaces.Box(-np.inf, np.inf, (2,), np.float64),
    action_space=spaces.MultiDiscrete([3, 2], start=[0, -1]),
    state=["x", "y"],
    parameters={"stride": 1.0, "fault": 0},
    reset=reset,
    step=step,
    observe=lambda world: (world.x, world.y),
    max_episode_steps=6,
)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_simulator_conforms(workers):
    conformance(lambda: gymbal.make(WALK, 5, workers=workers))


def test_each_world_has_its_parameters_and_numpys_generator():
    with gymbal.make(WALK, env_kwargs=[{}, {"stride": 10, "max_episode_steps": 1}]) as env:
        starts = [np.random.default_rng(seed).uniform(2, 5) for seed in (8, 2**70)]
        assert env.reset(seed=[8, 2**70]).observation[:, 0].tolist() == starts
        step = env.step([[2, 0], [2, 0]])
    assert step.observation[:, 0].tolist() == [starts[0] + 2, starts[1] + 20]
    assert step.terminated.tolist() == step.truncated.tolist() == [False, True]


def test_normal_has_its_mean_and_deviation():
    drawn = gymbal.make(WALK, 10_000).reset(seed=0).observation[:, 1]
    assert (drawn.mean(), drawn.std()) == pytest.approx((1, 2), abs=0.08)  # four standard errors


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"),
    [(1, "raised ValueError: the walker fell"), (2, r"\[0\] is NaN"), (3, "reward is NaN")],
)
def test_a_fault_names_its_world(fault, message, is_fused):
    with gymbal.make(WALK, 100) as env:
        env.set_attr("fault", fault, where=np.arange(100) == 70)
        env.reset()
        with pytest.raises(gymbal.SimulatorError, match=f"world 70: .*{message}"):
            (gymbal.AutoReset(env) if is_fused else env).step(np.zeros((100, 2), int))
        env.set_attr("fault", 0)
        env.reset()
        assert env.step(np.zeros((100, 2), int)).valid.all()


@pytest.mark.parametrize("fault", [1, 2, 3])
def test_with_restarts_a_fault_costs_only_its_own_world_an_episode(fault):
    actions, others = np.ones((100, 2), int) * [1, 0], np.arange(100) != 70
    with gymbal.make(WALK, 100) as calm, gymbal.make(WALK, 100, on_error="restart") as env:
        calm.reset(seed=0)
        start = env.reset(seed=0)
        env.set_attr("fault", fault, where=~others)
        step = env.step(actions)
        assert step.info["crashed"].tolist() == step.truncated.tolist() == (~others).tolist()
        assert (step.observation[70] == start.observation[70]).all()
        assert (step.observation[others] == calm.step(actions).observation[others]).all()
        env.set_attr("fault", 0)
        assert (env.reset(where=~others).observation[70] != start.observation[70]).all()
        assert env.step(actions).reward.tolist() == [-1] * 100


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "low", "high"), [(np.uint8, 0, 255), (np.int32, -(2**31), 2**31 - 1)])
def test_a_whole_number_that_its_dtype_cannot_hold_does_not_wrap(dtype, low, high):
    space = spaces.Box(low, high, (), dtype)
    with gymbal.make(replace(WALK, observation_space=space, observe=lambda world: world.stride), 70) as env:
        for value in (low, high):
            env.set_attr("stride", value)
            assert env.reset().observation.tolist() == [value] * 70
        for value in (low - 1, high + 1, 0.5):
            env.set_attr("stride", value, where=np.arange(70) == 33)
            with pytest.raises(gymbal.SimulatorError, match=r"world 33: .*cannot hold"):
                env.reset()


def test_the_kernel_refuses_a_bad_action_before_any_world_moves():
    with gymbal.AutoReset(gymbal.make(WALK, 100)) as auto:
        start, actions = auto.reset().observation, np.tile([1, 0], (100, 1))
        actions[99, 1] = 1
        with pytest.raises(gymbal.UsageError, match="world 99: action"):
            auto.step(actions)
        assert (auto.env.get_attr("state") == start).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": "x"}, "list of names"),
        ({"state": ["x", "steps"]}, "'steps' cannot name"),
        ({"parameters": {"stride": "far"}}, "stride must be a number"),
        ({"observation_space": spaces.Tuple([spaces.Discrete(2)])}, "must be one array"),
        (
            {"observe": lambda world: world.x},
            "^observe must return a tuple of 2 numbers, not float64, in .*test_kit",
        ),
        ({"step": lambda world, action: 1.0}, r"^step must return \(reward, terminated\).*, not float64, in"),
        ({"reset": lambda world: world.z}, "(?s)Numba cannot compile.*'z'"),
    ],
)
def test_a_bad_simulator_is_refused_by_its_cause(change, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(replace(WALK, **change))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": lambda world, action: None}, "step must return .*, not none"),
        ({"step": lambda world, action: (1.0, False, False)}, r"not \(float64, bool, bool\)"),
        ({"step": lambda world, action: (1.0, True) if world.x else 0.0}, "unify return type"),
        ({"observe": lambda world: np.array([world.x, world.y])}, "tuple of 2 numbers, not array"),
        ({"observe": lambda world: (np.sine(world.x), 0.0)}, "no attribute 'sine'"),
        ({"observe": lambda world: (world.x, world.z)}, r"(?s)'z'.*test_kit\.py"),
    ],
)
def test_a_wrong_result_gets_a_short_message(change, message):
    with pytest.raises(gymbal.UsageError, match=message) as caught:
        gymbal.make(replace(WALK, **change))
    assert "loops.py" not in str(caught.value)
    assert len(str(caught.value).splitlines()) < 20


def test_a_call_that_numba_cannot_compile_is_shown_at_the_users_line():
    with pytest.raises(gymbal.UsageError, match=r'(?s)abs\(.*test_kit\.py.*abs\("x"\)'):
        gymbal.make(replace(WALK, observe=lambda world: (abs("x"), 0.0)))


@jitclass
class Die:
    def __init__(self):
        pass

    def roll(self):
        return random.random()


@pytest.mark.slow
@pytest.mark.parametrize(
    "observe",
    [
        lambda world: (np.random.normal(), 0.0),  # noqa: NPY002
        lambda world: (rand(), 0.0),  # noqa: NPY002
        lambda world: (random.random(), 0.0),
        lambda world: (Die().roll(), 0.0),
    ],
)
def test_a_generator_that_no_seed_reaches_is_refused_every_time(observe):
    for _ in range(2):
        with pytest.raises(gymbal.UsageError, match=r"world\.uniform"):
            gymbal.make(replace(WALK, observe=observe))


def test_unknown_names_are_refused():
    with pytest.raises(gymbal.UsageError, match="close matches: stride"):
        gymbal.make(WALK, env_kwargs={"strides": 1})
    with pytest.raises(gymbal.UsageError, match="unknown option 'low'"):
        gymbal.make(WALK).reset(options={"low": 1})


@given(st.floats(-1e6, 1e6) | st.floats(-7, 7))
@example(math.pi)
@example(318_309 * math.pi)
def test_sine_and_cosine_are_as_close_as_they_say(x):
    assert abs(sin(x) - math.sin(x)) <= 3e-16
    assert abs(cos(x) - math.cos(x)) <= 3e-16


def test_so_they_are_when_compiled():
    def scatter(world):
        world.x = world.uniform(-1.0, 1.0) * 10 ** world.uniform(-1.0, 6.0)

    space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    waves = replace(WALK, observation_space=space, reset=scatter, observe=lambda w: (w.x, sin(w.x), cos(w.x)))
    x, *ours = gymbal.make(waves, 5000).reset(seed=0).observation.T
    np.testing.assert_allclose(ours, [list(map(math.sin, x)), list(map(math.cos, x))], rtol=0, atol=3e-16)
