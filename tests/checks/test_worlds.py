"""Each fault of one world gives its own finding and no other, in whatever form the simulator comes."""

from functools import partial

import pytest

from tests.checks import faults, walks
from tests.checks.forms import FORMS, codes

BROKEN = [(code, name) for code, ways in faults.FAULTS.items() for name in ways]
BATCHED = [form for form in FORMS if form != "single"]


@pytest.mark.parametrize(("code", "name"), BROKEN)
def test_a_broken_world_gives_the_finding_of_its_fault_alone(code, name):
    assert codes(faults.FAULTS[code][name]) == [code]


@pytest.mark.parametrize("name", walks.SOUND)
def test_a_sound_world_gives_none(name):
    assert codes(walks.SOUND[name]) == []


@pytest.mark.slow
@pytest.mark.parametrize("form", BATCHED)
@pytest.mark.parametrize(("code", "name"), BROKEN)
def test_a_batch_or_a_game_of_broken_worlds_gives_it_too(code, name, form):
    assert codes(partial(FORMS[form], faults.FAULTS[code][name])) == [code]


@pytest.mark.slow
@pytest.mark.parametrize("form", BATCHED)
@pytest.mark.parametrize("name", walks.SOUND)
def test_a_batch_or_a_game_of_sound_worlds_gives_none(name, form):
    assert codes(partial(FORMS[form], walks.SOUND[name])) == []
