from dataclasses import replace

import numpy as np
import pytest

import gymbal
from gymbal.testing import Counter, Nim, Respawn
from tests.evaluation.test_episodes import lean
from tests.toys import Relay, counters, zeros


def test_episode_k_comes_from_world_k_mod_n_so_short_ones_are_not_favoured():
    told = []
    with counters(1, 10) as env:
        report = gymbal.evaluate(env, zeros, 5, progress=told.append)
        assert [len(actions) for actions in env.get_attr("actions")] == [3, 20]
    assert report.lengths.tolist() == report.returns.tolist() == [[1], [10], [1], [10], [1]]
    assert told == [1, 2, 3, 4, 5]


def test_a_nan_return_survives_an_agents_next_life():
    class NanAtFirst(gymbal.Wrapper):
        def on_step(self, step):
            return replace(step, raw_reward=np.where(step.observation[:, 0] == 1, np.nan, step.raw_reward))

    report = gymbal.evaluate(NanAtFirst(Respawn(["xx.xx"])), zeros, 1)
    assert np.isnan(report.returns).all()
    assert report.lengths.tolist() == [[2 + 2]]


def test_spare_worlds_do_not_move():
    with counters(2, 3, 4) as env:
        assert gymbal.evaluate(env, zeros, 2).lengths.tolist() == [[2], [3]]
        assert env.get_attr("steps") == [2, 3, 0]


def test_each_agent_has_a_column():
    report = gymbal.evaluate(gymbal.make(Relay), zeros, 1)
    assert (report.returns.tolist(), report.lengths.tolist()) == ([[3, 13]], [[3, 3]])
    report = gymbal.evaluate(Nim(stones=1), zeros, 1)
    assert (report.returns.tolist(), report.lengths.tolist()) == ([[1, -1]], [[1, 0]])


def test_an_absent_agent_is_nan():
    np.testing.assert_equal(gymbal.evaluate(gymbal.TimeLimit(Relay(), 1), zeros, 1).returns, [[1, np.nan]])


def test_a_time_out_is_no_termination():
    env = gymbal.make([Counter(end="truncated"), Counter(end="both")])
    assert gymbal.evaluate(env, zeros, 2).terminated.tolist() == [[0], [1]]


def test_a_world_is_seeded_once_and_replays_alone():
    together = gymbal.evaluate(gymbal.make("CartPole-v1", 3), lean, 15, seed=5)
    alone = gymbal.evaluate(gymbal.make("CartPole-v1"), lean, 5, seed=(5 + 2 * 2654435761) % 2**31)
    assert together.lengths[2::3].tolist() == alone.lengths.tolist()
    assert len(np.unique(alone.lengths)) > 1


def test_a_reset_that_crashes_never_lends_its_seed_to_another_episode():
    class AsLongAsItsSeed(Counter):
        def reset(self, *, seed=None, options=None):
            if seed in failing:
                failing.remove(seed)
                raise RuntimeError("the scene did not load")
            self.length = seed if seed in range(9) else 9
            return super().reset(seed=seed)

    with gymbal.make(AsLongAsItsSeed, 2, on_error="restart") as made:
        env, failing = gymbal.TimeLimit(made, 20), [2, 3, 3]
        report = gymbal.evaluate(env, zeros, seeds=[1, 2, 3, 4])
        assert (report.lengths[:, 0].tolist(), report.crashed) == ([1, 2, 3, 4], 3)
        failing = [2]
        report = gymbal.evaluate(env, zeros, 2, seed=[1, 2])
        assert (report.lengths[:, 0].tolist(), report.seeds[1]) == ([1, 9], None)
        failing = [2] * 30
        with pytest.raises(gymbal.SimulatorError, match="max_restarts"):
            gymbal.evaluate(env, zeros, seeds=[1, 2])


@pytest.mark.parametrize(
    ("policy", "episodes", "message"), [(zeros, 0, "episodes"), (3, 1, "policy"), (zeros, 10**13, "memory")]
)
def test_a_bad_request_is_refused(policy, episodes, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.evaluate(counters(3), policy, episodes)


@pytest.mark.parametrize(
    "wrap", [lambda env: env, pytest.param(gymbal.ToTorch, marks=pytest.mark.needs("torch"))]
)
def test_a_policy_sees_every_step_of_a_world_while_another_restarts(wrap):
    def policy(step):
        seen.append(
            (float(step.observation[1, 0]), bool(step.valid[1]), bool(step.first[1]), float(step.reward[1]))
        )
        starts.append(bool(step.first[0]))
        return np.zeros(2, int)

    seen, starts = [], []
    gymbal.evaluate(wrap(counters(1, 3)), policy, 6, seed=0)
    assert seen[:3] == [(0, True, True, 0), (1, True, False, 1), (2, True, False, 1)]
    assert starts[:3] == [True] * 3


def test_the_policy_gets_each_rows_info_and_what_has_no_rows():
    class Chatty(gymbal.Wrapper):
        def reset(self, **arguments):
            return replace(self.env.reset(**arguments), info={"level": "easy", "at": np.zeros(2)})

        def step(self, actions, **arguments):
            info = {"log": {"loss": 1.0}, "contacts": [[1], [1, 2]], "at": np.ones(2)}
            return replace(self.env.step(actions, **arguments), info=info)

    def policy(step):
        infos.append(step.info)
        return [0, 0]

    infos = []
    gymbal.evaluate(Chatty(counters(1, 3)), policy, 3)
    assert infos[1]["at"].tolist() == [0, 1]
    assert (infos[1]["level"], infos[1]["log"], infos[1]["contacts"]) == ("easy", {"loss": 1}, [[1], [1, 2]])


def test_a_policy_is_told_the_rows_that_begin_an_episode_before_it_acts_for_them():
    calls = []

    class Queued:
        def reset_rows(self, mask):
            calls.append(mask.tolist())

        def __call__(self, step):
            calls.append("act")
            return zeros(step)

    with counters(2, 3) as env:
        gymbal.evaluate(env, Queued(), 4)
    assert calls == [[True, True], "act", "act", [True, False], "act", [False, True], "act", "act", "act"]
