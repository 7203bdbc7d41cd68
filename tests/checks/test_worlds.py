"""Each fault of one world gives its own finding and no other, in whatever form the simulator comes."""

from functools import partial
from itertools import cycle

import pytest

from tests.checks import faults, walks
from tests.checks.forms import FORMS, codes

BATCHED = [form for form in FORMS if form != "single"]
BROKEN = [
    pytest.param(code, name, marks=[pytest.mark.slow] * bool(index))
    for code, ways in faults.FAULTS.items()
    for index, name in enumerate(ways)
]
# A vector env stacks what its worlds return, which copies it. In turns, an end may be a rule of the game.
UNSEEN = {
    "reused-buffer": {"next_step", "same_step", "disabled", "native"},
    "limit-as-termination": {"turns"},
}
# Each fault in one form, and each form for some fault of each kind.
IN_FORMS = [
    (code, names[at % len(names)], forms[at % len(forms)])
    for code, ways in faults.FAULTS.items()
    for names, forms in [(list(ways), [form for form in BATCHED if form not in UNSEEN.get(code, ())])]
    for at in range(max(len(names), len(forms)))
]
# These have a second fault in a batch.
ALSO = {("module", form): ["identical-worlds"] for form in ("next_step", "disabled", "native")} | {
    (name, "disabled"): ["wrong-autoreset"] for name in ("always", "fixed start")
}


@pytest.mark.parametrize(("code", "name"), BROKEN)
def test_a_broken_world_gives_the_finding_of_its_fault_alone(code, name):
    assert codes(faults.FAULTS[code][name]) == [code]


@pytest.mark.slow
@pytest.mark.parametrize("name", walks.SOUND)
def test_a_sound_world_gives_none(name):
    assert codes(walks.SOUND[name]) == []


@pytest.mark.slow
@pytest.mark.parametrize(("code", "name", "form"), IN_FORMS)
def test_a_batch_or_a_game_of_broken_worlds_gives_it_too(code, name, form):
    assert codes(partial(FORMS[form], faults.FAULTS[code][name])) == [*ALSO.get((name, form), []), code]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "form"), list(zip(walks.SOUND, cycle(BATCHED))))
def test_a_batch_or_a_game_of_sound_worlds_gives_none(name, form):
    assert codes(partial(FORMS[form], walks.SOUND[name])) == []


@pytest.mark.slow
@pytest.mark.parametrize("form", ["single", "disabled"])
def test_zeros_at_a_termination_are_not_taken_for_a_start_of_zeros(form):
    assert codes(partial(FORMS[form], walks.BlankLikeItsStart)) == []
