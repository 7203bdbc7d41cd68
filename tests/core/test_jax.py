import numpy as np
import pytest

import gymbal
from gymbal.core.arguments import world_seeds

pytestmark = [pytest.mark.needs("jax"), pytest.mark.slow]


class Double(gymbal.Wrapper):
    def on_step(self, step):
        step.reward *= 2
        return step


def walk(*args, **kwargs):
    from tests.jax_toys import Walk

    return Walk(*args, **kwargs)


def as_lists(result):
    import jax

    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(result)]


@pytest.mark.both
def test_a_users_jax_env_runs_under_wrappers_and_auto_reset():
    import jax

    monitor = gymbal.Monitor(Double(walk()))
    env = gymbal.AutoReset(monitor)
    env.reset(seed=0)
    run = [env.step(np.array([0, 1, 2])) for _ in range(6)]
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(run))
    assert [now.reward.tolist() for now in run] == [[2, 4, 6]] * 6
    assert [t for t, now in enumerate(run) if now.truncated[0]] == [4]
    assert [t for t, now in enumerate(run) if now.terminated[1] and now.first[1]] == [2, 5]
    assert run[1].final_observation[:, 1].tolist() == [2, 2, 2]
    assert run[1].observation[:, 1].tolist() == [2, 2, 0]
    assert monitor.last["return"].tolist() == [5, 6, 6]
    assert monitor.summary()["episodes"] == 6
    assert monitor.summary()["success_at_end_mean"] == 5 / 6


def test_a_jax_stack_goes_on_from_a_saved_snapshot_and_branches():
    env, actions = gymbal.AutoReset(gymbal.Monitor(Double(walk()))), np.array([1, 1, 1])
    env.reset(seed=0)
    before = env.step(actions)
    env.snapshot().save("walk.safetensors")
    expected = [as_lists(env.step(actions)) for _ in range(4)]
    saved = gymbal.Snapshot.load("walk.safetensors")
    assert env.restore(saved).observation.tolist() == before.observation.tolist()
    assert [as_lists(env.step(actions)) for _ in range(4)] == expected
    assert env.env.summary()["episodes"] == 3
    env.restore(saved, worlds=[2, None, 2])
    seen = [env.step(actions).observation.tolist() for _ in range(4)]
    assert [rows[0] for rows in seen] == [rows[2] for rows in seen] == [now[0][2] for now in expected]


@pytest.mark.both
def test_a_traced_seed_gives_the_seeds_of_its_value():
    import jax

    traced = jax.jit(lambda seed: world_seeds(seed, 3))
    for seed in (2**31 - 1, jax.random.key(1), jax.random.PRNGKey(1)):
        assert traced(seed).tolist() == world_seeds(seed, 3)
    assert world_seeds(jax.random.key(1), 3) != world_seeds(jax.random.key(2), 3)


@pytest.mark.both
def test_to_jax_arrays_and_back_changes_no_value():
    import jax

    plain, there = (gymbal.AutoReset(f(gymbal.make("CartPole-v1", 2))) for f in (lambda x: x, gymbal.ToJax))
    back = gymbal.AutoReset(gymbal.ToNumpy(gymbal.ToJax(gymbal.make("CartPole-v1", 2))))
    envs = plain, there, back
    results = [[env.reset(seed=3)] + [env.step(np.array([0, 1])) for _ in range(12)] for env in envs]
    assert as_lists(results[0]) == as_lists(results[1]) == as_lists(results[2])
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(results[1]))
    assert all(leaf.flags.writeable for leaf in jax.tree.leaves(results[2]))


@pytest.mark.needs("torch")
def test_a_tensor_and_a_jax_array_never_change_each_other():
    import jax
    import torch

    from gymbal.arrays.convert import to_device

    inner = walk()
    env = gymbal.ToTorch(inner)
    env.reset(seed=0)
    step = env.step(torch.tensor([0, 1, 2]))
    step.observation.zero_()
    assert inner.world_state["seen"][:, 1].tolist() == [1, 1, 1]
    again = gymbal.ToJax(env).step(jax.numpy.array([0, 0, 0]))
    assert again.observation[:, 1].tolist() == [2, 2, 2]
    for given in (torch.ones(64), np.ones(64, np.float32)):
        taken = to_device(given, inner.spec.device)
        given[:] = 0
        assert taken.sum() == 64
    assert to_device(torch.tensor([2**40]), inner.spec.device).tolist() == [2**40]


class Bonus(gymbal.Wrapper):
    def on_reset(self, step, where, seeds):
        step.reward = step.reward + 10 * step.valid
        return step


@pytest.mark.parametrize(
    ("wrap", "paid", "expected"), [(Double, 0, [2, 2]), (Bonus, 0, [11, 1]), (Double, 3, [8, 2])]
)
def test_auto_reset_passes_on_what_a_reset_pays_and_compiles_nothing_again(wrap, paid, expected, caplog):
    import jax
    from gymnasium import spaces

    from gymbal.sources.jax import JaxEnv, Outcome

    two = spaces.Discrete(2)
    spec = gymbal.Spec(num_envs=1, observation_space=two, action_space=two, max_episode_steps=2)
    env = JaxEnv(spec, lambda *_: Outcome(0, 0, paid), lambda *_: Outcome(0, 1, 1), has_cheap_reset=True)
    loop = gymbal.AutoReset(wrap(env))
    run = [loop.reset(seed=0), loop.step([0]), loop.step([0])]
    with jax.log_compiles():
        run += [loop.step([0]), loop.step([0])]
    assert not caplog.records
    assert [now.reward.item() for now in run] == [0, *expected, *expected]
    assert [now.first.item() for now in run] == [True, False, True, False, True]
    jax.eval_shape(loop.step, np.zeros(1, np.int32))  # a wait for a traced value would raise
