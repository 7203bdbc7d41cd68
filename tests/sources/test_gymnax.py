"""gymnax and Pgx, against their own functions with the same keys and actions."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import gymbal
from gymbal.testing import conformance
from tests.sources.pure import keys_of, quick_compiler  # noqa: F401

pytestmark = [pytest.mark.needs("gymnax", "pgx"), pytest.mark.usefixtures("quick_compiler")]


def pendulums(num_envs=3):
    return gymbal.make("gymnax:Pendulum-v1", num_envs, env_kwargs={"max_steps_in_episode": 4, "g": 9})


@pytest.mark.parametrize("factory", [pendulums, lambda: gymbal.make("pgx:kuhn_poker", 3)])
def test_they_conform(factory):
    conformance(factory, steps=12)


def test_gymnax_gives_its_own_steps_with_the_last_observation_and_each_worlds_parameters():
    import gymnax
    import jax

    raw, params = gymnax.make("Pendulum-v1")
    params, step_env, keys = params.replace(g=1.62), jax.jit(raw.step_env), keys_of(3, 3, 1)
    env = gymbal.AutoReset(pendulums())
    env.env.set_attr("g", 1.62, where=[False, True, False])
    now, (obs, state) = env.reset(seed=3), raw.reset(next(keys), params)
    for count, actions in enumerate(np.random.default_rng(0).uniform(-2, 2, (9, 3, 1)).astype(np.float32), 1):
        np.testing.assert_array_equal(now.observation[1], obs)
        now, (obs, state, reward, *_) = env.step(actions), step_env(next(keys), state, actions[1], params)
        np.testing.assert_array_equal(now.final_observation[1], obs)
        np.testing.assert_array_max_ulp(now.reward[1], reward, 1)  # XLA fuses a batch's sum in another way
        assert (now.terminated[1], now.truncated[1]) == (False, count % 4 == 0)
        if count % 4 == 0:
            obs, state = raw.reset(next(keys), params)


def test_pgx_gives_its_own_game_and_each_player_a_last_view():
    import jax
    import pgx

    raw = pgx.make("tic_tac_toe")
    env, move, keys = gymbal.ToNumpy(gymbal.make(raw, 3)), jax.jit(raw.step), keys_of(1, 3, 0)
    step, state, policy = env.reset(seed=1), jax.jit(raw.init)(next(keys)), gymbal.random_policy(env.spec, 0)
    while not state.terminated:
        player, actions = int(state.current_player), policy(step)
        assert step.acting[:2].tolist() == [player == 0, player == 1]
        np.testing.assert_array_equal(step.observation[player], state.observation)
        np.testing.assert_array_equal(step.legal[player], state.legal_action_mask)
        step, state = env.step(actions), move(state, actions[player], next(keys))
    assert (step.reward[:2].tolist(), step.terminated[:2].tolist()) == (state.rewards.tolist(), [True, True])
    np.testing.assert_array_equal(step.observation[1 - player], state.observation)
    np.testing.assert_array_equal(step.observation[player], state.observation[..., ::-1])  # the planes swap


def test_an_illegal_move_is_an_error_with_check_values():
    env, zeros = gymbal.make("pgx:tic_tac_toe", 3, check_values=True), np.zeros(6, int)
    env.reset(seed=0)
    env.step(zeros)
    with pytest.raises(gymbal.UsageError, match="action 0 is illegal"):
        env.step(zeros)
    assert not env.step(zeros + 1).world_done.any()


def test_the_id_is_gymnaxs_own_and_so_is_a_live_env_of_any_number_of_worlds():
    import gymnax

    for source in (
        "gymnax:CartPole-v1",
        gymnax.make("CartPole-v1")[0],
        gymnax.make("CartPole-v1"),
        lambda: gymnax.make("CartPole-v1"),
    ):
        assert gymbal.make(source, 5).get_attr("force_mag") == [10] * 5
    raw, params = gymnax.make("CartPole-v1")
    env = gymbal.make((raw, params.replace(gravity=2)), 2)
    env.set_attr("gravity", 1.5, where=[False, True])
    assert env.get_attr("gravity") == [2, 1.5]
    with_its_own_step = gymnax.make("DeepSea-bsuite")
    assert gymbal.make(with_its_own_step).spec.max_episode_steps == 8


def test_what_cannot_be_exact_is_refused_with_the_way_out(monkeypatch):
    import gymnax
    from gymnax.wrappers.purerl import LogWrapper

    for message, call in {
        "close matches: gymnax:CartPole-v1": lambda: gymbal.make("gymnax:CartPole"),
        "Its parameters are .*'gravity'": lambda: gymbal.make("gymnax:CartPole-v1", env_kwargs={"g": 1}),
        "give the raw env": lambda: gymbal.make(LogWrapper(gymnax.make("CartPole-v1")[0])),
        "put gymbal.ToNumpy around": lambda: gymbal.make("gymnax:CartPole-v1", 4, workers=2),
    }.items():
        with pytest.raises(gymbal.UsageError, match=message):
            call()
    monkeypatch.delattr(gymnax.environments.environment.Environment, "is_truncated")  # as in 0.0.9
    with pytest.raises(gymbal.UsageError, match="gymnax>=1"):
        gymbal.make("gymnax:CartPole-v1")


def test_the_command_runs_and_checks_them():
    from gymbal.cli import app

    arguments = ["pgx:kuhn_poker", "--envs", "3", "--episodes", "6", "--json"]
    result = CliRunner().invoke(app, ["run", *arguments])
    assert json.loads(result.stdout)["episodes"] == 6
    assert gymbal.check("gymnax:CartPole-v1", steps=60) == []
