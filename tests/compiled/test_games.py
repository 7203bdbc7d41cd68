"""Several agents get the bookkeeping that PettingZoo's source gives the same game."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.compiled import Simulator
from gymbal.testing import conformance
from tests.sources.games import Knockout, Script

pytestmark = pytest.mark.slow


def follow_script(world, time):
    for agent in range(3):
        begin, end = world.lives[agent]
        world.terminated[agent] = time < begin or (time >= end and agent != 1)
        world.truncated[agent] = time >= end and agent == 1


def script_step(world, actions):
    follow_script(world, world.steps + 1)
    for agent in range(3):
        world.reward[agent] = world.pay[world.steps + 1, agent]
        world.chosen[agent] = actions[agent]


def script_observe(world, agent, out):
    out[0] = world.steps


def allow_all(world, agent, out):
    out[:] = True


SCRIPT = Simulator(
    observation_space=spaces.Box(0, 99, (1,)),
    action_space=spaces.Discrete(2),
    agents=("a", "b", "c"),
    state={"chosen": (np.uint8, 3)},
    parameters={"lives": np.array([[0, 2], [0, 5], [1, 4]]), "pay": np.zeros((6, 3))},
    reset=lambda world: follow_script(world, 0),
    step=script_step,
    observe=script_observe,
    legal=allow_all,
)


def knockout_reset(world):
    world.moves[:] = 0


def knockout_step(world, action):
    mover, players = world.turn, 0
    for agent in range(3):
        if not world.terminated[agent]:
            world.reward[agent], players = 1 if agent == mover else 10, players + 1
    world.moves[mover] += 1
    if action == 1:
        world.terminated[mover] = True
    if action == 1 and players == 2:
        world.terminated[:] = True
    world.turn = (mover + world.stride) % 3
    if world.stride == 1 and world.terminated[world.turn]:
        world.turn = (mover + 2) % 3


def knockout_observe(world, agent, out):
    out[0], out[1] = agent, world.steps


def knockout_legal(world, agent, out):
    out[0] = out[1] = agent != world.stuck


KNOCKOUT = Simulator(
    observation_space=spaces.Box(0, np.inf, (2,)),
    action_space=spaces.Discrete(3),
    agents=("0", "1", "2"),
    turn_based=True,
    state={"moves": (np.int32, 3)},
    agent_info=["moves"],
    parameters={"stride": 1, "stuck": -1},
    reset=knockout_reset,
    step=knockout_step,
    observe=knockout_observe,
    legal=knockout_legal,
)


def assert_same_steps(ours, theirs):
    """Whole steps, partial steps and partial resets alike."""
    policy, rng, worlds = gymbal.random_policy(ours.spec, 0), np.random.default_rng(0), ours.spec.num_envs
    pairs = [(ours.reset(), theirs.reset())]
    for call in range(60):
        actions, where = policy(pairs[-1][1]), rng.random(worlds) < 0.7
        if call % 20 < 15:
            both = zip(ours.step_and_reset(actions), theirs.step_and_reset(actions), strict=True)
            pairs += [pair for pair in both if pair[1] is not None]
        elif call % 20 < 19:
            pairs.append((ours.step(actions, where=where), theirs.step(actions, where=where)))
        else:
            pairs.append((ours.reset(where=where), theirs.reset(where=where)))
    for pair in pairs:
        fields = [{name: getattr(step, name) for name in step.__dataclass_fields__} for step in pair]
        for each in fields:
            each["info"] = each["info"]["move_reward"], each["info"]["_move_reward"]
        np.testing.assert_equal(*fields)


def payments(pay):
    return np.array([[pay.get(time, {}).get(agent, 0) for agent in "abc"] for time in range(6)], float)


@pytest.mark.parametrize("holds", [False, True])
def test_agents_who_join_late_and_leave_early_get_pettingzoos_steps(make, holds):
    pay = {1: {"a": 1, "c": 0.5}, 2: {"a": -2, "b": 3}, 5: {"b": 0.1, **({"a": 7, "c": 8} if holds else {})}}
    lives = {"a": (0, 2), "b": (0, 5), "c": (1, 4)}
    theirs = gymbal.make(lambda: Script(lives, pay, truncates=["b"]), 11, hold_departed=holds)
    assert_same_steps(make(SCRIPT, 11, env_kwargs={"pay": payments(pay)}, hold_departed=holds), theirs)


@pytest.mark.parametrize("holds", [False, True])
def test_agents_in_turns_get_pettingzoos_steps(make, holds):
    theirs = gymbal.make(Knockout, 11, hold_departed=holds)
    assert_same_steps(make(KNOCKOUT, 11, hold_departed=holds), theirs)


@pytest.mark.parametrize(
    ("simulator", "options"),
    [(SCRIPT, {}), (KNOCKOUT, {"hold_departed": True}), (KNOCKOUT, {"workers": 2, "on_error": "restart"})],
)
def test_a_game_conforms(simulator, options):
    conformance(lambda: gymbal.make(simulator, 5, **options), steps=30)


def test_different_games_in_one_batch_hold_last_steps_too():
    ours = gymbal.make([KNOCKOUT, replace(KNOCKOUT)], hold_departed=True)
    assert_same_steps(ours, gymbal.make(Knockout, 2, hold_departed=True))


def test_the_action_of_an_agent_who_is_not_in_play_is_not_read(make):
    env = make(SCRIPT)
    env.reset()
    env.step_and_reset(np.array([1, 1, 999]))
    assert env.get_attr("chosen")[0].tolist() == [1, 1, 0]


def test_the_limit_truncates_all_who_are_in_play_and_info_is_each_agents_own(make):
    env = make(KNOCKOUT, env_kwargs={"max_episode_steps": 2})
    env.reset()
    assert env.step([1, 0, 0]).info["moves"].tolist() == [1, 0, 0]
    step = env.step([0, 0, 0])
    assert step.valid.tolist() == step.truncated.tolist() == step.info["_moves"].tolist() == [0, 1, 1]
    assert (step.first.tolist(), step.reward.tolist()) == ([0, 0, 1], [0, 1, 20])
    assert (step.info["moves"].tolist(), step.world_done.tolist()) == ([0, 1, 0], [True])


def test_an_illegal_action_moves_no_world(make):
    env = gymbal.AutoReset(make(KNOCKOUT, 2))
    env.reset()
    env.step(np.zeros(6, int))
    with pytest.raises(gymbal.UsageError, match=r"world 1 \(row 4\): action 2 is illegal"):
        env.step(np.array([2, 0, 2, 0, 2, 0]))
    assert np.array_equal(env.env.get_attr("moves"), [[1, 0, 0]] * 2)


@pytest.mark.parametrize(
    ("simulator", "mistake", "message"),
    [
        (KNOCKOUT, {"stride": 0}, "world.turn must be an agent who is still in play"),
        (KNOCKOUT, {"stuck": 1}, "for 1, legal allows no action"),
        (SCRIPT, {"pay": payments({3: {"a": 1}})}, "for a, it was paid after its last step.*hold_departed"),
        (SCRIPT, {"pay": payments({1: {"b": 1e39}})}, "for b, reward .* more than float32 can hold"),
        (SCRIPT, {"lives": [[0, 1], [0, 1], [3, 4]], "pay": payments({1: {"c": 1}})}, "for c, .*never took"),
        (SCRIPT, {"lives": [[1, 2]] * 3}, "reset left no agent in play"),
    ],
)
def test_a_broken_rule_names_its_world_and_agent(make, simulator, mistake, message):
    def play(env):
        env.reset()
        for _ in range(3):
            env.step([0, 0, 0, 1, 1, 1])

    with pytest.raises(gymbal.SimulatorError, match=f"world 1: {message}"):
        play(make(simulator, env_kwargs=[{}, mistake]))


def test_a_branch_keeps_held_steps_and_pending_rewards(make):
    def finish(env):
        steps = [env.step([action] * env.spec.rows) for action in (0, 0, 1)]
        return [(step.reward[-3:], step.valid[-3:], step.observation[-3:]) for step in steps]

    env, plans = (make(KNOCKOUT, worlds, hold_departed=True) for worlds in (1, 4))
    env.reset()
    env.step([1, 0, 0])
    plans.restore(env.snapshot(), worlds=[0] * 4)
    np.testing.assert_equal(finish(plans), expected := finish(env))
    assert expected[-1][0].tolist() == [1, 1, 11]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agents": ("a", "a")}, "different names"),
        ({"state": {"turn": int}}, "'turn' cannot name"),
        ({"state": {"moves": (int, 2)}}, "an entry for each agent"),
        ({"observe": lambda world, out: None}, r"observe must take \(world, agent, out\), in .*test_games"),
        ({"step": lambda world, action: (1.0, False)}, "step must set world.reward.*test_games"),
    ],
)
def test_a_game_in_the_wrong_form_is_refused(change, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.make(replace(KNOCKOUT, **change))
