from fractions import Fraction

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from tests.toys import Says

pytestmark = pytest.mark.both

THREE, BYTES = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(0, 255, (3,), np.uint8)
STATE = spaces.Dict({"state": THREE})
PAIR = spaces.Tuple([spaces.Discrete(2)] * 2)


def step_with(space, entries, workers=0, is_fused=False):
    """One step of two worlds, of which the second returns `entries`."""
    settings = [{"space": space}, {"space": space, **entries}]
    with gymbal.make(Says, env_kwargs=settings, workers=workers) as env:
        stepper = gymbal.AutoReset(env) if is_fused else env
        stepper.reset()
        return stepper.step([0, 0])


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("space", "entries", "message"),
    [
        (THREE, {"observation": np.zeros(4)}, "observation has shape (4,), but its space says (3,)"),
        (THREE, {"observation": [7]}, "observation has shape (1,), but its space says (3,)"),
        (THREE, {"observation": np.array([np.inf, np.nan, 0], "f4")}, "observation[1] is NaN"),
        (THREE, {"observation": [0, 0, np.nan]}, "observation[2] is NaN"),
        (THREE, {"observation": [0, 1e39, 0]}, "observation[1] is 1e+39, which float32 cannot hold"),
        (THREE, {"observation": None}, "observation is None"),
        (BYTES, {"observation": [300.7, -1, 0.9]}, "observation[0] is 300.7, which uint8 cannot hold"),
        (BYTES, {"observation": [0, -1, 0]}, "observation[1] is -1, which uint8 cannot hold"),
        (BYTES, {"observation": [0, 0, 0.5]}, "observation[2] is 0.5, which uint8 cannot hold"),
        (STATE, {"observation": {"state": [1]}}, "observation.state has shape (1,)"),
        (STATE, {"observation": {}}, "observation.state is missing"),
        (PAIR, {"observation": (0,)}, "observation.1 is missing"),
        (PAIR, {"observation": (0, 1, 0)}, "observation has 3 parts, but its space says 2"),
        (spaces.Dict({"a": PAIR}), {"observation": {"a": [0, 1, 0]}}, "observation.a has 3 parts"),
        (None, {"reward": np.nan}, "reward is NaN"),
        (None, {"reward": -1e300}, "reward is -1e+300, which float32 cannot hold"),
        (None, {"reward": [1, 2]}, "reward has shape (2,)"),
        (None, {"reward": "1"}, "reward is '1'"),
        (None, {"terminated": None}, "terminated is None"),
        (None, {"truncated": 2}, "truncated is 2, which bool cannot hold"),
        (None, {"info": []}, "info is [], not a dict"),
        (None, {"extra": 1}, "it returned"),
    ],
)
def test_bad_data_is_an_error_that_names_the_world_and_the_key(space, entries, message, is_fused):
    with pytest.raises(gymbal.SimulatorError) as caught:
        step_with(space, entries, is_fused=is_fused)
    assert caught.value.world == 1
    assert str(caught.value).startswith(f"world 1: {message}")


def test_a_worker_numbers_the_world_as_the_whole_batch_does():
    with pytest.raises(gymbal.SimulatorError, match="world 1: reward is NaN"):
        step_with(None, {"reward": np.nan}, workers=2)


def test_values_that_fit_are_cast_and_infinities_pass():
    entries = {"observation": [0.1, -np.inf, 3], "reward": np.array([2.5]), "terminated": 1}
    step = step_with(THREE, entries)
    assert step.observation.dtype == step.reward.dtype == np.float32
    assert step.observation[1].tolist() == [np.float32(0.1), -np.inf, 3]
    assert step.reward.tolist() == [1, 2.5]
    assert step.terminated.tolist() == [False, True]
    assert step_with(BYTES, {"observation": [0.0, 255.0, 7.0]}).observation[1].tolist() == [0, 255, 7]
    assert step_with(None, {"reward": Fraction(1, 4)}).reward[1] == 0.25


def test_after_bad_data_only_a_full_reset_may_follow():
    with gymbal.make(lambda: Says(reward=np.nan), 2) as env:
        env.reset()
        with pytest.raises(gymbal.SimulatorError):
            env.step([0, 0])
        for call in (lambda: env.step([0, 0]), lambda: env.reset(where=[True, False])):
            with pytest.raises(gymbal.UsageError, match="reset of all worlds"):
                call()
        env.set_attr("entries", {})
        env.reset()
        assert env.step([0, 0]).reward.tolist() == [1, 1]
