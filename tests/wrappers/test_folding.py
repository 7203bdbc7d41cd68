"""Several steps folded into one, by ActionRepeat and Chunked, keep the contract."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gymbal
from gymbal.testing import Counter, Respawn, conformance
from tests.toys import zeros

FOLDS = [gymbal.ActionRepeat, gymbal.Chunked]
LIVES = st.text("x.", min_size=8, max_size=8)


def lives(env):
    """Each row's episodes in one of its world: the first and last observation, return, flag and success."""
    monitor, policy = gymbal.Monitor(env), gymbal.random_policy(env.spec, 0)
    found, step = defaultdict(list), monitor.reset()
    while True:
        for row in np.flatnonzero(step.terminated | step.truncated):
            last = [
                np.nan_to_num(monitor.last[name][row])
                for name in ("return", "success_once", "success_at_end")
            ]
            found[row].append((step.observation[row, 0], step.terminated[row], *last))
        if step.world_done.all():
            return found
        step = monitor.step(policy(step))


@pytest.mark.parametrize("fold", FOLDS)
@pytest.mark.parametrize("n", [2, 3, 4, 20])
def test_agents_who_come_back_conform(fold, n):
    conformance(lambda: fold(gymbal.make(Respawn, 3), n), steps=30)


@pytest.mark.parametrize("fold", FOLDS)
def test_a_fold_conforms_within_other_wrappers(fold):
    def stack():
        return gymbal.Monitor(gymbal.TimeLimit(gymbal.ActionRepeat(fold(gymbal.make(Respawn, 3), 2), 2), 4))

    conformance(stack, steps=30)


@given(st.lists(LIVES, min_size=1, max_size=3), st.sampled_from(FOLDS), st.integers(1, 6), st.integers(1, 2))
def test_lives_returns_and_successes_are_as_without_the_wrapper(script, fold, n, outer):
    def make():
        return gymbal.make(Respawn(script))

    assert lives(gymbal.ActionRepeat(fold(make(), n), outer)) == lives(make())


def test_an_agent_who_comes_back_within_a_repeat_gets_its_first_step_from_the_next_call():
    env = gymbal.ActionRepeat(gymbal.make(Respawn(["x.xxxx", "xxxxxx"])), 4)
    env.reset()
    death, birth = env.step([0, 0]), env.step([0, 0])
    assert death.observation.ravel().tolist() == [1, 2]
    assert (death.terminated.tolist(), death.acting.tolist()) == ([True, False], [False, False])
    assert birth.observation.ravel().tolist() == [2, 2]
    assert (birth.valid.tolist(), birth.first.tolist()) == ([True, False], [True, False])
    assert birth.acting.all()


def test_an_agent_who_leaves_for_good_does_not_shorten_a_repeat():
    env = gymbal.ActionRepeat(gymbal.make(Respawn(["x.....", "xxxxxx"])), 4)
    assert (env.reset() and env.step([0, 0])).observation.ravel().tolist() == [1, 4]


@pytest.mark.parametrize("fold", FOLDS)
@pytest.mark.parametrize("info", [lambda hit: {"hit": 2.0 * hit}, lambda hit: {"hit": True} if hit else {}])
def test_a_success_of_any_name_that_comes_and_goes_counts_once_and_not_at_the_end(fold, info):
    class Touches(Counter):
        def step(self, action):
            return *super().step(action)[:4], info(self.steps == 2)

    env = gymbal.make(lambda: fold(gymbal.make(Touches), 3), 2)
    report = gymbal.evaluate(env, gymbal.random_policy(env.spec), 2, success_key="hit")
    assert (report.success_once.tolist(), report.success_at_end.tolist()) == ([[1], [1]], [[0], [0]])


@pytest.mark.parametrize("fold", FOLDS)
def test_a_step_lasts_as_long_as_those_that_it_folds(fold):
    assert fold(gymbal.make(Counter), 4).spec.render_fps == 10 / 4


def test_a_crash_within_a_repeat_is_no_ending():
    class Fails(Counter):
        def step(self, action):
            assert self.steps == 0
            return super().step(action)

    env = gymbal.ActionRepeat(gymbal.make(Fails, on_error="restart"), 3)
    step = env.step(zeros(env.reset()))
    assert (step.crashed.tolist(), step.reward.tolist()) == ([True], [1])
