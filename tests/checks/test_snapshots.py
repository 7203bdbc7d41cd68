"""`check` and the conformance suite find the state that a snapshot loses, and name it."""

import logging
import threading
from functools import partial

import numpy as np
import pytest

import gymbal
from gymbal.checks.examine import examine
from gymbal.sources._common.options import Options
from gymbal.testing import Counter, conformance
from tests.checks.forms import FORMS
from tests.checks.walks import Walk, walk

TALLY = [0]


def saving(*names):
    """A Walk whose own methods save these attributes."""
    return walk(
        time=0,
        edge=99,
        gymbal_get_state=lambda self: {name: getattr(self, name) for name in names},
        gymbal_set_state=lambda self, state: vars(self).update(state),
    )


def in_a_closure():
    """Each copy has a time of its own, so only a snapshot can show where that is kept."""
    clock = [0]

    def restart(self):
        Walk.restart(self)
        clock[0] = 0

    def ends(_):
        clock[0] += 1
        return False, clock[0] >= 20

    return walk(restart=restart, ends=ends)()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "name"),
    [
        (saving("place", "_np_random"), "the attribute Changed.time"),
        (saving("place", "time"), "the attribute Changed._np_random"),
        (saving("time", "_np_random"), "the attribute Changed.place"),
        (partial(FORMS["parallel"], saving("place", "_np_random")), "the attribute Changed.time"),
        (in_a_closure, "the closure variable clock"),
    ],
)
def test_check_finds_and_names_what_a_snapshot_loses(source, name):
    (finding,) = gymbal.check(source, steps=100)
    assert finding.code == "lost-state"
    assert name in finding.seen
    assert "_np_random_seed" not in finding.seen


@pytest.mark.slow
def test_check_names_a_global_that_copies_share():
    def reward(self):
        TALLY[0] = self.time + TALLY[0] * (self.time > 1)
        return float(TALLY[0])

    (finding,) = gymbal.check(walk(reward=reward), steps=100)
    assert finding.code == "dependent-worlds"
    assert "the global TALLY" in finding.seen


@pytest.mark.slow
def test_check_passes_methods_that_save_everything_and_only_notes_a_refusal():
    whole = examine(saving("place", "time", "_np_random"), None, 100, Options())
    assert not whole.findings
    assert not any(line.startswith("snapshots") for line in whole.untested)
    refused = examine(
        walk(__init__=lambda self: setattr(self, "link", iter(x for x in ()))), None, 100, Options()
    )
    assert not refused.findings
    assert any(line.startswith("snapshots") and "link" in line for line in refused.untested)


class Bonus(gymbal.Wrapper):
    """Pays each row the number of its steps so far, which its snapshot forgets."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = np.zeros(env.spec.rows)

    def on_step(self, step):
        self.steps = np.where(step.first, 0, self.steps + step.valid)
        step.reward += self.steps * step.valid
        return step

    def gymbal_get_state(self):
        return {}

    def gymbal_set_state(self, state):
        pass


@pytest.mark.slow
def test_the_conformance_suite_names_what_a_wrapper_forgets():
    with pytest.raises(AssertionError, match=r"reward differs.* bring back the attribute Bonus\.steps$"):
        conformance(lambda: Bonus(gymbal.make(Counter, 2)), steps=20)


@pytest.mark.slow
def test_the_conformance_suite_only_notes_a_refusal(caplog):
    class Linked(Counter):
        def __init__(self):
            super().__init__()
            self.reader = threading.Thread()

    with caplog.at_level(logging.INFO, "gymbal"):
        conformance(lambda: gymbal.make(Linked, 2), steps=20)
    assert "reader" in caplog.text
