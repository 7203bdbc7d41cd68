from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.testing import Counter, Nim, conformance
from tests.toys import Relay

pytestmark = pytest.mark.slow  # many start processes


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
        ({"reward": [0, 0, 0, [0]]}, "world 2: reward is not an array"),
        ({"info": None}, "world 2: info is None, not a dict"),
        ({"info": {"n": 3}}, r"world 2: info\['n'\] has shape \(\), not an entry for each of 4 rows"),
        ({"info": {"a": {"n": np.zeros(2)}}}, r"world 2: info\['a'\]\['n'\] has shape \(2,\)"),
        ({"info": {"n": np.zeros(4), "_n": np.ones(4, int)}}, r"world 2: info\['_n'\] is a presence mask"),
    ],
)
def test_bad_data_from_a_users_env_names_the_world(change, message):
    class Lies(Nim):
        def reset(self, **options):
            return replace(super().reset(**options), **change)

    kinds = iter([Nim, Lies])
    with gymbal.make(lambda: next(kinds)(2), 4) as env, pytest.raises(gymbal.SimulatorError, match=message):
        env.reset()


def nim(num_envs=2, stones=None, **facts):
    env = Nim(num_envs, stones)
    env.spec = replace(env.spec, **facts)
    return env


def test_a_mask_that_the_spec_does_not_declare_is_an_error():
    with gymbal.make(nim(masked=False)) as env, pytest.raises(gymbal.SimulatorError, match="masked=True"):
        env.reset()


def test_a_vector_reward_is_refused_at_once():
    with pytest.raises(gymbal.UsageError, match="one reward a row"):
        gymbal.make(nim(reward_space=spaces.Box(0, 1, (2,))))


class Bare(Nim):
    def __init__(self):
        pass


@pytest.mark.parametrize("source", [Bare, Bare(), [Bare()]])
def test_an_env_without_a_spec_is_refused(source):
    with pytest.raises(gymbal.UsageError, match="Bare has no spec"):
        gymbal.make(source)


@pytest.mark.parametrize(("num_envs", "workers"), [(3, 0), (6, 0), (6, 2)])
@pytest.mark.parametrize("can_pause", [False, True])
def test_without_can_reset_only_a_finished_world_restarts_alone(num_envs, workers, can_pause):
    first, second = np.eye(num_envs, dtype=bool)[:2]
    ones, wins = np.zeros(2 * num_envs, int), 2 * first.repeat(2)
    source = partial(nim, 3, stones=3, can_reset=False, can_pause=can_pause)
    with gymbal.make(source, num_envs, workers=workers) as env:
        env.reset()
        env.step(wins)
        with pytest.raises(gymbal.UsageError, match="world 1 cannot restart now"):
            env.reset(where=first | second)
        assert env.reset(where=first).first.tolist() == [True] + [False] * (2 * num_envs - 1)
        assert env.step(ones).observation[[1, 2], 0].tolist() == [2, 1]


def test_a_finished_world_that_has_idled_cannot_restart_alone():
    with gymbal.make(nim(stones=3, can_reset=False, can_pause=False)) as env:
        env.reset()
        env.step([2, 0, 0, 0])
        env.step([0, 0, 0, 0])
        with pytest.raises(gymbal.UsageError, match="world 0 cannot restart now"):
            env.reset(where=[True, False])
        assert env.step([0, 0, 0, 0]).reward.tolist() == [0, 0, 1, -1]


def test_a_refusal_breaks_the_batch_only_if_another_copy_has_moved():
    class Picky(Nim):
        def reset(self, *, options=None, where=None, **others):
            if options and where is None:
                raise gymbal.UsageError("no options")
            return super().reset(where=where, **others)

    with gymbal.make([Nim, Picky], env_kwargs={"stones": 5}) as env:
        env.reset()
        with pytest.raises(gymbal.UsageError, match="no options"):
            env.reset(where=[False, True], options={"a": 1})
        assert env.step([0] * 4).observation.ravel().tolist() == [5, 4, 5, 4]
        with pytest.raises(gymbal.SimulatorError, match="world 1: it refused a call that other worlds took"):
            env.reset(options={"a": 1})


def test_a_tuple_observation_that_is_too_long_is_an_error():
    class Long(Nim):
        def reset(self, **options):
            step = super().reset(**options)
            return replace(step, observation=(step.observation,) * 2)

    long = Long()
    long.spec = replace(long.spec, observation_space=spaces.Tuple([long.spec.observation_space]))
    with gymbal.make(long) as env, pytest.raises(gymbal.SimulatorError, match="observation has 2 parts"):
        env.reset()
