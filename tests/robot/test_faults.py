import threading

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import gymbal
from gymbal import ControlError, Controller
from gymbal import transforms as T
from tests.robot.scripted import Clock, Gated, at, play, ramp

SPACES = {"observation": Dict(joints=Box(-9, 9, (2,)), force=Box(-9, 9, ())), "action": Box(-9, 9, (2,))}
JOINTS, FORCE = "observation.joints", "observation.force"
GOOD = {JOINTS: np.float32([1, 2]), FORCE: 0.5}


def counting(_):
    return np.arange(8.0).reshape(4, 2)


@pytest.mark.parametrize("spaces", [None, SPACES])
@pytest.mark.parametrize(
    ("sensors", "message"),
    [
        (GOOD | {JOINTS: np.float32([1, np.nan])}, "joints holds NaN"),
        (GOOD | {FORCE: float("inf")}, "force holds infinity"),
        (GOOD | {JOINTS: np.zeros((1, 2))}, r"joints has shape \(1, 2\), but it should be \(2,\)"),
        (GOOD | {JOINTS: None}, "joints is missing"),
        (GOOD | {JOINTS: [1, None]}, "joints must be an array of numbers"),
        (GOOD | {JOINTS: "timeout"}, "joints has shape"),
        ({FORCE: 0.5}, "joints is missing"),
    ],
)
def test_a_bad_sensor_is_refused_also_where_no_inference_starts_and_leaves_no_trace(spaces, sensors, message):
    with Controller(gymbal.Pipeline([], spaces), counting) as robot:
        robot(GOOD)
        with pytest.raises(ControlError, match=message):
            robot(sensors)
        assert robot(GOOD)["action"].tolist() == [2, 3]


@pytest.mark.parametrize("spaces", [None, SPACES])
def test_a_sensor_that_the_pipeline_names_must_be_in_the_first_frame(spaces):
    robot = Controller(gymbal.Pipeline([T.Scale([JOINTS, FORCE], 2)], spaces), counting)
    with robot, pytest.raises(ControlError, match="joints is missing"):
        robot({FORCE: 0.5})


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ({"observation": 10, FORCE: 9.5}, "force is 0.5 s old"),
        (9, "joints is 1 s old"),
        ({JOINTS: 10}, "needs the time of the sensor observation.force"),
        (None, "needs the time"),
        (1.7e9, "by that clock"),
        (np.nan, "by that clock"),
    ],
)
def test_max_age_refuses_a_reading_that_is_old_or_of_unknown_age(times, message):
    with Controller(None, counting, max_age=0.25, clock=lambda: 10) as robot:
        robot(GOOD | {"task": "wave"}, times={"observation": 9.75})
        with pytest.raises(ControlError, match=message):
            robot(GOOD | {"task": "wave"}, times=times)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([[0, 0], [0, np.nan]], "returned NaN in action"),
        ([[np.inf, 0]], "returned infinity"),
        ([0.5, 0.5], r"a chunk is \[n, "),
        (np.zeros((1, 4, 2)), r"a chunk is \[n, "),
        (np.zeros((0, 2)), "as an array"),
        (None, "as an array"),
    ],
)
@pytest.mark.parametrize("spaces", [None, SPACES])
def test_a_bad_chunk_gives_no_command_even_if_a_clip_would_hide_it(spaces, answer, message):
    robot = Controller(gymbal.Pipeline([T.Clip("action", -1, 1)], spaces), lambda _: answer)
    with robot, pytest.raises(ControlError, match=message):
        robot(GOOD)


@pytest.mark.parametrize(
    ("space", "answer", "message"),
    [
        (Discrete(2), [0, 2], "outside Discrete"),
        (Discrete(2), [0.5], "outside Discrete"),
        (Box(0, 255, (1,), np.uint8), [[300]], "outside Box"),
        (Box(-1, 1, (1,)), [[1e300]], "infinity"),
        (Dict(a=Discrete(2), b=Discrete(2)), {"action.a": [0]}, "action.b has a space"),
        (Dict(a=Discrete(2), b=Discrete(2)), {"action.a": [0], "action.b": [0, 0]}, "unequal length"),
        (Discrete(2), {"actions": [0]}, "returned 'actions'"),
    ],
)
def test_a_chunk_must_fit_the_spaces(space, answer, message):
    robot = Controller(gymbal.Pipeline([], {"action": space}), lambda _: answer)
    with robot, pytest.raises(ControlError, match=message):
        robot(GOOD)


@pytest.mark.parametrize("options", [{}, {"ensemble": 0}, {"max_change": 1}])
def test_a_quaternion_of_zeros_gives_no_command(options):
    robot = Controller(
        [T.Rotation("action", "quat_xyzw", "quat_xyzw")], lambda _: np.zeros((2, 4)), **options
    )
    with robot, pytest.raises(ControlError, match="no rotation"):
        robot(GOOD)


def test_an_error_in_the_policys_thread_is_raised_by_the_next_call_and_drops_the_old_chunk():
    policy = Gated(lambda sample: ramp(sample) + 0 // (int(sample["observation"].item()) - 1))
    with Controller(None, policy, asynchronous=True) as robot:
        robot(at(0)), robot(at(1))
        policy.answer(robot)
        with pytest.raises(ControlError, match="the policy raised ZeroDivisionError") as caught:
            robot(at(2))
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
        assert robot(at(3))["action"] == 300


@pytest.mark.parametrize("hold", [0, 2])
def test_a_chunk_that_has_run_out_is_an_error_or_is_held_for_a_bounded_time(hold):
    policy, clock = Gated(lambda sample: ramp(sample, 9 if sample["observation"] else 2)), Clock()
    with Controller(None, policy, asynchronous=True, hold=hold, clock=clock) as robot:
        sent = play(robot, policy, clock, lambda sent: at(len(sent)), 2 + hold, delay=99)
        assert [each["action"].item() for each in sent] == [0, 1] + [1] * hold
        with pytest.raises(ControlError, match="run out"):
            robot(at(9))
        assert robot.summary()["ran_out"] == 1 + hold
        policy.answer(robot)
        assert robot(at(9))["action"] == 102 + hold
        policy.free()


def test_a_policy_that_hangs_in_its_thread_is_named_once_the_timeout_has_passed():
    policy, clock = Gated(ramp), Clock()
    with Controller(None, policy, asynchronous=True, clock=clock) as robot:
        robot(at(0)), robot(at(1))
        assert policy.entered.acquire(timeout=60)
        clock.time = 31
        for message in "not answered within timeout=30 s", "still in the call":
            with pytest.raises(ControlError, match=message):
                robot(at(2))
        policy.free()


def test_a_call_that_waits_gives_up_on_a_policy_that_hangs():
    freed = threading.Event()
    with Controller(None, lambda _: freed.wait(), timeout=0) as robot:
        with pytest.raises(ControlError, match="hangs"):
            robot(at(0))
        freed.set()


@pytest.mark.parametrize(
    ("command", "message"), [([0, np.nan], "NaN"), ([0], "has shape"), ([0, 11], "further than max_change")]
)
def test_no_command_follows_a_start_that_cannot_be_true(command, message):
    with Controller(gymbal.Pipeline([], SPACES), counting, max_change=1) as robot:
        robot.reset(command)
        for _ in range(2):
            with pytest.raises(ControlError, match=message):
                robot(GOOD)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"execute": 0}, "execute must be"),
        ({"execute": 5}, "only 4 actions"),
        ({"ensemble": True}, "ensemble must be"),
        ({"ensemble": 0, "newest": [2]}, "newest has"),
        ({"max_change": -1}, "above 0"),
        ({"max_change": [1, 1, 1]}, "max_change have shape"),
        ({"max_change": {"actoin": 1}}, "close matches: action"),
        ({"hold": np.inf}, "hold must be"),
    ],
)
def test_settings_that_make_no_sense_are_refused_before_any_command(options, message):
    with pytest.raises(gymbal.UsageError, match=message), Controller(None, counting, **options) as robot:
        robot(GOOD)
