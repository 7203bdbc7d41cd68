"""The faults that only a batch can have."""

from functools import partial
from itertools import permutations

import pytest

import gymbal
from tests.checks import batches, walks
from tests.checks.forms import SAME_STEP, Vector, codes

pytestmark = pytest.mark.slow


def cases(table):
    return [
        pytest.param(code, batch, id=name) for code, ways in table.items() for name, batch in ways.items()
    ]


def in_each_mode(params):
    """Each case in each mode. The oldest stack runs each in one of them, and the cases take turns."""
    modes = len(batches.MODES)
    return [
        pytest.param(
            *x.values, mode, id=f"{x.id}-{mode.name}", marks=[pytest.mark.both] * (at % modes == turn)
        )
        for at, x in enumerate(params)
        for turn, mode in enumerate(batches.MODES)
    ]


@pytest.mark.parametrize(("code", "batch", "mode"), in_each_mode(cases(batches.FAULTS)))
def test_a_broken_batch_gives_the_finding_of_its_fault_alone(code, batch, mode):
    overwrites_the_last = batch is batches.OneBuffer and mode is SAME_STEP
    assert codes(partial(batch, mode)) == [code] + ["lost-last-observation"] * overwrites_the_last


@pytest.mark.both
@pytest.mark.parametrize(("code", "batch"), cases(batches.SAME_STEP_FAULTS))
def test_so_does_a_fault_of_restarting_within_the_step(code, batch):
    assert codes(partial(batch, SAME_STEP)) == [code]


@pytest.mark.parametrize(("name", "mode"), in_each_mode(pytest.param(x, id=x) for x in batches.SOUND))
def test_worlds_that_share_a_generator_and_nothing_else_are_sound(name, mode):
    assert codes(partial(batches.SOUND[name], mode)) == []


@pytest.mark.both
@pytest.mark.parametrize("batch", [batches.Swarm, partial(Vector, walks.Walk)], ids=["arrays", "worlds"])
@pytest.mark.parametrize(("real", "declared"), list(permutations(batches.MODES, 2)))
def test_a_wrong_autoreset_mode_is_named_beside_the_real_one(batch, real, declared):
    (finding,) = gymbal.check(partial(batch, real, declared), steps=600)
    assert finding.code == "wrong-autoreset"
    assert f"mode {declared.name}, but behaves as {real.name}" in finding.seen
