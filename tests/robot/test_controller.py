import copy
import gc
import sys
import threading

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import gymbal
from gymbal import Controller
from gymbal import transforms as T
from tests.robot.scripted import Clock, Gated, at, play, ramp
from tests.toys import python

LINE = {"observation": Box(-99, 99, (1,)), "action": Box(-1e4, 1e4, (1,))}


def run(robot, steps):
    with robot:
        return [robot(at(time))["action"].item() for time in range(steps)]


def late(delay, steps, pipeline=None, function=ramp, **options):
    policy, clock = Gated(function), Clock()
    with Controller(pipeline, policy, asynchronous=True, clock=clock, **options) as robot:
        commands = play(robot, policy, clock, lambda sent: at(len(sent)), steps, delay)
        policy.free()
        return [each["action"].item() for each in commands], robot.summary(), policy


def test_it_plays_a_chunk_to_its_end_or_asks_again_after_execute():
    assert run(Controller(None, ramp), 8) == [0, 1, 2, 3, 4, 5, 600, 601]
    assert run(Controller(None, ramp, execute=3), 7) == [0, 1, 2, 300, 301, 302, 600]


@pytest.mark.parametrize("m", [0, 0.01, -0.7, 50])
def test_an_ensemble_weighs_the_chunks_that_cover_a_step_oldest_first(m):
    for time, command in enumerate(run(Controller(None, ramp, ensemble=m), 10)):
        votes = [100 * frame + time - frame for frame in range(max(time - 5, 0), time + 1)]
        assert command == pytest.approx(np.average(votes, weights=np.exp(-m * np.arange(len(votes)))))


def test_a_late_chunk_loses_the_actions_whose_time_has_passed():
    commands, summary, _ = late(2, 9, execute=3)
    assert commands == [0, 1, 2, 3, 4, 302, 303, 304, 602]
    assert summary == {
        **{"commands": 9, "chunks": 3, "ran_out": 0, "max_delay": 2},
        **{"latency": 2, "mean_latency": 4 / 3, "max_latency": 2},
    }


def test_by_default_a_policy_in_its_thread_is_asked_whenever_it_is_free():
    assert late(3, 9)[0] == [0, 1, 2, 3, 103, 104, 105, 403, 404]


def test_a_late_chunk_is_anchored_on_the_frame_that_it_answers():
    commands, *_ = late(3, 8, [T.Relative("action", "observation")], lambda _: np.zeros((8, 1)), execute=4)
    assert commands == [0] * 7 + [4]


def test_history_sees_every_frame_though_the_caller_reuses_its_buffer():
    pipeline = gymbal.Pipeline([T.Stack("observation", 2), T.Stack("observation", 2)], LINE)
    policy, clock, buffer = Gated(lambda _: np.zeros((9, 1))), Clock(), np.zeros(1, np.float32)

    def sense(sent):
        buffer[0] = len(sent)
        return {"observation": buffer}

    with Controller(pipeline, policy, execute=5, asynchronous=True, clock=clock) as robot:
        play(robot, policy, clock, sense, 14, 3)
    stacks = [each["observation"].ravel().tolist() for each in policy.samples]
    assert stacks == [[0, 0, 0, 0], [3, 4, 4, 5], [8, 9, 9, 10]]


def test_a_transform_that_remembers_without_declaring_it_also_sees_every_frame():
    class Total(T.Transform):
        def apply(self, sample, context):
            sample["observation"] = context.recall("sum", np.zeros(1, np.float32)) + sample["observation"]
            context.remember("sum", sample["observation"])

        def invert(self, sample, context):
            pass

    assert run(Controller([Total("observation")], ramp, execute=4), 5)[-1] == 100 * (1 + 2 + 3 + 4)


def test_reset_drops_the_history_the_chunk_and_an_answer_on_its_way():
    policy = Gated(lambda sample: ramp({"observation": sample["observation"].sum(0)}))
    pipeline = gymbal.Pipeline([T.Stack("observation", 2)], LINE)
    with Controller(pipeline, policy, ensemble=0, asynchronous=True) as robot:
        robot(at(1)), robot(at(2))
        assert policy.entered.acquire(timeout=60)
        robot.reset()
        policy.free()
        assert [robot(at(7))["action"].item() for _ in range(3)] == [1400, 1401, 1402]
        policy.free()


def test_chosen_dimensions_and_choices_are_left_to_the_newest_chunk():
    def policy(sample):
        frame = sample["observation"].item()
        ticks = np.full((3, 1), 10 * frame)
        return {"action.arm": np.full((3, 2), frame), "action.mode": [frame] * 3, "action.ticks": ticks}

    space = Dict(arm=Box(0, 9, (2,)), mode=Discrete(9), ticks=Box(0, 99, (1,), np.int16))
    pipeline = gymbal.Pipeline([], {"action": space})
    with Controller(pipeline, policy, ensemble=0, newest={"action.arm": [1]}) as robot:
        *_, command = (robot(at(time)) for time in (0, 1, 4))
    assert command["action.arm"].tolist() == pytest.approx([5 / 3, 4])
    assert (command["action.mode"], command["action.ticks"].tolist()) == (4, [17])


FORMS = {
    "quat_xyzw": ("as_quat", "from_quat", ()),
    "rotvec": ("as_rotvec", "from_rotvec", ()),
    "euler_ZYX": ("as_euler", "from_euler", ("ZYX",)),
}


@pytest.mark.needs("scipy")
@pytest.mark.parametrize("form", FORMS)
def test_rotations_are_averaged_and_limited_as_in_scipy_also_about_a_half_turn(form):
    from scipy.spatial.transform import Rotation

    write, read, axes = FORMS[form]
    turns = Rotation.from_rotvec(np.random.default_rng(0).normal([0, 0, np.pi], 0.3, (4, 3)))
    numbers = getattr(turns, write)(*axes) * (np.c_[[1, -1, 1, -1]] if form == "quat_xyzw" else 1)

    def commands(**options):
        def policy(sample):
            return [[7, *numbers[int(sample["observation"].item())]]] * 4

        with Controller([T.Rotation("action", form, form, start=1)], policy, **options) as robot:
            sent = np.array([robot(at(time))["action"] for time in range(4)])
        assert (sent[:, 0] == 7).all()
        return getattr(Rotation, read)(*axes, sent[:, 1:])

    mean = turns.mean(np.exp(-0.2 * np.arange(4)))
    assert (commands(ensemble=0.2)[3] * mean.inv()).magnitude() < 1e-9
    sent = commands(execute=1, max_change=0.05)
    np.testing.assert_allclose((sent[1:] * sent[:-1].inv()).magnitude(), 0.05)
    gaps = [(turns[1] * sent[time].inv()).magnitude() for time in (0, 1)]
    assert gaps[0] - gaps[1] == pytest.approx(0.05)


def follow(stage, space, start, targets, **options):
    """The commands for a chunk of these targets, from `start`."""
    spaces = None if space is None else {"observation": space, "action": space}
    with Controller(gymbal.Pipeline([copy.deepcopy(stage)], spaces), lambda _: targets, **options) as robot:
        robot.reset(start)
        return np.array([robot({"observation": start})["action"] for _ in targets])


@pytest.mark.parametrize(
    ("bound", "start", "offset", "expected"),
    [
        (np.pi, 3.0, 0.5, [3.1, 3.2 - 2 * np.pi]),  # a circle
        (2.9, 2.8, 0.7, [2.7, 2.6]),  # the target, -2.78, lies the long way round
        (2 * np.pi, 6.2, 0.5, [2 * np.pi] * 2),
        (None, 6.2, 0.5, [6.3, 6.4]),
    ],
)
def test_an_angle_jumps_by_a_turn_only_between_the_ends_of_a_circle(bound, start, offset, expected):
    stage, space = T.Relative("action", "observation", angles=[0]), bound and Box(-bound, bound, (1,))
    sent = follow(stage, space, [start], [[offset]] * 2, max_change=0.1)
    np.testing.assert_allclose(sent[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("form", ["quat_xyzw", "rotvec", "euler_xyz"])
def test_with_max_change_the_numbers_of_a_rotation_go_on_through_a_half_turn(form):
    angles = np.c_[[3.0, 3.1, 3.2, 3.3]]
    turns = angles * [1, 0, 0]
    raw = np.c_[np.sin(angles / 2) * [1, 0, 0], np.cos(angles / 2)] if form == "quat_xyzw" else turns
    sent = follow(T.Rotation("action", form, "rotvec"), None, raw[0], turns, max_change=np.inf)
    np.testing.assert_allclose(sent, raw, atol=1e-6)


def test_a_rotation_stops_at_its_bounds_and_stays_a_rotation():
    stage = T.Rotation("action", "euler_xyz", "rotvec")
    sent = follow(stage, Box(-2.9, 2.9, (3,)), [2.8, 0, 0], [[-2.8, 0, 0]], max_change=0.4)
    np.testing.assert_allclose(sent, [[2.9, 0, 0]], atol=1e-6)
    stage, space = T.Rotation("action", "quat_xyzw", "rotvec"), Box(0, np.float32([0.6, 1, 1, 1]))
    np.testing.assert_allclose(follow(stage, space, [0, 0, 0, 1], [[1.4, 0, 0]])[0, 3] ** 2, 1 - 0.6**2, 1e-4)
    space = Box(np.float32([-0.1, -1, -1, 0]), np.float32([0.1, 1, 1, 1]))
    assert follow(stage, space, [0, 0, 0, -1], [[0, 0, 0]], max_change=0.1).tolist() == [[0, 0, 0, 1]]
    with pytest.raises(gymbal.ControlError, match="further than max_change"):
        follow(stage, space, [0.6, 0, 0, 0.8], [[0, 0, 0]], max_change=0.1)


def test_a_chunk_that_is_whole_numbers_by_chance_does_not_spoil_the_next():
    def policy(sample):
        return [[4.5 if sample["observation"] else 4]] * 3

    assert run(Controller(None, policy, ensemble=0, max_change=1), 3) == [4, 4.5, 4.5]


def test_bounds_and_max_change_apply_after_averaging():
    pipeline = gymbal.Pipeline([], {"action": Box(-60, 60, (1,))})
    assert run(Controller(pipeline, ramp, ensemble=0), 3) == [0, 50.5, 60]
    assert run(Controller(pipeline, ramp, ensemble=0, max_change=25), 5) == [0, 25, 50, 60, 60]


def test_max_change_counts_from_the_command_that_reset_is_given():
    with Controller(None, lambda _: np.zeros((9, 2)), max_change=[1, np.inf]) as robot:
        robot.reset(command=[2.5, 2.5])
        first = robot(at(0))["action"]
        assert first.tolist() == [1.5, 0]
        first[:] = 99
        assert robot(at(0))["action"].tolist() == [0.5, 0]
        robot.reset()
        assert robot(at(0))["action"].tolist() == [0, 0]


def test_whole_numbers_move_by_whole_steps_and_do_not_wrap():
    pipeline = gymbal.Pipeline([], {"action": Box(0, 255, (2,), np.uint8)})
    with Controller(pipeline, lambda _: [[255, 0]] * 2, max_change=2.5) as robot:
        robot.reset([1, 254])
        np.testing.assert_array_equal(robot(at(0))["action"], np.uint8([3, 252]), strict=True)


def test_without_a_timeout_a_synchronous_policy_runs_in_the_callers_thread():
    threads = []
    run(
        Controller(
            None, lambda sample: threads.append(threading.current_thread()) or ramp(sample), timeout=None
        ),
        1,
    )
    assert threads == [threading.current_thread()]


def test_closing_ends_the_thread():
    before = set(threading.enumerate())
    robot = Controller(None, ramp)
    run(robot, 1)
    assert set(threading.enumerate()) <= before
    with pytest.raises(gymbal.UsageError, match="closed"):
        robot(at(0))


@pytest.mark.slow
def test_memory_is_flat():
    pipeline, blocks = gymbal.Pipeline([T.Stack("observation", 3)], LINE), []
    with Controller(pipeline, lambda _: np.zeros((40, 1)), execute=20, ensemble=0.1, max_change=1) as robot:
        for calls in (2000, 8000):
            for _ in range(calls):
                robot(at(0))
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 8000 / 20


@pytest.mark.slow
def test_it_needs_no_torch_and_no_compiler_and_a_hung_policy_lets_python_exit():
    code = """
import sys, threading, gymbal
from examples.robot_arm import Arm, POSE, TARGET, make_pipeline, predict

gate, (seen, _) = threading.Semaphore(1), Arm().reset()
policy = lambda sample: gate.acquire() and predict(sample)
robot = gymbal.Controller(make_pipeline(), policy, ensemble=0.1, asynchronous=True, max_change=0.1)
for _ in range(3):
    robot({POSE: seen["pose"], TARGET: seen["target"]})
assert not {"numba", "torch", "jax"} & set(sys.modules)
"""
    python(code)


@pytest.mark.needs("torch")
def test_a_torch_policy_may_return_a_tensor_with_a_gradient():
    import torch

    chunk = torch.ones(2, 1, dtype=torch.bfloat16, requires_grad=True)
    with Controller(None, lambda _: chunk * 2) as robot:
        assert robot({"observation": torch.zeros(1), "task": "wave"})["action"].tolist() == [2]
