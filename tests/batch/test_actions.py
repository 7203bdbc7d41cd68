import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.batch.actions import illegal_rows
from gymbal.testing import Counter, Nim
from tests.toys import NESTED, Echo

pytestmark = pytest.mark.both

BOX, BYTES = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (1,), np.uint8)
DIALS = spaces.MultiDiscrete([2, 5])


class Lenient(Echo):
    def step(self, action):
        return action, 0.0, False, False, {}


@pytest.mark.parametrize(
    ("space", "actions", "message"),
    [
        (spaces.Discrete(2), [0], r"shape \(1,\), but 2 rows .* need \(2,\)"),
        (spaces.Discrete(2), [0, 1, 0], r"shape \(3,\)"),
        (spaces.Discrete(2), [[0], [1]], r"shape \(2, 1\)"),
        (spaces.Discrete(2), np.array([0, 2]), "world 1: action 2 is outside"),
        (spaces.Discrete(2), np.array([-1, 0]), "world 0: action -1 is outside"),
        (spaces.Discrete(2, start=5), np.array([5, 0]), "world 1: action 0 is outside"),
        (spaces.Discrete(2), [0, 0.5], "world 1: .* not a whole number"),
        (spaces.Discrete(2), [0, np.nan], "world 1: .* not a number"),
        (spaces.Discrete(2), ["0", "1"], "array of numbers"),
        (spaces.Discrete(2), None, "array of numbers"),
        (BOX, np.array([[0, 0], [0, np.nan]], np.float32), "world 1: .* not a number"),
        (BOX, [[0, 0], [0]], "not an array of numbers"),
        (BOX, [0, 0], r"shape \(2,\)"),
        (BYTES, [[0], [300]], "world 1: .* does not fit"),
        (DIALS, np.array([[0, 4], [2, 0]]), "world 1: .* is outside"),
        (spaces.MultiBinary(1), np.array([[0], [2]], np.int8), "world 1: .* is outside"),
        (spaces.Dict({"a": BOX}), {"b": np.zeros((2, 2))}, r"keys \['a'\], not \['b'\]"),
        (spaces.Tuple([DIALS, DIALS]), np.zeros((2, 2, 2), int), "tuple of 2 parts"),
    ],
)
def test_a_bad_action_is_refused_by_its_cause(space, actions, message):
    with gymbal.make(lambda: Echo(space), 2) as env:
        env.reset(seed=0)
        for stepper in (env, gymbal.AutoReset(env)):
            with pytest.raises(gymbal.UsageError, match=message):
                stepper.step(actions)


@pytest.mark.parametrize("workers", [0, 2])
def test_no_world_moves_when_one_action_is_bad(workers):
    with gymbal.make(Counter, 3, workers=workers) as env:
        env.reset()
        with pytest.raises(gymbal.UsageError):
            env.step([0, 1, 2])
        assert env.get_attr("actions") == [[], [], []]
        assert env.step([0, 1, 1]).observation.ravel().tolist() == [1, 1, 1]


def test_an_illegal_action_is_refused_with_the_legal_ones():
    with gymbal.make(Nim(2, stones=2)) as env:
        env.reset()
        with pytest.raises(gymbal.UsageError, match=r"world 1 \(row 2\): action 2 is illegal.*\[0 1\]"):
            env.step([0, 0, 2, 0])


def test_box_actions_are_cast_and_pass_their_bounds():
    with gymbal.make(lambda: Lenient(BOX)) as env:
        env.reset()
        assert env.step([[np.inf, 7.1]]).observation.tolist() == [[np.inf, np.float32(7.1)]]


def test_each_dial_has_its_own_range():
    with gymbal.make(lambda: Echo(DIALS)) as env:
        env.reset()
        assert env.step(np.array([[1, 4]])).observation.tolist() == [[1, 4]]


def test_a_simulator_that_edits_its_action_leaves_the_callers_alone():
    class Edits(Lenient):
        def step(self, action):
            action *= 0
            return super().step(action)

    actions = np.ones((2, 2), np.float32)
    with gymbal.AutoReset(gymbal.make(lambda: Edits(BOX), 2)) as env:
        env.reset()
        env.step(actions)
    assert (actions == 1).all()


def test_a_bad_leaf_of_a_nest_is_named():
    with gymbal.make(lambda: Echo(NESTED), 2) as env:
        actions = gymbal.random_policy(env.spec, 0)(env.reset())
        actions["more"]["dials"][1, 0] = 0
        with pytest.raises(gymbal.UsageError, match=r"world 1: action\.more\.dials"):
            env.step(actions)


@pytest.mark.parametrize(
    ("space", "actions", "expected"),
    [
        (spaces.Discrete(5, start=3), [3, 4, 7, 8, 2, np.nan], [True, False, True, True, True, True]),
        (spaces.MultiDiscrete([3, 2]), [[1, 0], [0, 0], [1, 1], [3, 0]], [False, True, True, True]),
        (spaces.MultiDiscrete([[3], [2]], start=[[1], [5]]), [[[2], [5]], [[2], [6]]], [False, True]),
    ],
)
def test_a_row_is_illegal_if_any_part_of_its_action_is(space, actions, expected):
    legal = np.tile([False, True, False, True, False], (len(actions), 1))
    assert illegal_rows(space, np.array(actions), legal).tolist() == expected
