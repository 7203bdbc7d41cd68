"""Snapshots of scalar worlds and of records."""

from copy import deepcopy

import numpy as np
import pytest

import gymbal
from gymbal.arrays.tree import map_tree
from tests.compiled.test_games import KNOCKOUT
from tests.compiled.test_records import PATH, fields

pytestmark = pytest.mark.slow

CART_POLE = "compiled:CartPole-v1"


def run(env, step, calls=25):
    policy, seen = gymbal.random_policy(env.spec, 0), []
    for _ in range(calls):
        seen += filter(None, env.step_and_reset(policy(seen[-1] if seen else step)))
    return list(map(fields, seen))


@pytest.mark.parametrize(
    ("source", "workers"),
    [*(pytest.param(source, 0, marks=pytest.mark.both) for source in (CART_POLE, PATH)), (PATH, 2)],
)
def test_a_run_goes_on_bit_for_bit_from_a_file(tmp_path, source, workers):
    with gymbal.make(source, 70) as env, gymbal.make(source, 70, workers=workers) as other:
        env.set_attr("wind" if source is PATH else "sutton_barto_reward", [1, 2] if source is PATH else True)
        step = env.reset(seed=0)
        step = env.step(gymbal.random_policy(env.spec, 1)(step), where=np.arange(70) % 3 > 0)
        env.snapshot().save(tmp_path / "saved")
        again = other.restore(gymbal.Snapshot.load(tmp_path / "saved"))
        np.testing.assert_equal(fields(again), fields(step))
        np.testing.assert_equal(run(other, again), run(env, step))


@pytest.mark.parametrize("source", [CART_POLE, PATH, KNOCKOUT])
def test_the_first_snapshot_has_the_latest_step_though_the_caller_has_changed_it(source):
    for calls in range(16):
        env = gymbal.make(source, 3)
        step, policy = env.reset(seed=0), gymbal.random_policy(env.spec, 0)
        for call in range(calls):
            if calls % 3 == 1 and call > calls - 5:
                step = env.step(policy(step))
            elif calls % 6 == 2 and call == calls - 1:
                step = env.reset(where=[True, False, True])
            else:
                *_, step = filter(None, env.step_and_reset(policy(step)))
        expected = deepcopy(fields(step))
        map_tree(lambda array: array is None or array.fill(1), fields(step))
        np.testing.assert_equal(fields(env.restore(env.snapshot())), expected)


@pytest.mark.parametrize("source", [CART_POLE, PATH])
@pytest.mark.parametrize("seed", [None, 1, 2**70])
def test_a_world_branches_into_chosen_worlds_whose_futures_only_a_seed_parts(source, seed):
    env, calm, few = (gymbal.make(source, worlds) for worlds in (70, 70, 2))
    few.reset(seed=5), env.reset(seed=0), calm.reset(seed=0)
    saved = few.snapshot()
    env.restore(saved, worlds=[1] * 69 + [None], seed=seed)
    np.testing.assert_equal(
        env.get_attr("state"), few.get_attr("state")[1:] * 69 + calm.get_attr("state")[69:]
    )
    futures = draws(env)
    assert futures[69] == draws(calm)[69]
    assert set(futures[:69]) == {draws(few)[1]} if seed is None else len(set(futures)) == 70
    env.restore(saved, worlds=[1] * 70, seed=seed)
    assert draws(env)[:69] == futures[:69]


def draws(env):
    """A number from each world's generator."""
    start = env.reset()
    is_path = env.spec.masked
    return (
        env.step(np.ones((env.spec.rows, 2), int)).reward if is_path else start.observation[:, 0]
    ).tolist()


def test_the_futures_of_neighbouring_seeds_are_independent():
    env = gymbal.make(CART_POLE, 10_000)
    env.reset(seed=0)
    env.restore(env.snapshot(), worlds=[0] * 10_000, seed=list(range(10_000)))
    starts = env.reset().observation
    correlations = np.corrcoef(np.hstack([starts[1:], starts[:-1]]).T) - np.eye(8)
    assert np.abs(correlations).max() < 0.04  # four standard errors


def test_another_simulator_or_layout_is_refused():
    env, held, car = gymbal.make(KNOCKOUT), gymbal.make(KNOCKOUT, hold_departed=True), gymbal.make(CART_POLE)
    env.reset()
    with pytest.raises(gymbal.UsageError, match="other fields"):
        held.restore(env.snapshot())
    with pytest.raises(gymbal.UsageError, match="this env is compiled:CartPole-v1"):
        car.restore(env.snapshot())
