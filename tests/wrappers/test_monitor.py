from dataclasses import replace

import numpy as np
import pytest

import gymbal
from gymbal.testing import Counter, Nim, Respawn, conformance
from gymbal.wrappers.episode_stats import EpisodeStats
from tests.toys import Relay, Says, TwoCalls, counters, zeros


@pytest.mark.parametrize("source", [Counter, Nim, Relay])
def test_it_conforms(source):
    conformance(lambda: gymbal.Monitor(gymbal.make(source, 3)))


@pytest.mark.parametrize("inner", [lambda env: env, TwoCalls], ids=["fused", "two calls"])
@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_every_episode_has_its_own_return_and_length(inner, end):
    monitor = gymbal.Monitor(inner(gymbal.make(Counter(3, end))))
    env = gymbal.AutoReset(monitor)
    env.reset()
    assert np.isnan(monitor.last["return"]).all()
    for episode in range(5):
        for _ in range(3):
            env.step([0])
        assert (monitor.last["return"], monitor.last["length"]) == ([3], [3])
        assert monitor.summary()["episodes"] == episode + 1
    assert monitor.summary()["return_mean"] == monitor.summary()["length_mean"] == 3
    assert np.isnan(monitor.summary()["success_once_mean"])


def test_a_lost_life_is_no_end_and_no_return_carries_over():
    monitor = gymbal.Monitor(gymbal.TimeLimit(gymbal.make(Says(info={"lives": 0}, reward=2)), 5))
    assert gymbal.evaluate(monitor, zeros, 2).returns.tolist() == [[10], [10]]
    assert monitor.summary()["return_mean"] == 10


def test_waiting_and_abandoned_episodes_are_not_counted():
    with gymbal.Monitor(counters(2, 9)) as env:
        env.reset()
        for _ in range(4):
            env.step([0, 0])
        env.reset()
    np.testing.assert_equal(env.last["length"], [2, np.nan])
    assert env.summary()["episodes"] == 1


@pytest.mark.parametrize(("key", "asked"), [("success", None), ("is_success", None), ("won", "won")])
def test_success_once_and_at_the_end_are_apart(key, asked):
    class Wins(Counter):
        def step(self, action):
            return *super().step(action)[:4], {key: self.steps == 2 and self.episode == 0}

    monitor = gymbal.Monitor(gymbal.make(Wins), asked)
    env = gymbal.AutoReset(monitor)
    env.reset()
    for once in (1, 0):
        for _ in range(3):
            env.step([0])
        assert (monitor.last["success_once"], monitor.last["success_at_end"]) == ([once], [0])


def test_it_counts_the_raw_reward():
    class Scales(gymbal.Wrapper):
        def step(self, actions, *, where=None):
            step = self.env.step(actions, where=where)
            return replace(step, reward=step.reward * 100)

    assert gymbal.evaluate(Scales(counters(3)), zeros, 1).returns.tolist() == [[3]]


def test_a_success_of_nan_is_none():
    env = gymbal.make(Says, env_kwargs=[{"length": 1, "info": {"success": x}} for x in (np.nan, 1.0)])
    assert gymbal.evaluate(env, zeros, 2).success_once.ravel().tolist() == [0, 1]
    with pytest.raises(gymbal.UsageError, match="success_key must be the name of one entry"):
        gymbal.Monitor(env, ["success"])


def test_the_compiled_count_gives_the_very_numbers_of_the_portable_one():
    from gymbal.wrappers.episode_kernel import count_episodes

    rng, spec = np.random.default_rng(0), Respawn(num_envs=5).spec
    compiled, portable = EpisodeStats(spec, None), EpisodeStats(spec, None)
    compiled._kernel = count_episodes
    for time in range(200):
        valid = rng.random(10) < 0.8
        first, terminated, truncated, crashed, success = valid & (rng.random((5, 10)) < 0.2)
        step = gymbal.Step(
            observation=None,
            reward=np.float32(rng.normal(size=10) * valid),
            valid=valid,
            first=first,
            terminated=terminated,
            truncated=truncated,
            crashed=crashed & truncated,
            acting=valid,
            world_done=valid[:5],
            info={"success": success} if time > 20 and time % 3 else {},
        )
        compiled.count(step)
        portable._count_portably(step, portable._read_success(step.info, valid))
    np.testing.assert_equal((compiled.row_state, compiled.totals), (portable.row_state, portable.totals))
    assert compiled.totals.all()


def test_recent_gives_the_means_since_it_was_last_asked_also_after_a_restore():
    monitor = gymbal.Monitor(counters(2, 5))
    env = gymbal.AutoReset(monitor)
    env.reset()

    def play(steps):
        for _ in range(steps):
            env.step([0, 0])
        means = monitor.recent()
        return means["episodes"], means["length_mean"]

    assert play(4) == (2, 2)
    saved = env.snapshot()
    assert play(2) == (2, 3.5)
    np.testing.assert_equal(play(1), (0, np.nan))
    env.restore(saved)
    assert play(2) == (2, 3.5)
    assert monitor.summary()["length_mean"] == 11 / 4
