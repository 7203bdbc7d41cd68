from dataclasses import replace

import numpy as np
import pytest

import gymbal
from gymbal.testing import Nim, conformance


def restarts_by_itself(env, actions, where):
    step = env.step(actions, where=where)
    return env.reset(where=step.world_done) if step.world_done.any() else step


def ignores_where(env, actions, where):
    return env.step(np.where(np.asarray(actions) == 99, 0, actions))


def clips_bad_actions(env, actions, where):
    return env.step(np.clip(actions, 0, 1), where=where)


def edits_its_argument(env, actions, where):
    step = env.step(actions, where=where)
    actions[...] = 0
    return step


def reuses_a_buffer(env, actions, where):
    step = env.step(actions, where=where)
    buffer = vars(env).setdefault("buffer", step.observation)
    buffer[...] = step.observation
    return replace(step, observation=buffer)


def altering(**changes):
    def step(env, actions, where):
        step = env.step(actions, where=where)
        return replace(step, **{name: change(step) for name, change in changes.items()})

    return step


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        (restarts_by_itself, "`first` comes only|invalid row"),
        (ignores_where, "outside `where`|raises UsageError"),
        (clips_bad_actions, "raises UsageError, but it was accepted"),
        (edits_its_argument, "arguments are never changed"),
        (reuses_a_buffer, "no later call changes"),
        (altering(reward=lambda step: step.reward + 1), "an invalid row has reward 0"),
        (altering(reward=lambda step: step.reward.astype(float)), "reward should be"),
        (altering(terminated=lambda step: step.terminated & False), "have had a last step"),
        (altering(observation=lambda step: step.observation * step.valid[:, None]), "latest observation"),
        (altering(info=lambda step: {"n": np.zeros(1)}), "an entry for each row"),
    ],
)
def test_it_catches_a_broken_rule(fault, rule):
    class Broken(gymbal.Wrapper):
        def step(self, actions, *, where=None):
            return fault(self.env, actions, where)

    with pytest.raises(AssertionError, match=rule):
        conformance(lambda: Broken(gymbal.make("CartPole-v1", 3)))


def test_it_catches_a_seed_that_is_ignored():
    class Unseeded(gymbal.Wrapper):
        def reset(self, *, seed=None, **options):
            return self.env.reset(**options)

    with pytest.raises(AssertionError, match="equal seeds"):
        conformance(lambda: Unseeded(gymbal.make("CartPole-v1", 3)))


def test_nim_pays_the_taker_of_the_last_stone():
    with gymbal.make(Nim(stones=4)) as env:
        assert env.reset().acting.tolist() == [True, False]
        step = env.step([2, 0])
        assert (step.first.tolist(), step.legal[1].tolist()) == ([False, True], [True, False, False])
        step = env.step([0, 0])
    assert (step.reward.tolist(), step.terminated.tolist()) == ([-1, 1], [True, True])
