"""A batch of JAX arrays goes to the learners as any other does."""

import numpy as np
import pytest

import gymbal

pytestmark = pytest.mark.slow


@pytest.mark.needs("gymnax", "stable-baselines3")
def test_sb3_learns_cart_pole_on_gymnax():
    from stable_baselines3 import PPO

    with gymbal.make("gymnax:CartPole-v1", 16) as env:
        model = PPO("MlpPolicy", gymbal.to_sb3(env), n_steps=32, batch_size=256, learning_rate=2e-3, seed=0)
        model.learn(10_000)
        report = gymbal.evaluate(
            env, lambda step: model.predict(np.array(step.observation), None, None, True)[0], seeds=range(16)
        )
    assert report.score() > 100  # a random policy gets 22


@pytest.mark.needs("pgx")
def test_versus_on_pgx_gives_the_learner_the_result_of_its_own_seat():
    def lowest(step):
        return step.legal.argmax(axis=1)

    # Taking the lowest free square, whoever starts completes a diagonal with their fourth move.
    with gymbal.Versus(gymbal.make("pgx:tic_tac_toe", 8), lowest) as env:
        rows = gymbal.evaluate(env, lowest, seeds=range(24)).rows()
    assert {(row["length"], row["return"], row["info"]["seat"]) for row in rows} == {
        (length, result, seat) for length, result in [(4, 1), (3, -1)] for seat in (0, 1)
    }


@pytest.mark.needs("jax", "torchrl")
def test_torchrl_gets_the_rollout_that_it_gets_from_numpy():
    import torch

    def rollout(env):
        base = gymbal.to_torchrl(env)
        base.set_seed(0)
        push = torch.ones(3, dtype=torch.long)
        return base.rollout(25, lambda *_: push, break_when_any_done=False)

    plain = rollout(gymbal.make("CartPole-v1", 3))
    assert plain["next", "done"].any()
    assert (rollout(gymbal.ToJax(gymbal.make("CartPole-v1", 3))) == plain).all()


@pytest.mark.needs("jax", "rsl-rl-lib")
def test_rsl_rl_gets_the_steps_that_it_gets_from_numpy():
    import torch

    def make():
        return gymbal.make("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 3})

    envs = [gymbal.to_rsl_rl(env, seed=0) for env in (make(), gymbal.ToJax(make()))]
    for _ in range(5):
        ours, theirs = (env.step(torch.ones(2, 1)) for env in envs)
        assert all((a == b).all() for a, b in zip(ours[:3], theirs[:3], strict=True))
        assert torch.equal(ours[3]["time_outs"], theirs[3]["time_outs"])
