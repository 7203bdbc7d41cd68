from dataclasses import replace

import numpy as np
import pytest

import gymbal
from gymbal.testing import Nim, conformance
from tests.sources.games import Knockout, Script
from tests.toys import counters, zeros


def lowest(step):
    return step.legal.argmax(axis=1)


def highest(step):
    return step.legal.shape[1] - 1 - step.legal[:, ::-1].argmax(axis=1)


@pytest.mark.parametrize(
    "source",
    [
        Nim,
        Knockout,
        "pettingzoo:classic/leduc_holdem-v4",
        lambda: Script({"early": (0, 2), "late": (1, 4), "never": (9, 9)}),
    ],
)
def test_it_conforms(source):
    conformance(lambda: gymbal.Versus(gymbal.make(source, 3), highest), steps=40)


@pytest.mark.parametrize(("seat", "stones"), [("first", 2), (1, 3)])
def test_a_loss_reaches_the_learner_from_either_seat(seat, stones):
    env = gymbal.AutoReset(gymbal.Versus(gymbal.make(Nim(stones=stones)), lowest, seat=seat))
    assert env.reset().observation.item() == 2
    now = env.step([0])
    assert (now.reward.item(), now.terminated.item(), now.final_observation.item()) == (-1, True, 0)
    assert env.step([1]).reward.item() == 1


def test_the_opponent_is_asked_once_for_each_batch_of_moves_and_may_be_swapped():
    def spy(step):
        asked.append(step.acting.reshape(-1, 2).copy())
        return lowest(step)

    asked, env = [], gymbal.Versus(gymbal.make(Nim(40, stones=9)), spy)
    seats = env.reset(seed=0).info["seat"]
    assert (env.step([0] * 40).observation.ravel() == 7 - seats).all()
    assert [acting.tolist() for acting in asked] == [
        [[bool(seat), False] for seat in seats],
        [[bool(seat), not seat] for seat in seats],
    ]
    env.opponent = highest
    assert (env.step([0] * 40).observation.ravel() == 3 - seats).all()


def test_the_seat_is_drawn_for_each_episode_from_the_worlds_seed():
    def seats(seeds):
        env = gymbal.Versus(gymbal.make(Nim(len(seeds))), lowest)
        return np.array([env.reset(seed=None if episode else seeds).info["seat"] for episode in range(200)]).T

    together = seats([5, 6])
    assert (together[1] == seats([6])[0]).all()
    assert 0.35 < together[0].mean() < 0.65
    assert 0.35 < (together[0] == together[1]).mean() < 0.65


def test_a_game_that_ends_before_the_learner_moves_is_counted_but_gives_no_transition():
    monitor = gymbal.Monitor(gymbal.Versus(gymbal.make(Nim(stones=1)), lowest, seat="second"))
    step = monitor.reset()
    assert (step.first.item(), step.terminated.item(), step.world_done.item(), step.reward.item()) == (
        1,
        1,
        1,
        -1,
    )
    assert (monitor.last["return"].item(), monitor.last["length"].item()) == (-1, 0)
    monitor = gymbal.Monitor(gymbal.Versus(gymbal.make(Nim(20, stones=1)), lowest))
    env = gymbal.AutoReset(monitor)
    assert env.reset(seed=0).acting.all()
    assert monitor.summary()["return_mean"] == -1
    assert env.step([0] * 20).reward.tolist() == [1] * 20


def test_it_gives_the_learner_what_its_seat_gets_in_a_real_game():
    name = "pettingzoo:classic/tictactoe-v3"
    for seat in (0, 1):
        both = gymbal.evaluate(gymbal.make(name), lowest, 1)
        alone = gymbal.evaluate(gymbal.Versus(gymbal.make(name), lowest, seat=seat), lowest, 1)
        assert (alone.returns.item(), alone.lengths.item()) == (1 - 2 * seat, both.lengths[0, seat])


def test_an_opponent_may_move_at_the_same_time():
    env = gymbal.Versus(gymbal.make("pettingzoo:classic/rps-v2"), zeros, seat=1)
    env.reset()
    assert [env.step([action]).reward.item() for action in range(3)] == [0, 1, -1]


def test_the_opponent_hears_of_each_worlds_latest_step_whatever_the_others_did():
    seen = []
    env = gymbal.Versus(
        gymbal.make("pettingzoo:classic/rps-v2", 2), lambda s: seen.append(s) or zeros(s), seat=1
    )
    env.reset(), env.step([1, 1]), env.reset(where=[True, False]), env.step([1, 1])
    assert (seen[1].first[::2].tolist(), seen[1].reward[::2].tolist()) == ([True, False], [0, -1])


def test_mistakes_are_named():
    env = gymbal.Versus(gymbal.make(Nim(2, stones=3)), lambda step: [0, 0, 2, 2], seat=0)
    env.reset()
    with pytest.raises(
        gymbal.SimulatorError, match=r"world 1: the opponent's move was refused: .* is illegal"
    ):
        env.step([0, 0])
    with pytest.raises(gymbal.UsageError, match="only a reset of all worlds"):
        env.step([0, 0])
    assert env.reset().acting.all()
    with pytest.raises(gymbal.UsageError, match="seat must be"):
        gymbal.Versus(Nim(), lowest, seat="third")
    with pytest.raises(gymbal.UsageError, match="several agents"):
        gymbal.Versus(counters(3), lowest)


def test_a_step_lasts_a_round_of_moves():
    game = Nim()
    game.spec = replace(game.spec, render_fps=4)
    assert gymbal.Versus(game, gymbal.random_policy(game.spec)).spec.render_fps == 2


def test_an_opponent_with_a_memory_is_told_once_when_its_episode_begins():
    class Opponent:
        def reset_rows(self, mask):
            events.append(mask.tolist())

        def __call__(self, step):
            events.append("move")
            return lowest(step)

    events, env = [], gymbal.Versus(gymbal.make(Nim(stones=4)), Opponent(), seat="first")
    gymbal.evaluate(env, lowest, 2)
    assert events == [[False, True], "move", "move"] * 2
