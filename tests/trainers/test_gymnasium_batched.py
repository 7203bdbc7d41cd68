"""`to_gymnasium` on simulators whose worlds move together."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import gymbal
from gymbal import UsageError, to_gymnasium
from tests.sources.test_vector import SAME, NativeVectorEnv
from tests.toys import Relay, counters, limited
from tests.trainers.test_gymnasium import MODES, Talker, assert_same, play


def test_worlds_that_idle_without_a_trace_are_exact_in_next_step_mode():
    ours = to_gymnasium(limited(gymbal.make(Talker, 3), can_pause=False))
    assert_same(play(ours, 30), play(SyncVectorEnv([Talker] * 3), 30))


@pytest.mark.parametrize("inner", MODES)
def test_a_vector_env_that_cannot_pause_is_exact_or_refused(inner):
    def source(worlds):
        envs = SyncVectorEnv([Talker] * worlds, autoreset_mode=MODES[inner])
        return gymbal.make(gymnasium.vector.VectorWrapper(envs))

    for mode, worlds in ("same_step", 3), ("disabled", 3), ("next_step", 1):
        theirs = SyncVectorEnv([Talker] * worlds, autoreset_mode=MODES[mode])
        ours = to_gymnasium(source(worlds), mode)
        assert_same(*(tuple(result[:-1] for result in play(envs, 20)) for envs in (ours, theirs)))
    with pytest.raises(UsageError, match=r'cannot pause.*autoreset="same_step"'):
        to_gymnasium(source(3))


def test_worlds_that_can_neither_pause_nor_reset_are_refused_in_next_step_mode():
    with pytest.raises(UsageError, match="cannot pause"):
        to_gymnasium(limited(counters(2, 3), can_pause=False, can_reset=False))


def test_a_vector_env_with_one_generator_gets_the_seed_itself():
    to_gymnasium(gymbal.make(simulator := NativeVectorEnv(SAME)), "same_step").reset(seed=4)
    assert simulator.np_random_seed == 4


def test_each_row_gets_the_attribute_of_its_own_copy_of_a_batched_simulator():
    numbers = iter(range(9))

    def source():
        simulator = Relay(2)
        simulator.number = next(numbers)
        return simulator

    assert to_gymnasium(gymbal.make(source, 4)).get_attr("number") == (0,) * 4 + (1,) * 4


@pytest.mark.needs("envpool")
def test_envpool_steps_as_it_does_by_itself():
    import envpool

    ours = to_gymnasium(gymbal.make("envpool:CartPole-v1", 3))
    theirs = envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=7)
    assert_same(ours.reset(seed=7)[0], theirs.reset()[0])
    for _ in range(40):
        mine, other = ours.step(np.ones(3, int)), theirs.step(np.ones(3, int))
        assert_same((mine[0], mine[2]), (other[0], other[2]))


@pytest.mark.needs("mani-skill")
def test_maniskill_shows_a_start_that_has_not_idled():
    from tests.sources.robots import sliders

    envs = to_gymnasium(gymbal.make(sliders(2)))
    envs.reset(seed=0)
    results = [envs.step(np.float32([[2], [0]])) for _ in range(6)]
    assert [info["elapsed_steps"].tolist() for *_, info in results] == [
        [1, 1], [0, 2], [1, 3], [0, 4], [1, 0], [0, 1]
    ]  # fmt: skip
    assert all(result[0]["place"][0] < 1 for result in results[1::2])
    with pytest.raises(UsageError, match="in a reset of all"):
        envs.reset(seed=1, options={"reset_mask": np.array([True, False])})
