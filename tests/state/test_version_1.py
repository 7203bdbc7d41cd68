"""A snapshot in format version 1, which every later gymbal must restore. Never write its file again."""

from pathlib import Path

import numpy as np
import pytest

import gymbal
from gymbal import transforms as T
from tests.snapshots import digest

FIXTURE = Path(__file__).parent / "fixtures" / "version-1.safetensors"


def build():
    pipeline = [T.OneHot("observation"), T.Stack("observation", 2), T.NormalizeReward()]
    lake = gymbal.make("FrozenLake-v1", 2, env_kwargs={"reward_schedule": (1, -2, -1)})
    return gymbal.AutoReset(gymbal.Transformed(gymbal.Monitor(lake), pipeline, learn=True))


def play(env, steps):
    actions = np.arange(2 * steps).reshape(steps, 2) % 3
    return [digest(env.step(each), ignore=("seconds",)) for each in actions]


def begin(env):
    """What the fixture's env had done when it was saved."""
    env.reset(seed=0)
    play(env, 23)
    return env


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the snapshot was taken with")
def test_a_version_1_file_goes_on_as_a_run_that_was_never_stopped():
    with build() as restored, begin(build()) as unstopped:
        restored.restore(gymbal.Snapshot.load(FIXTURE))
        assert play(restored, 100) == play(unstopped, 100)
