"""The cases that need Ray are in `rllib_cases.py`, and share one start of it in a process of their own."""

from pathlib import Path

import pytest

from gymbal import UsageError, to_rllib
from tests.offline import run_cases
from tests.toys import counters


@pytest.mark.needs("ray", "flatland-rl")
@pytest.mark.timeout(960)
def test_rllib_receives_true_episodes():
    run_cases(Path(__file__).with_name("rllib_cases.py"))


def test_an_env_in_place_of_a_factory_is_refused():
    with pytest.raises(UsageError, match="lambda num_envs"):
        to_rllib(counters(3))
    with pytest.raises(UsageError, match="name must be"):
        to_rllib(counters, name="")
