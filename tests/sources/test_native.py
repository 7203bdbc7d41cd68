from dataclasses import replace

import numpy as np
import pytest

import gymbal
from gymbal.testing import Counter, Nim, conformance
from tests.toys import Relay


@pytest.mark.parametrize("kind", [Nim, Relay])
@pytest.mark.parametrize(("num_envs", "workers"), [(2, 0), (6, 0), (6, 2)])
def test_a_users_env_conforms_alone_joined_and_in_workers(kind, num_envs, workers):
    conformance(lambda: gymbal.make(lambda: kind(2), num_envs, workers=workers))


def test_batches_and_single_simulators_mix():
    conformance(lambda: gymbal.make([Counter, lambda: gymbal.make(Counter(5)), Counter]))


def test_num_envs_counts_worlds():
    with gymbal.make(lambda: Nim(3)) as env:
        assert (env.spec.num_envs, env.spec.rows) == (3, 6)
    with pytest.raises(gymbal.UsageError, match="no multiple of the 3 worlds"):
        gymbal.make(lambda: Nim(3), 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": np.array([0, 0, 0, np.nan])}, "world 3: reward is NaN"),
        ({"observation": np.zeros((4, 2))}, r"world 2: observation has shape \(2,\)"),
        ({"valid": np.ones(3, bool)}, r"world 2: valid has shape \(3,\)"),
        ({"legal": np.zeros((4, 3), bool)}, "world 2: legal allows no action"),
    ],
)
def test_bad_data_from_a_users_env_names_the_world(change, message):
    class Lies(Nim):
        def reset(self, **options):
            return replace(super().reset(**options), **change)

    kinds = iter([Nim, Lies])
    with gymbal.make(lambda: next(kinds)(2), 4) as env, pytest.raises(gymbal.SimulatorError, match=message):
        env.reset()
