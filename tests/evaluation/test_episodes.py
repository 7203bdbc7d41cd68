"""Each episode's seed and row."""

import csv

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal.testing import Counter, Nim
from tests.toys import zeros

SEEDS = [5, 2**40, 0, 5, 11, 3, 8]


def lean(step):
    return step.observation[:, 2] > 0


@pytest.mark.parametrize(("worlds", "workers"), [(1, 0), (3, 0), (9, 0), (4, 2)])
def test_an_episode_starts_from_its_seed_whatever_the_number_of_worlds(worlds, workers):
    def length(seed, env=gymnasium.make("CartPole-v1")):  # noqa: B008
        (obs, _), steps, is_over = env.reset(seed=seed), 0, False
        while not is_over:
            (obs, _, is_over, *_), steps = env.step(int(obs[2] > 0)), steps + 1
        return steps

    with gymbal.make("CartPole-v1", worlds, workers=workers) as env:
        rows = gymbal.evaluate(env, lean, seeds=SEEDS).rows()
    assert [(row["seed"], row["length"]) for row in rows] == [(seed, length(seed)) for seed in SEEDS]


def test_one_seed_names_those_of_the_first_episodes():
    env = gymbal.make("CartPole-v1", 2)
    report = gymbal.evaluate(env, lean, 3, seed=4)
    assert report.seeds[2] is None
    assert (gymbal.evaluate(env, lean, seeds=report.seeds[:2]).returns == report.returns[:2]).all()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({}, "episodes must be"),
        ({"seeds": 3}, "a list or a range"),
        ({"seeds": [1, 2], "episodes": 3}, "each of the 3 episodes"),
        ({"seeds": [1], "seed": 0}, "not both"),
        ({"seeds": [1, None]}, "a seed must be"),
    ],
)
def test_bad_seeds_are_refused(arguments, problem):
    with pytest.raises(gymbal.UsageError, match=problem):
        gymbal.evaluate(gymbal.make(Counter), zeros, **arguments)


def test_a_game_has_a_row_for_each_agent():
    report = gymbal.evaluate(gymbal.make(Nim(stones=2)), zeros, 1)
    assert [(row["agent"], row["return"]) for row in report.rows()] == [("first", -1), ("second", 1)]


def test_the_file_has_the_last_info_and_its_text_is_no_formula():
    class Reports(Counter):
        def step(self, action):
            words = {"sum": "=1+1", "mail": "\t@x", "lines": 'a,"é"\n-b'}
            return *super().step(action)[:4], {"at": np.array([-self.steps, 0]), "debt": -1.5, "words": words}

    report = gymbal.evaluate(gymbal.make(Reports, 2), zeros, seeds=[7, 8, 9])
    report.save_csv("out/episodes.csv")
    with open("out/episodes.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["seed"] for row in rows] == ["7", "8", "9"]
    assert {name: cell for name, cell in rows[2].items() if name.startswith("info")} == {
        "info.at": f"[-{rows[2]['length']}, 0]",
        "info.debt": "-1.5",
        "info.words.sum": "'=1+1",
        "info.words.mail": "'\t@x",
        "info.words.lines": 'a,"é"\n-b',
    }
