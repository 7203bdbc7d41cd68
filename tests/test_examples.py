import importlib
import inspect

import pytest

from tests.toys import ROOT

pytestmark = pytest.mark.needs("torch")


def test_ppo_solves_cart_pole():
    assert importlib.import_module("examples.ppo").main() >= 475


def test_ppo_bootstraps_a_time_out_and_cuts_the_trace_at_any_end():
    import torch

    ppo = importlib.import_module("examples.ppo")
    ones = torch.ones(2, 3)
    terminated = torch.tensor([[False, True, False], [True] * 3])
    ended = torch.tensor([[True, True, False], [True] * 3])
    first = ppo.advantages(ones, 0 * ones, 10 * ones, terminated, ended)[0]
    assert first.tolist() == pytest.approx([1 + 0.99 * 10, 1, 1 + 0.99 * 10 + 0.99 * 0.95])


@pytest.mark.needs("gym-pusht")
def test_pusht_goes_from_demonstrations_to_a_graph_with_the_same_actions():
    results = importlib.import_module("examples.pusht").main("out", 4, updates=100, trials=2, steps=200)
    assert results["script"] > 0.5
    assert results["gap"] < 1e-5 * 512


@pytest.mark.needs("sb3-contrib")
def test_the_manuals_compiled_game_trains_through_sb3():
    example = importlib.import_module("examples.compiled_plates")
    source = inspect.getsource(example)
    game = source[source.index("import numpy") : source.index("\n\ndef main")]
    assert game in (ROOT / "docs/compiled.md").read_text()
    assert 0 < example.main(steps=1, episodes=256) < 0.5
