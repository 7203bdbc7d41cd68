"""OpenSpiel's games, beside OpenSpiel itself."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import gymbal
from gymbal.testing import conformance
from tests.snapshots import Case, require_exact, require_exact_here

pytestmark = pytest.mark.needs("open-spiel")

TURNS, AT_ONCE, DRAWS_ITSELF = "leduc_poker(players=3)", "goofspiel(num_cards=4)", "negotiation"


def make(name, num_envs=2, **options):
    return gymbal.make(f"openspiel:{name}", num_envs, **options)


@pytest.mark.parametrize(
    ("name", "asked", "view"),
    [
        (TURNS, None, "information_state_tensor"),
        (TURNS, "observation_tensor", "observation_tensor"),
        (AT_ONCE, None, "information_state_tensor"),
        ("2048", None, "observation_tensor"),  # one player, who is paid along the way
        ("liars_dice_ir", None, "information_state_string"),
        (DRAWS_ITSELF, None, "observation_tensor"),
    ],
)
def test_observations_masks_and_returns_are_openspiels_own(name, asked, view):
    with make(name, 1, env_kwargs={"observation": asked}) as env:
        policy = gymbal.random_policy(env.spec, 0)
        for seed in range(3):
            steps = [step := env.reset(seed=seed)]
            while True:
                (state,) = env.get_attr("state")
                for player in np.flatnonzero(step.valid).tolist():
                    seen = np.ravel(step.observation[player])
                    assert seen.tolist() == np.ravel(getattr(state, view)(player)).tolist()
                    if step.acting[player]:
                        assert step.legal[player].tolist() == state.legal_actions_mask(player)
                if state.is_terminal():
                    break
                movers = [bool(state.legal_actions(player)) for player in range(len(env.spec.agents))]
                assert step.acting.tolist() == movers
                steps.append(step := env.step(policy(step)))
            assert step.terminated.all()
            assert sum(each.reward for each in steps).tolist() == state.returns()
            assert sum(each.move_reward for each in steps).tolist() == state.returns()


def test_chance_follows_the_games_probabilities():
    with make("kuhn_poker", 1200) as env:
        env.reset(seed=0)
        deals = Counter(map(tuple, env.call("state.history")))
    assert len(deals) == 6
    assert all(abs(count - 200) < 4 * (200 * 5 / 6) ** 0.5 for count in deals.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", [TURNS, AT_ONCE, DRAWS_ITSELF, "misere(game=negotiation())"])
def test_a_game_keeps_the_contract(name):
    conformance(partial(make, name), steps=20)


@pytest.mark.slow
def test_a_snapshot_goes_on_exactly_in_another_process_and_in_workers():
    names = TURNS, AT_ONCE, DRAWS_ITSELF, "hanabi(random_start_player=True)"
    require_exact({name: Case(partial(make, name), calls=30) for name in names})
    in_workers = partial(make, TURNS, workers=1, on_error="restart")
    require_exact_here({"workers": Case(partial(make, TURNS), in_workers, calls=30)})


def test_branches_of_one_position_get_other_cards_from_other_seeds():
    with make("leduc_poker", 16) as env:
        env.reset(seed=0)
        env.restore(env.snapshot(), worlds=[0] * 16, seed=1)
        for _ in range(2):
            env.step(np.ones(32, int))  # both call, and the public card is turned
        histories = env.call("state.history")
    assert len({tuple(moves[:-1]) for moves in histories}) == 1
    assert len({moves[-1] for moves in histories}) > 1


def test_a_live_game_is_taken_even_if_no_name_loads_it():
    import pyspiel

    with gymbal.make(pyspiel.create_matrix_game([[1, 2], [3, 4]], [[5, 6], [7, 8]])) as env:
        assert not env.spec.turn_based
        env.reset()
        env.restore(env.snapshot())
        assert env.step([1, 0]).reward.tolist() == [3, 7]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("leduc", {}, "openspiel:leduc_poker"),
        ("leduc_poker", {"player": 3}, "players"),
        ("leduc_poker", {"players": "two"}, "cannot make"),
        ("chess", {"observation": "information_state_tensor"}, "offers the observations"),
        ("mfg_garnet", {}, "mfg_garnet is a mean-field game"),
        ("crossword", {}, "crossword does not number its actions"),
        ("negotiation", {"rng_seed": 3}, "from the world's seed"),
    ],
)
def test_what_cannot_be_played_is_refused_by_name(name, arguments, message):
    with pytest.raises(gymbal.UsageError, match=message):
        make(name, env_kwargs=arguments)


@pytest.mark.slow
@pytest.mark.needs("minigrid")
@pytest.mark.parametrize("name", ["openspiel:leduc_poker", "minigrid:BabyAI-GoToLocal-v0"])
def test_check_finds_no_fault_and_evaluate_runs(name):
    assert not list(gymbal.check(name, steps=100))
    with gymbal.make(name, 2) as env:
        assert len(gymbal.evaluate(env, gymbal.random_policy(env.spec, 0), 2).returns) >= 2
