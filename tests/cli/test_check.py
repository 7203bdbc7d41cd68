import json
from pathlib import Path

import pytest

from tests.cli.test_commands import command

pytestmark = pytest.mark.slow  # each starts a process

SIMULATOR = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class IgnoresSeed(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        print("starting")
        return super().reset()


class RaisesEscapeCodes(CartPoleEnv):
    def step(self, action):
        raise ValueError("\\x1b[2Jgone")


gymnasium.register("IgnoresSeed-v0", IgnoresSeed, max_episode_steps=500)
"""


@pytest.fixture(autouse=True)
def _simulator():
    Path("mine.py").write_text(SIMULATOR)


def test_a_sound_simulator_exits_with_0():
    done = command("check", "CartPole-v1", "--steps", "300")
    assert (done.returncode, done.stdout) == (0, "CartPole-v1: no findings\n")


def test_a_finding_says_what_why_and_how_and_exits_with_1():
    done = command("check", "mine.py:IgnoresSeed", "--steps", "300")
    lines = done.stdout.splitlines()
    assert done.returncode == 1
    assert [line.split(":")[0] for line in lines[:3]] == ["seed-ignored", "  Why it harms", "  How to fix"]
    assert lines[-1] == "mine.py:IgnoresSeed: 1 finding"


def test_json_is_all_that_is_printed():
    done = command("check", "mine:IgnoresSeed-v0", "--steps", "300", "--json")
    facts = json.loads(done.stdout)
    (finding,) = facts["findings"]
    assert (done.returncode, finding["code"]) == (1, "seed-ignored")
    assert list(finding) == ["code", "seen", "harm", "mend", "traceback"]
    assert facts["untested"] == ["identical or dependent worlds: the seed must first fix an episode"]


def test_the_simulators_words_stay_text(command_here):
    done = command_here("check", "mine:RaisesEscapeCodes")
    assert "\x1b" not in done.stdout
    assert r"ValueError: \x1b[2Jgone" in done.stdout


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("mine.py", "mine.py:NAME"),
        ("mine.py:IgnoresSead", "IgnoresSeed"),
        ("other.py:IgnoresSeed", "there is no simulator file"),
        ("x" * 300 + ".py:IgnoresSeed", "there is no simulator file"),
    ],
)
def test_a_source_that_names_nothing_exits_with_2(command_here, source, message):
    done = command_here("check", source)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
