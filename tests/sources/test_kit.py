"""An outside package adds kinds of simulator with the public kit."""

import json
import sys

import pytest
from typer.testing import CliRunner

import gymbal
from gymbal.cli import app
from gymbal.testing import conformance

PACKAGE = """
import numpy as np
from gymnasium.spaces import Discrete

import gymbal
from gymbal.sources import BatchedFactory, Game, Kind, World
from gymbal.testing import Nim

KIND = Kind("Dice", "dice", ("dice:Die", "dice:Table"), "dice", example="dice:one")


class Die:
    def __init__(self, players=1, sides=6):
        self.players, self.sides, self.rng = players, sides, np.random.default_rng()

    def roll(self, seed=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        return int(self.rng.integers(self.sides))


class Table:
    def __init__(self, worlds):
        self.worlds = worlds


class Solo(World):
    def reset(self, seed, options):
        return self.env.roll(seed), {}

    def step(self, action):
        face = self.env.roll()
        return face, float(face == action), face == 0, False, {}


class Duel(Game):
    def _reset(self, seed, options):
        self.emit(0, self.env.roll(seed))

    def _step(self, actions):
        ((player, guess),), face = actions.items(), self.env.roll()
        self.add_rewards({player: float(face == guess)})
        for each in (0, 1) if face == 0 else [1 - player]:
            self.emit(each, face, terminated=face == 0)


def adapt(simulator, options):
    if isinstance(simulator, Table):
        return Nim(simulator.worlds)
    faces = Discrete(simulator.sides)
    if simulator.players == 1:
        return Solo(simulator, gymbal.Spec(num_envs=1, observation_space=faces, action_space=faces))
    return Duel(simulator, {0: "north", 1: "south"}, [faces] * 2, [faces] * 2, turn_based=True)


def find(name, kwargs):
    return BatchedFactory(Table) if name == "table" else lambda: Die({"one": 1, "two": 2}[name], **kwargs)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(entry):
        (folder := tmp_path / "dice-1.dist-info").mkdir()
        (folder / "METADATA").write_text("Name: dice\nVersion: 1\n")
        (folder / "entry_points.txt").write_text(f"[gymbal.kinds]\ndice = {entry}\n")
        (tmp_path / "dice.py").write_text(PACKAGE)
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("dice", None)


@pytest.mark.parametrize("name", ["one", "two", "table"])
def test_an_outside_world_game_and_batch_conform(install, name):
    install("dice:KIND")
    conformance(lambda: gymbal.make(f"dice:{name}", 3))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_outside_kind_is_known_by_its_class_in_workers_too(install, workers):
    install("dice:KIND")
    from dice import Die

    with gymbal.make(Die, 2, env_kwargs={"sides": 100}, workers=workers) as env:
        assert env.reset(seed=[3, 4]).observation.tolist() == [Die(sides=100).roll(seed) for seed in (3, 4)]
        assert env.get_attr("sides") == [100, 100]
    with pytest.raises(gymbal.UsageError, match="critic is for"):
        gymbal.make(Die(), critic=True)


def test_the_command_lists_an_outside_kind(install):
    install("dice:KIND")
    listed = json.loads(CliRunner().invoke(app, ["sources", "--json"]).stdout)
    assert listed["Dice"] == {"example": "dice:one", "installed": True, "extra": None}


def test_a_broken_package_is_reported_and_stops_no_other_simulator(install):
    install("dice:MISSING")
    with pytest.warns(UserWarning, match="dice:MISSING is left out"):
        gymbal.make("CartPole-v1").close()
