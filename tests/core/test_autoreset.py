import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.testing import Counter, Nim
from tests.toys import Relay, TwoCalls, counters, zeros


def play(env, steps, policy=zeros, **options):
    with gymbal.AutoReset(env, **options) as auto:
        seen = [auto.reset()]
        for _ in range(steps):
            seen.append(auto.step(policy(seen[-1])))
    return seen


PATHS = {"fused": lambda env: env, "two calls": TwoCalls}


@pytest.fixture(params=PATHS)
def path(request):
    return PATHS[request.param]


@pytest.mark.parametrize("workers", [0, 1])
def test_no_transition_joins_two_episodes(path, workers):
    seen = play(path(counters(3, workers=workers)), 5)
    pairs = [(seen[t].observation.item(), seen[t + 1].final_observation.item()) for t in range(5)]
    assert pairs == [(0, 1), (1, 2), (2, 3), (100, 101), (101, 102)]
    assert [now.first.item() for now in seen] == [True, False, False, True, False, False]
    assert [now.valid.item() for now in seen] == [False] + [True] * 5


def test_each_action_reaches_the_simulator_once(path):
    simulator, actions = Counter(2), [1, 0, 0, 1, 1, 0, 1]
    feed = iter(actions)
    play(path(gymbal.make(simulator)), 7, lambda _: [next(feed)])
    assert simulator.actions == actions


@pytest.mark.parametrize(("end", "target"), [("truncated", 10), ("terminated", 1), ("both", 1)])
def test_only_a_time_out_bootstraps_and_from_its_last_observation(path, end, target):
    now = play(path(gymbal.make(Counter(3, end))), 3)[-1]
    value = {3: 10, 100: 50}
    assert now.reward + 0.9 * ~now.terminated * value[now.final_observation.item()] == target
    assert now.truncated.item() == (end != "terminated")


def test_one_worlds_ending_leaves_the_others_alone(path):
    together, alone = play(path(counters(2, 5)), 12), play(path(counters(5)), 12)
    assert [now.observation[1, 0] for now in together] == [now.observation[0, 0] for now in alone]
    assert sum(now.world_done for now in together).tolist() == [6, 2]


def test_reward_on_a_first_step_joins_the_first_transition():
    seen = play(gymbal.make(Relay), 5)
    assert [now.reward.tolist() for now in seen[1:]] == [[1, 0], [1, 0], [1, 11], [0, 1], [0, 1]]
    assert [now.valid[1] for now in seen[1:]] == [False, False, True, True, True]


def test_an_episode_without_an_action_gives_no_transition():
    now = play(gymbal.make(Nim(stones=1)), 1)[-1]
    assert now.valid.tolist() == now.terminated.tolist() == [True, False]
    assert now.reward.tolist() == [1, 0]
    assert now.acting.tolist() == now.first.tolist() == [True, False]


def test_a_seed_replays_one_episode():
    seen = play(gymbal.make("CartPole-v1"), 40, seed=3)
    starts = [now.observation.tolist() for now in seen if now.first.item()]
    assert len(starts) > 2
    assert all(start == starts[0] for start in starts)


def test_options_apply_at_every_restart():
    seen = play(gymbal.make("CartPole-v1"), 40, options={"low": 0.125, "high": 0.125})
    assert [now.observation.tolist() for now in seen if now.first.item()][:3] == [[[0.125] * 4]] * 3


@pytest.mark.parametrize("workers", [0, 2])
def test_the_info_of_a_restart_is_apart_from_that_of_the_last_step(path, workers):
    class Tells(Counter):
        def reset(self, **options):
            return super().reset(**options)[0], {"at": -1}

        def step(self, action):
            return *super().step(action)[:4], {"at": self.steps}

    now = play(path(gymbal.make(Tells, env_kwargs=[{"length": 3}, {"length": 2}], workers=workers)), 2)[-1]
    assert now.info["at"].tolist() == [2, 2]
    assert now.reset_info["at"].tolist() == [0, -1]
    assert now.reset_info["_at"].tolist() == [False, True]


def test_a_subclass_that_changes_step_is_not_bypassed():
    class Doubles(gymbal.Monitor):
        def step(self, actions, *, where=None):
            step = super().step(actions, where=where)
            step.reward = 2 * step.reward
            return step

    assert play(Doubles(counters(3)), 1)[-1].reward.tolist() == [2]


@pytest.mark.parametrize("wrap", [gymbal.Monitor, gymbal.AutoReset, lambda env: gymbal.TimeLimit(env, 3)])
def test_autoreset_is_outermost(wrap):
    with gymbal.AutoReset(counters(3)) as auto, pytest.raises(gymbal.UsageError, match="outermost"):
        wrap(auto)


@pytest.mark.parametrize("workers", [0, 2])
def test_kept_results_never_change(path, workers):
    class Reuses(Counter):
        def __init__(self):
            super().__init__(100)
            self.observation_space = spaces.Dict({"count": self.observation_space})
            self.buffer = {"count": np.zeros(1, np.float32)}

        def _observe(self):
            self.buffer["count"][0] = self.steps
            return self.buffer

    seen = play(path(gymbal.make(Reuses, 2, workers=workers)), 10)[1:]
    assert [now.observation["count"][1, 0] for now in seen] == list(range(1, 11))
    assert [now.final_observation["count"][1, 0] for now in seen] == list(range(1, 11))
