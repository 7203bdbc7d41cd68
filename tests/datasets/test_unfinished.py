"""Episodes that a reset or `close` ends, as in teleoperation."""

from functools import partial

import pytest

import gymbal
from gymbal.testing import Counter, Nim
from tests.datasets.folders import FORMATS, Cameras
from tests.toys import zeros

pytestmark = pytest.mark.slow  # PyArrow takes a while to import


def operate(env, lengths, **options):
    """For each episode in the dataset: its length, and whether it is truncated and marked at its end."""
    with gymbal.Record(env, "set", **options) as recorder:
        for length in lengths:
            step = recorder.reset()
            for _ in range(length):
                step = recorder.step(gymbal.random_policy(env.spec, 0)(step))
    found = []
    for episode in gymbal.read_episodes("set"):
        flags = {key.removeprefix("next."): x for key, x in episode.items()}
        last = len(flags["reward"]) - 1
        found.append(
            (last + 1, flags["truncated"][last], "unfinished" in flags and flags["unfinished"][last])
        )
    return found


@pytest.mark.parametrize("format", FORMATS)
def test_an_operators_reset_and_close_end_episodes_that_are_kept_truncated_and_marked(format):
    arm = gymbal.make(partial(Cameras, 10**6))
    assert operate(arm, [3, 0, 5, 2], format=format) == [(3, True, True), (5, True, True), (2, True, True)]


@pytest.mark.parametrize(
    ("unfinished", "limit", "expected"),
    [
        ("auto", None, [(2, True, True), (4, False, False)]),
        ("auto", 9, [(4, False, False)]),
        ("drop", None, [(4, False, False)]),
        ("keep", 9, [(2, True, True), (4, False, False), (3, True, True)]),
    ],
)
def test_auto_keeps_them_only_without_a_time_limit_and_until_the_simulator_ends_one(
    unfinished, limit, expected
):
    env = gymbal.make(partial(Counter, 4, "terminated"))
    assert (
        operate(gymbal.TimeLimit(env, limit) if limit else env, [2, 4, 3], unfinished=unfinished) == expected
    )


def test_a_move_whose_outcome_is_not_known_yet_is_no_frame():
    with gymbal.Record(gymbal.make(Nim(1, stones=9)), "set", format="minari") as env:
        step = env.reset()
        for _ in range(2):
            step = env.step(zeros(step))
    (episode,) = gymbal.read_episodes("set")
    assert (episode["observation"].ravel().tolist(), episode["action"].tolist()) == ([9, 7], [0])


def test_ctrl_c_within_a_step_keeps_the_demonstration_up_to_the_step_before():
    class Arm(Cameras):
        def step(self, action):
            if self.time == 3:
                raise KeyboardInterrupt
            return super().step(action)

    with pytest.raises(KeyboardInterrupt):
        operate(gymbal.make(partial(Arm, 10**6)), [9], format="minari")
    (episode,) = gymbal.read_episodes("set")
    assert (episode["observation.state"][:, 1].tolist(), episode["reward"].tolist()) == (
        [0, 1, 2, 3],
        [1] * 3,
    )
