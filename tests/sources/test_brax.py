"""Brax and MuJoCo Playground, against their own functions with the same keys and actions."""

import numpy as np
import pytest

import gymbal
from gymbal.testing import conformance
from tests.sources.pure import keys_of, quick_compiler  # noqa: F401

pytestmark = [pytest.mark.needs("brax", "playground"), pytest.mark.usefixtures("quick_compiler")]


def require_the_raw_steps(env, raw, steps):
    """World 0 plays as `raw` does, through restarts. World 1 has another mass, and so leaves it."""
    import jax

    reset, step, keys = jax.jit(raw.reset), jax.jit(raw.step), keys_of(5, 2, 0)
    loop, push, length = gymbal.AutoReset(env), np.ones((2, 1), np.float32), 0
    now, state, ends = loop.reset(seed=[5, 5]), reset(next(keys)), []
    for _ in range(steps):
        np.testing.assert_allclose(now.observation[0], state.obs, atol=1e-6)  # a batch sums in another order
        now, state, length, _ = loop.step(push), step(state, push[0]), length + 1, next(keys)
        np.testing.assert_allclose(now.final_observation[0], state.obs, atol=1e-5)
        assert not np.allclose(now.final_observation[1], state.obs, atol=1e-3)
        assert now.reward[0] == pytest.approx(float(state.reward), abs=1e-6)
        flags = bool(state.done), length == env.spec.max_episode_steps
        assert (now.terminated[0], now.truncated[0]) == flags
        if any(flags):
            state, length, ends = reset(next(keys)), 0, [*ends, flags]
    return ends


def double_in_world_1(env, name):
    env.set_attr(name, 2 * env.get_attr(name)[1], where=[False, True])
    return env


def test_brax_conforms():
    arguments = {"episode_length": 4, "obs_mode": "dict_state"}
    conformance(lambda: gymbal.make("brax:fast", 3, env_kwargs=arguments), steps=12)


def test_brax_gives_its_own_steps_and_terminations():
    from brax import envs

    raw = envs.get_environment("inverted_pendulum", backend="spring")
    env = double_in_world_1(gymbal.make(raw, 2), "link.inertia.mass")
    assert (True, False) in require_the_raw_steps(env, raw, 8)
    assert env.render(1).shape == (240, 320, 3)


def test_playground_gives_its_own_steps_and_its_time_limit():
    env = gymbal.make("playground:PendulumSwingup", 2, env_kwargs={"episode_length": 2})
    assert require_the_raw_steps(double_in_world_1(env, "body_mass"), env.simulator, 3) == [(False, True)]
    assert env.render(1).shape == (240, 320, 3)


def test_a_playground_task_conforms_with_its_repeats_and_its_own_key():
    import jax
    import jax.numpy as jnp
    from mujoco_playground import State, registry

    task = registry.load("CartpoleBalance", config_overrides={"impl": "jax", "action_repeat": 3})

    def step(state, action):  # no physics, which would take most of the time to compile
        state.info["rng"], key = jax.random.split(state.info["rng"])
        obs = jnp.stack([state.obs[0] + 1, jax.random.uniform(key)])
        return state.replace(obs=obs, reward=1.0, done=(obs[0] == 5).astype(float))

    task.reset, task.step = lambda key: State(None, jnp.zeros(2), 0.0, 0.0, {}, {"rng": key}), step
    task.render = lambda states: np.zeros((1, 2, 2, 3), np.uint8)
    conformance(lambda: gymbal.make(task, 2), steps=8)
    env, push = gymbal.make(task, 2), np.ones((2, 1))
    env.reset(seed=0)
    env.restore(env.snapshot(), worlds=[0, 0], seed=1)
    one, two = env.step(push), env.step(push)
    assert (one.reward.tolist(), two.reward.tolist(), two.terminated.tolist()) == ([3, 3], [2, 2], [1, 1])
    assert one.observation[0, 1] != one.observation[1, 1]


def test_what_cannot_be_exact_is_refused_with_the_way_out(monkeypatch):
    import mujoco
    from brax import envs

    with pytest.raises(gymbal.UsageError, match=r"AutoResetWrapper .* give the raw env"):
        gymbal.make(envs.create("fast"))
    with pytest.raises(gymbal.UsageError, match="share their contact buffers"):
        gymbal.make("playground:CartpoleBalance", env_kwargs={"impl": "warp"})
    monkeypatch.setattr(mujoco, "__version__", "4.2.0")
    with pytest.raises(gymbal.UsageError, match="mujoco<4"):
        gymbal.make("brax:inverted_pendulum")
