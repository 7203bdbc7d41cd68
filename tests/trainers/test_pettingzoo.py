from functools import partial

import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.utils.env_checker import data_equivalence

import gymbal
from gymbal import UsageError, to_pettingzoo
from gymbal import transforms as T
from gymbal.testing import Nim
from tests.sources.games import Knockout, Script
from tests.toys import Echo, Relay, counters

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]  # the checkers' advice

UNEQUAL = {"a": (Box(-1, 1, (3,)), Discrete(2, start=1)), "b": (Box(0, 9, (5,), np.float64), Discrete(4))}
SOURCES = {
    "tictactoe": partial(gymbal.make, "pettingzoo:classic/tictactoe-v3"),
    "unequal": partial(
        gymbal.make, "pettingzoo:mpe/simple_speaker_listener-v4", env_kwargs={"max_cycles": 5}
    ),
    "mask in info": partial(gymbal.make, Knockout),
    "held": partial(
        gymbal.make, partial(Script, {"a": (0, 2), "b": (0, 4)}, {4: {"a": -5}}), hold_departed=True
    ),
    "nim": partial(Nim, stones=9),
    "relay": Relay,
    "nested": partial(gymbal.make, Echo),
    "transformed": lambda: gymbal.Transformed(gymbal.make(Knockout), T.Scale("reward", 0.1)),
}


def check(source):
    from pettingzoo.test import api_test, parallel_api_test, parallel_seed_test, seed_test

    turns, parallel = (lambda form=form: to_pettingzoo(source(), parallel=form) for form in (False, True))
    api_test(turns(), 30)
    seed_test(turns, 30)
    parallel_api_test(parallel(), 30)
    parallel_seed_test(parallel, 30)


@pytest.mark.parametrize("name", SOURCES)
def test_both_forms_pass_pettingzoos_own_tests(name, capsys):
    check(SOURCES[name])
    assert capsys.readouterr().out.count("Passed") == 2


@pytest.mark.needs("flatland-rl")
def test_flatland_passes_them_too(capsys):
    kwargs = {"size": 25, "trains": 2, "depth": 1}
    check(lambda: gymbal.Transformed(gymbal.make("flatland:sparse", env_kwargs=kwargs), T.tree_pipeline()))
    assert capsys.readouterr().out.count("Passed") == 2


@pytest.mark.parametrize(
    "source",
    [
        partial(pettingzoo.make, "aec", "classic/tictactoe-v3"),
        partial(pettingzoo.make, "aec", "classic/connect_four-v3"),
        partial(pettingzoo.make, "aec", "classic/rps-v2", max_cycles=4),
        Knockout,
    ],
)
def test_a_turn_based_round_trip_equals_the_game(source):
    ours, theirs, rng = to_pettingzoo(gymbal.make(source)), source(), np.random.default_rng(0)
    assert isinstance(ours, pettingzoo.AECEnv)
    for seed in range(4):
        ours.reset(seed=seed), theirs.reset(seed=seed)
        for agent in theirs.agent_iter():
            is_last_of_several = source is Knockout and all(theirs.terminations.values())
            if is_last_of_several and ours.agent_selection != str(agent):
                assert ours._cumulative_rewards == {str(a): x for a, x in theirs._cumulative_rewards.items()}
                break
            assert (ours.agent_selection, ours.agents) == (str(agent), list(map(str, theirs.agents)))
            assert ours.rewards == {str(name): x for name, x in theirs.rewards.items()}
            assert ours.observation_space(str(agent)) == theirs.observation_space(agent)
            (mine, *told), (seen, *outcome, info) = ours.last(), theirs.last()
            assert told[:3] == outcome
            assert data_equivalence(told[3], info)
            mask = seen["action_mask"] if isinstance(seen, dict) else info.get("action_mask", [1, 1, 1])
            action = None if any(outcome[1:]) else rng.choice(np.flatnonzero(mask))
            if action is None and isinstance(seen, dict):
                seen["action_mask"] = np.zeros_like(mask)
            np.testing.assert_equal(mine, seen)
            ours.step(action), theirs.step(action)
        else:
            assert not ours.agents


def test_a_parallel_round_trip_equals_the_game():
    lives, pay = (
        {"a": (0, 2), "b": (1, 4)},
        {1: {"a": 1, "b": 2}, 2: {"a": 3, "b": 0}, 3: {"b": 4}, 4: {"b": 5}},
    )
    source = partial(Script, lives, pay, UNEQUAL, truncates=("b",), info={"cost": 0.5})
    env = gymbal.make(source)
    ours, theirs = to_pettingzoo(env), source()
    assert isinstance(ours, pettingzoo.ParallelEnv)
    assert {agent: (ours.observation_space(agent), ours.action_space(agent)) for agent in lives} == UNEQUAL
    assert data_equivalence(ours.reset(), theirs.reset(), exact=True)
    while theirs.agents:
        actions = {agent: {"a": 2, "b": 3}[agent] for agent in theirs.agents}
        mine, other = ours.step(actions), theirs.step(actions)
        assert data_equivalence(mine[0], other[0], exact=True)
        assert (mine[1:], ours.agents, ours.state()) == (other[1:], theirs.agents, theirs.state())
    assert env.get_attr("actions") == [theirs.actions]


def test_agents_who_act_at_once_take_turns_as_in_pettingzoos_own_form():
    import mpe2  # noqa: F401

    name, kwargs = "mpe/simple_speaker_listener-v4", {"max_cycles": 3, "continuous_actions": True}
    ours = to_pettingzoo(gymbal.make(f"pettingzoo:{name}", env_kwargs=kwargs), parallel=False)
    theirs = pettingzoo.make("aec", name, **kwargs)
    ours.reset(seed=1), theirs.reset(seed=1)
    for agent in theirs.agent_iter():
        (mine, *told, _), (seen, *outcome, _) = ours.last(), theirs.last()
        assert (ours.agent_selection, told) == (agent, pytest.approx(outcome))
        np.testing.assert_array_equal(mine, seen, strict=True)
        action = None if any(outcome[1:]) else theirs.action_space(agent).sample()
        ours.step(action), theirs.step(action)
    assert not ours.agents


def test_a_departed_agent_waits_for_its_pay_and_is_not_listened_to():
    env = SOURCES["held"]()
    game = to_pettingzoo(env)
    game.reset()
    steps = [game.step({"a": 1, "b": 0}) for _ in range(4)]
    assert [(step[1]["a"], step[2]["a"]) for step in steps] == [(0, False)] * 3 + [(-5, True)]
    assert [step[4]["a"] for step in steps] == [{}, {"waiting": True}, {"waiting": True}, {}]
    assert ["a" in actions for actions in env.get_attr("actions")[0]] == [True, True, False, False]


def test_a_turn_based_game_in_parallel_form_names_the_mover():
    game = to_pettingzoo(Nim(stones=4), parallel=True)
    observations, infos = game.reset()
    assert [each["action_mask"].tolist() for each in observations.values()] == [[1, 1, 1], [0, 0, 0]]
    assert infos["second"] == {"waiting": True, "active_agent": "first"}
    assert game.step({"first": 2})[0]["second"]["action_mask"].tolist() == [1, 0, 0]
    assert game.step({"second": 0})[1:3] == ({"first": -1, "second": 1}, {"first": True, "second": True})


def test_a_waiting_player_is_not_shown_an_old_board():
    game = to_pettingzoo(SOURCES["tictactoe"]())
    game.reset()
    for move, (waiting, moving) in zip(
        (0, 3, 1, 4), [("player_1", "player_2"), ("player_2", "player_1")] * 2, strict=True
    ):
        game.step(move)
        assert game.observe(moving)["observation"].reshape(9, 2)[move].tolist() == [0, 1]
        with pytest.raises(UsageError, match=f"{waiting} is waiting"):
            game.observe(waiting)
    game.step(2)
    assert [game.observe(agent)["observation"].sum() for agent in game.possible_agents] == [5, 5]


def test_last_has_the_transformed_reward_and_info_the_raw_return():
    game = to_pettingzoo(gymbal.Transformed(gymbal.make(Knockout), T.Scale("reward", 2)))
    game.reset()
    turns = []
    for agent in game.agent_iter():
        _, reward, terminated, _, info = game.last()
        turns.append((agent, reward, info.get("raw_episode")))
        game.step(None if terminated else 1)
    assert turns == [
        ("0", 0, None),
        ("0", 2, {"r": 1, "l": 1}),
        ("1", 20, None),
        ("2", 40, {"r": 20, "l": 0}),
        ("1", 2, {"r": 11, "l": 1}),
    ]


def test_the_reward_of_a_reset_joins_the_first_step():
    class Tipped(gymbal.Wrapper):
        def reset(self, **arguments):
            step = self.env.reset(**arguments)
            step.reward += 5
            return step

    game = to_pettingzoo(Tipped(counters(2)))
    game.reset()
    assert [game.step({"agent": 0})[1] for _ in range(2)] == [{"agent": 6}, {"agent": 1}]


def test_a_time_without_agents_is_played_through():
    class Gap(Relay):
        def _report(self, moved):
            step = super()._report(moved)
            time = self.time.item()
            step.valid[0], step.terminated[0], step.acting[0] = time <= 1, time == 1, time == 0
            return step

    game = to_pettingzoo(Gap())
    game.reset()
    assert game.step({"a": 0})[1:3] == ({"a": 1, "b": 10}, {"a": True, "b": False})
    assert game.agents == ["b"]


def test_state_is_the_critics_part_and_render_a_picture():
    env = gymbal.make(partial(Script, {"a": (0, 1), "b": (0, 3)}), critic=True)
    game = to_pettingzoo(gymbal.Transformed(env, T.Scale("observation.critic", 2)))
    game.reset()
    game.step({"a": 0, "b": 0}), game.step({"b": 0})
    assert (game.state().tolist(), game.state_space) == ([104], Box(0, 198, (1,)))
    game = to_pettingzoo(counters(3))
    game.reset()
    assert (game.render_mode, game.render().shape) == ("rgb_array", (32, 48, 3))


def test_a_refused_action_moves_nothing():
    game = to_pettingzoo(Nim(stones=2))
    with pytest.raises(UsageError, match="call reset"):
        game.step(0)
    game.reset()
    for action, message in (2, "first: action 2 is illegal"), (0.5, "whole number"), (None, "numbers"):
        with pytest.raises(UsageError, match=message):
            game.step(action)
    game.step(1)
    assert game.rewards == {"first": 1, "second": -1}
    with pytest.raises(UsageError, match="must be None"):
        game.step(0)


def test_misuse_is_refused():
    with pytest.raises(UsageError, match="one world"):
        to_pettingzoo(Nim(2))
    with pytest.raises(UsageError, match="parallel must be"):
        to_pettingzoo(Nim(), parallel="aec")
    game = to_pettingzoo(counters(1))
    game.reset()
    for actions, message in ({}, "agent is to act"), ({"agnt": 0}, "close matches: agent"), ([0], "a dict"):
        with pytest.raises(UsageError, match=message):
            game.step(actions)
    game.step({"agent": 0})
    with pytest.raises(UsageError, match="episode is over"):
        game.step({"agent": 0})


def test_the_example_learns_in_a_few_games():
    from examples.pettingzoo_tictactoe import main

    assert main(games=1000) > 0.25  # random play scores 0


def test_pettingzoos_wrapper_can_end_a_game_at_an_illegal_move():
    from pettingzoo.utils.wrappers import TerminateIllegalWrapper

    env = TerminateIllegalWrapper(gymbal.to_pettingzoo(gymbal.make("pettingzoo:classic/tictactoe-v3")), -1)
    env.reset()
    rewards = {}
    for agent in env.agent_iter():
        _, rewards[agent], terminated, truncated, _ = env.last()
        env.step(None if terminated or truncated else 0)
    assert rewards == {"player_1": 0, "player_2": -1}
