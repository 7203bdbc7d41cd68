"""Agents who come and go, and whose spaces differ."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import gymbal
from gymbal import transforms as T
from gymbal.testing import conformance
from tests.sources.games import Knockout, Script
from tests.toys import zeros

LIVES = {"red_0": (0, 2), "red_1": (0, 6), "blue": (3, 5), "never": (99, 99)}
PAY = {1: {"blue": 7}, 2: {"red_0": 1, "red_1": 2}, 5: {"blue": 4}}
LATE = PAY | {6: {"red_0": -5}}
BOTH = {"a": (0, 2), "b": (0, 2)}
NESTED = {
    "a": (
        Dict(x=Tuple([MultiBinary(2), Discrete(2, start=-1)]), y=MultiDiscrete([2, 9])),
        Dict(z=Box(1, 2, (2, 1))),
    ),
    "b": (
        Dict(x=Tuple([MultiBinary(3), Discrete(4)]), y=MultiDiscrete([3, 2, 2])),
        Dict(z=Box(1, 3, (1, 3), float)),
    ),
}


def run(env):
    steps = [env.reset()]
    while not steps[-1].world_done.all():
        steps.append(env.step(zeros(steps[-1])))
    return steps


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (Knockout, {}),
        (Knockout, {"hold_departed": True}),
        (lambda: Script(LIVES, PAY), {"critic": True}),
        (lambda: Script(LIVES, LATE), {"hold_departed": True}),
        (lambda: Script(BOTH, spaces=NESTED), {"critic": True}),
    ],
)
def test_it_conforms(factory, options):
    conformance(lambda: gymbal.make(factory, 3, **options), steps=30)


def test_wrappers_conform_around_it():
    def wrapped():
        env = gymbal.TimeLimit(gymbal.ActionRepeat(gymbal.make(lambda: Script(LIVES, PAY), 3), 2), 3)
        return gymbal.Transformed(gymbal.Monitor(env), [T.AgentId(), T.Stack("observation", 2)])

    conformance(wrapped, steps=30)


def test_agents_die_early_and_join_late_and_get_all_that_they_are_paid():
    steps = run(gymbal.make(Script(LIVES, PAY)))
    assert ["".join(str(int(step.valid[row])) for step in steps) for row in range(4)] == [
        "1110000",
        "1111111",
        "0001110",
        "0000000",
    ]
    assert [step.reward[2] for step in steps] == [0, 0, 0, 7, 0, 4, 0]
    assert [step.info["move_reward"][2] for step in steps] == [0, 7, 0, 0, 0, 4, 0]
    repeated = run(gymbal.ActionRepeat(gymbal.make(Script(LIVES, PAY)), 2))
    assert repeated[1].info["move_reward"].tolist() == [1, 2, 7, 0]


def test_pay_after_an_agent_has_left_is_held_for_or_refused():
    with pytest.raises(
        gymbal.SimulatorError, match=r"red_0 was paid -5 after its last step.*hold_departed=True"
    ):
        run(gymbal.make(Script(LIVES, LATE)))
    steps = run(gymbal.make(Script(LIVES, LATE), hold_departed=True))
    assert [step.acting[0] for step in steps] == [True] * 2 + [False] * 5
    assert [(step.reward[0], step.terminated[0]) for step in steps if step.valid[0]] == [
        (0, 0),
        (0, 0),
        (-4, 1),
    ]
    assert steps[-1].observation[0] == 2
    with pytest.raises(gymbal.UsageError, match="would lose the last steps"):
        gymbal.TimeLimit(gymbal.make(Script(LIVES, LATE), hold_departed=True), 4)


def test_each_agent_has_its_own_flag_and_its_own_last_observation():
    env = gymbal.AutoReset(gymbal.make(Script(BOTH, truncates=["b"])))
    env.reset(), env.step([0, 0])
    now = env.step([0, 0])
    assert (now.terminated.tolist(), now.truncated.tolist()) == ([True, False], [False, True])
    assert (now.final_observation.tolist(), now.observation.tolist()) == ([[2], [2]], [[0], [0]])


def test_empty_turns_are_taken_and_each_reward_follows_its_players_last_action():
    env = gymbal.make(Knockout)
    steps = [env.reset(), *(env.step([action] * 3) for action in (0, 1, 0, 1))]
    assert env.spec.agents == ("0", "1", "2")
    assert [step.acting.nonzero()[0].tolist() for step in steps] == [[0], [1], [2], [0], []]
    assert [step.reward.tolist() for step in steps[1:]] == [[0, 10, 0], [0, 1, 20], [21, 0, 0], [1, 0, 11]]
    assert steps[-1].observation.tolist() == [[0, 4], [1, 2], [2, 4]]
    assert steps[1].legal.tolist() == [[True] * 3, [True, True, False], [True] * 3]
    assert env.call("render") == ["4 moves"]
    with pytest.raises(gymbal.UsageError, match=r"use call\('render'\)"):
        env.render()


def test_unequal_spaces_are_padded_and_the_padded_actions_are_illegal():
    spaces = {"a": (Box(1, 2, (3,)), Discrete(2)), "b": (Box(-1, 5, (5,)), Discrete(4))}
    env = gymbal.make(raw := Script(BOTH, spaces=spaces))
    step = env.reset()
    assert (env.spec.observation_space, env.spec.action_space) == spaces["b"]
    assert (env.spec.observation_space_of("a"), env.spec.action_space_of("a")) == spaces["a"]
    assert step.observation.tolist() == [[*raw.observe("a"), 0, 0], [*raw.observe("b")]]
    assert step.legal.tolist() == [[True, True, False, False], [True] * 4]


def test_nests_are_padded_and_actions_cut_back():
    env = gymbal.make(raw := Script(BOTH, spaces=NESTED))
    assert env.spec.observation_space == Dict(
        x=Tuple([MultiBinary(3), Discrete(5, start=-1)]), y=MultiDiscrete([3, 9, 2])
    )
    env.reset(), env.step({"z": 1 + np.arange(12).reshape(2, 2, 3) / 16})
    assert [own["z"].tolist() for own in raw.actions[0].values()] == [[[1], [1.1875]], [[1.375, 1.4375, 1.5]]]


@pytest.mark.parametrize(
    ("one", "other", "why"),
    [
        (Box(0, 1, (2,)), Discrete(2), "different kinds"),
        (Box(0, 1, (2,)), Box(0, 1, (2, 2)), "numbers of axes differ"),
        (Dict(x=Discrete(2)), Dict(y=Discrete(2)), "keys differ"),
        (MultiDiscrete([2, 2]), MultiDiscrete([2, 3]), "only a lone Discrete has a mask"),
    ],
)
def test_spaces_that_cannot_be_padded_are_refused_by_name(one, other, why):
    with pytest.raises(gymbal.UsageError, match=rf"a has .* and b has .*{why}"):
        gymbal.make(Script(BOTH, spaces={"a": (Discrete(2), one), "b": (Discrete(2), other)}))


def test_only_the_mask_is_taken_out_of_an_observation():
    class Masked(Script):
        def observe(self, agent):
            return super().observe(agent) | {"action_mask": [0, 1]}

    space = Dict(observation=Discrete(3), action_mask=MultiBinary(2), goal=Discrete(4))
    step = gymbal.make(Masked(BOTH, spaces=dict.fromkeys(BOTH, (space, Discrete(2))))).reset()
    assert (set(step.observation), step.legal.tolist()) == ({"observation", "goal"}, [[False, True]] * 2)


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (Script(BOTH, info={"action_mask": [0, 0]}), "allows no action"),
        (Script(BOTH, info={"action_mask": [1]}), r"action_mask has shape \(1,\)"),
        (Script(BOTH, {1: {"b": np.nan}}), "is NaN"),
        (Script(BOTH, {1: {"c": 1}}), "'c' is none of the possible agents"),
        (Script({"a": (0, 2), "b": (9, 9)}, {1: {"b": 1}}), "b was paid 1, but never took part"),
    ],
)
def test_a_game_that_breaks_the_rules_is_named(faulty, message):
    with pytest.raises(gymbal.SimulatorError, match=f"world 1: .*{message}"):
        run(gymbal.make([Script(BOTH), faulty]))


def test_scores_are_reported_by_agent_and_by_team():
    monitor = gymbal.Monitor(gymbal.make(lambda: Script(LIVES, PAY), 2), teams={"blue": "red"})
    report = gymbal.evaluate(monitor, zeros, 4)

    def means(groups):
        return {
            name: (each["episodes"], each["return_mean"], each["length_mean"])
            for name, each in groups.items()
        }

    by_agent = {"red_0": (4, 1, 2), "red_1": (4, 2, 6), "blue": (4, 11, 2), "never": (0, np.nan, np.nan)}
    np.testing.assert_equal([means(report.by_agent), means(monitor.summary("agent"))], [by_agent] * 2)
    assert list(means(report.by_team).items())[:2] == [("red", (8, 1.5, 4)), ("blue", (4, 11, 2))]
    assert means(monitor.summary("team"))["red"] == (12, 14 / 3, 10 / 3)
    with pytest.raises(gymbal.UsageError, match="unknown agent 'red0'; close matches: red_0"):
        gymbal.evaluate(monitor, zeros, 1, teams={"red0": "a"})


def test_agent_id_tells_the_rows_apart_live_and_on_a_robot():
    env = gymbal.Transformed(gymbal.make(lambda: Script(BOTH), 2), [T.AgentId()])
    env.reset(), env.step([0] * 4)
    assert env.reset(where=[False, True]).observation.tolist() == [[1, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 1]]
    assert env.spec.observation_space == Box(0, np.float32([99, 1, 1]))
    env.pipeline.save("pipeline")
    pipeline = gymbal.Pipeline.load("pipeline")
    assert pipeline.stream()({"observation": [5], "agent": 1})["observation"].tolist() == [5, 0, 1]
    with pytest.raises(gymbal.UsageError, match="needs the key 'agent'"):
        pipeline({"observation": [[5], [5]]})
    with pytest.raises(gymbal.UsageError, match="cannot serve an Env of 3 agents"):
        gymbal.Transformed(gymbal.make(Knockout), pipeline)


@pytest.mark.slow
def test_workers_that_restarted_for_an_interrupted_autoreset_ask_for_a_full_reset():
    class Fails(T.Transform):
        def forward(self, x, key):
            assert (x < 2).all()
            return x

    with gymbal.make([lambda: Script(BOTH), lambda: Script({"a": (0, 9), "b": (0, 9)})], workers=2) as raw:
        env = gymbal.AutoReset(gymbal.Transformed(raw, [Fails("observation")]))
        env.reset(), env.step([0] * 4)
        with pytest.raises(AssertionError):
            env.step([0] * 4)
        with pytest.raises(gymbal.UsageError, match="reset of all worlds"):
            env.step([0] * 4)
        assert env.reset().observation.tolist() == [[0]] * 4
