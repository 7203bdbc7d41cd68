"""The cases that need Ray are in `rllib_cases.py`, and share one start of it in a process of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from examples.loopback import VARIABLES
from gymbal import UsageError, to_rllib
from tests.toys import counters


def without_a_network():
    """The words that put a command into a namespace with only loopback, where the system allows one."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        words = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
            return words
    return []


@pytest.mark.needs("ray", "flatland-rl")
def test_rllib_receives_true_episodes():
    cases = Path(__file__).with_name("rllib_cases.py")
    command = [*without_a_network(), sys.executable, "-m", "pytest", "-q", "--tb=short", str(cases)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | VARIABLES, timeout=900)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]


def test_an_env_in_place_of_a_factory_is_refused():
    with pytest.raises(UsageError, match="lambda num_envs"):
        to_rllib(counters(3))
    with pytest.raises(UsageError, match="name must be"):
        to_rllib(counters, name="")
