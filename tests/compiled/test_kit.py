import math
from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st

import gymbal
from gymbal.compiled import Simulator, cos, sin
from gymbal.testing import conformance
from tests.toys import python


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
        ({"observe": lambda world: world.x}, "observe must return a tuple of 2 numbers"),
        ({"reset": lambda world: world.z}, "(?s)Numba cannot compile.*'z'"),
    ],
)
def test_a_bad_simulator_is_refused_by_its_cause(change, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(replace(WALK, **change))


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


@pytest.mark.slow
def test_code_is_cached_on_disk_until_anything_that_it_reaches_changes(tmp_path):
    code = """
        import gymbal, helper
        from dataclasses import replace
        from tests.compiled.test_kit import WALK
        env = gymbal.make(replace(WALK, observe=lambda world: (helper.answer(), 0.0)))
        print("answer", env.reset().observation[0, 0])
    """

    def run(answer):
        (tmp_path / "helper.py").write_text(f"ANSWER = {answer}\ndef answer(): return ANSWER\n")
        said = python(code, NUMBA_CACHE_DIR=str(tmp_path / "cache"), NUMBA_DEBUG_CACHE="1")
        return said.splitlines()[-1], "data saved" in said, "data loaded" in said

    assert run(1.0) == ("answer 1.0", True, False)
    assert run(1.0) == ("answer 1.0", False, True)
    assert run(22.0) == ("answer 22.0", True, False)
