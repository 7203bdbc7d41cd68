"""A user's own simulator, slow or failing, under each command."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import gymbal
from gymbal.checks.clock import STAGES, Clock
from gymbal.checks.examine import examine
from gymbal.cli import app
from gymbal.sources._common.options import Options
from gymbal.testing import Counter
from tests.toys import Says

SIMULATOR = """
from gymbal.testing import Counter

class Brittle(Counter):
    def step(self, action):
        if self.episode == 1:
            raise RuntimeError("broke")
        return super().step(action)

def act(step):
    return [0] * len(step.reward)
"""


@pytest.fixture
def invoke(monkeypatch):
    """The command in this process. It gives the result, or the message of its refusal."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", ["gymbal"])
    Path("brittle.py").write_text(SIMULATOR)

    def invoke(*arguments):
        done = CliRunner().invoke(app, [*arguments, "--json"])
        return json.loads(done.stdout) if done.stdout else str(done.exception)

    yield invoke
    for name in "brittle", "gymbal_io":
        sys.modules.pop(name, None)


def test_run_takes_a_file_and_restarts_what_fails_if_asked(invoke):
    arguments = "run", "brittle.py:Brittle", "--policy", "brittle.py:act", "--episodes", "3"
    assert "broke" in invoke(*arguments)
    facts = invoke(*arguments, "--on-error", "restart")
    assert (facts["return_mean"], facts["crashed"]) == (3, 2)


@pytest.mark.slow
def test_a_file_with_the_name_of_another_module_reaches_a_worker(invoke):
    Path("io.py").write_text(SIMULATOR)
    facts = invoke("run", "io.py:Brittle", "--workers", "1", "--episodes", "1")
    assert facts["return_mean"] == 3


@pytest.mark.parametrize("command", ["run", "bench", "check"])
def test_a_prefix_that_is_unknown_is_called_so(invoke, command):
    assert "unknown prefix 'compild'; close matches: compiled" in invoke(command, "compild:Pendulum")
    for source in "numpy:Qwxz-v0", "numpy:Qwxz":
        message = invoke(command, source)
        assert "'numpy' is no prefix" in message
        assert "module:id" not in message


def test_a_vector_reward_is_refused_with_the_way_to_make_it_a_scalar():
    def two_goals():
        return Says(reward=np.float32([1, 2]))

    with gymbal.make(two_goals) as env, pytest.raises(gymbal.SimulatorError, match="TransformReward"):
        env.reset() and env.step([0])
    assert "TransformReward" in gymbal.check(two_goals)[0].seen


@pytest.mark.slow
def test_a_slow_simulator_is_checked_within_its_time_and_the_rest_is_listed():
    class Slow(Counter):
        """By the clock of this test, a step takes a second and a reset ten."""

        def reset(self, **arguments):
            now[0] += 10
            return super().reset(**arguments)

        def step(self, action):
            now[0] += 1
            return super().step(action)

    class Unseeded(Slow):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.random.default_rng().random(), *rest

    def check(simulator, seconds):
        now[0] = 0
        notes = examine(simulator, {"length": 50}, 3000, Options(), Clock(seconds, now=lambda: now[0]))
        assert now[0] < seconds + 10
        return list(notes.findings), [line.partition(":")[0] for line in notes.untested]

    now = [0]
    assert check(Slow, 20) == ([], [", ".join(STAGES[2:])])
    assert check(Unseeded, 70)[0] == ["seed-ignored"]  # two copies differ, and no replay has ended
    findings, untested = check(Slow, 300)
    assert not findings
    assert untested[1] == "what comes after step 20 of 3,000"  # a tenth of the time, less a reset
    assert not any("replay" in line for line in untested)
