"""Snapshots in format version 1, which every later gymbal must restore. Never write their files again."""

from pathlib import Path

import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from tests.snapshots import digest

FIXTURES = Path(__file__).parent / "fixtures"


def lake():
    pipeline = [T.OneHot("observation"), T.Stack("observation", 2), T.NormalizeReward()]
    env = gymbal.make("FrozenLake-v1", 2, env_kwargs={"reward_schedule": (1, -2, -1)})
    return gymbal.Transformed(gymbal.Monitor(env), pipeline, learn=True)


def first_legal(step):
    return step.legal.argmax(axis=1)


def game():
    env = gymbal.make("compiled:tictactoe-v3", 2)
    return gymbal.Versus(env, first_legal)


def car():
    return gymbal.ActionRepeat(gymbal.TimeLimit(gymbal.make("compiled:MountainCar-v0", 2), 50), 3)


def play(env, now, steps):
    """The digests of some transitions, and the last of them."""
    digests = []
    for time in range(steps):
        actions = (2 * time + np.arange(2)) % 3 if now.legal is None else first_legal(now)
        digests.append(digest(now := env.step(actions), ignore=("seconds",)))
    return digests, now


def begin(env):
    """What a fixture's env had done when it was saved."""
    return play(env, env.reset(seed=0), 23)[1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the snapshot was taken with")
@pytest.mark.parametrize("build", [lake, game, car])
def test_a_version_1_file_goes_on_as_a_run_that_was_never_stopped(build):
    with gymbal.AutoReset(build()) as restored, gymbal.AutoReset(build()) as unstopped:
        now = restored.restore(gymbal.Snapshot.load(FIXTURES / f"version-1-{build.__name__}.safetensors"))
        assert play(restored, now, 100)[0] == play(unstopped, begin(unstopped), 100)[0]
