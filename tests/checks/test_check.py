"""`check` on real simulators, and what it promises its caller."""

import random
from functools import partial

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal.checks.examine import examine
from gymbal.sources._common.options import Options
from tests.checks import faults
from tests.checks.forms import Vector, codes
from tests.checks.walks import MaskedForSb3, Walk, blank_at_a_fall, done, still, walk


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "CartPole-v1",
        "HalfCheetah-v5",
        "pettingzoo:classic/connect_four-v3",
        "compiled:MountainCar-v0",
        partial(gymnasium.make_vec, "CartPole-v1", 3),
    ],
)
def test_stock_simulators_get_no_finding(source):
    assert gymbal.check(source) == []


def test_a_camera_that_lags_by_one_reset_is_found():
    (finding,) = gymbal.check(faults.LaggingCamera, steps=200)
    assert finding.code == "leaky-reset"
    assert "differs already at the reset" in finding.seen
    assert "depends on the episode before" in finding.seen
    assert all(part in str(finding) for part in (finding.seen, finding.harm, finding.mend))


def test_the_callers_global_generators_are_left_as_they_were():
    before = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    assert codes(faults.SeedsNumpy, steps=100) == ["global-generator"]
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before  # noqa: NPY002


def test_an_exception_is_a_finding_with_the_simulators_own_traceback():
    (finding,) = gymbal.check(walk(reward=lambda self: 1 / (self.time - 3)))
    assert finding.code == "raises"
    assert finding.seen.startswith("At step 3 after reset(seed=0), it raised ZeroDivisionError")
    assert "walks.py" in finding.traceback
    assert "copies.py" not in finding.traceback


def test_a_result_of_the_wrong_form_is_a_finding():
    (finding,) = gymbal.check(walk(step=lambda self, action: Walk.step(self, action)[:4]))
    assert finding.code == "bad-result"
    assert "not (observation, reward, terminated, truncated, info)" in finding.seen


def test_it_closes_the_copies_that_it_built_and_leaves_a_live_one_open():
    closed = []
    closing = walk(close=lambda self: closed.append(self), edge=0.5)
    assert codes(closing(), steps=100) == []
    assert not closed
    assert codes(closing, steps=100) == []
    assert len(closed) == len(set(closed)) == 4


def test_a_factory_that_gives_one_simulator_twice_is_found():
    one = Walk()
    assert codes(lambda: one) == ["dependent-worlds"]


@pytest.mark.slow
def test_a_finding_names_its_entry_of_a_list():
    (finding,) = gymbal.check([Walk, Walk, faults.OneBuffer], steps=100)
    assert (finding.code, finding.seen[:8]) == ("reused-buffer", "Entry 2:")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("CartPoel-v1", {}, "CartPole"),
        (3, {}, "int"),
        (Walk, {"steps": 0}, "steps"),
        (Vector, {"env_kwargs": {"size": 2}}, "cannot be called with the env_kwargs"),
        (Walk(), {"env_kwargs": {"size": 2}}, "a live simulator takes no env_kwargs"),
    ],
)
def test_a_wrong_call_is_an_error_and_no_finding(source, options, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.check(source, **options)


def test_a_mask_in_sb3s_way_is_followed():
    assert gymbal.check(MaskedForSb3, steps=200) == []


@pytest.mark.parametrize(
    ("parts", "untested"),
    [
        ({"start": still, "noise": still}, "the seed: each gave the same episode"),
        ({"limit": 999, "ends": lambda self: (done(self), False)}, "no episode was truncated"),
        ({"observe": blank_at_a_fall, "limit": 999}, "terminations that show only zeros"),
    ],
)
def test_what_it_cannot_tell_from_a_fault_is_listed_as_untested(parts, untested):
    notes = examine(walk(**parts), None, 300, Options(None, False, False))
    assert not notes.findings
    assert any(untested in line for line in notes.untested)
