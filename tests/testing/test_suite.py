from dataclasses import replace

import numpy as np
import pytest

import gymbal
from gymbal.core.arguments import check_where, world_seeds
from gymbal.testing import Counter, Nim, conformance
from tests.toys import Relay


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


def rewriting(change):
    """A Wrapper that changes what both reset and step return."""

    class Rewrites(gymbal.Wrapper):
        def reset(self, **options):
            return change(self.env.reset(**options))

        def step(self, actions, *, where=None):
            return change(self.env.step(actions, where=where))

    return Rewrites


def without_valid_rows(step, is_done):
    never = np.zeros_like(step.valid)
    flags = dict.fromkeys(("valid", "first", "terminated", "truncated", "acting"), never)
    numbers = {name: np.zeros_like(getattr(step, name)) for name in ("observation", "reward")}
    return gymbal.Step(world_done=np.full_like(step.world_done, is_done), **flags, **numbers)


class NeverValid(Relay):
    is_done = False

    def _report(self, moved):
        return without_valid_rows(super()._report(moved), self.is_done)


class DoneAtReset(NeverValid):
    is_done = True


@pytest.mark.parametrize("num_envs", [1, 3])
def test_it_catches_a_world_that_is_never_done(num_envs):
    endless = rewriting(lambda step: replace(step, world_done=step.world_done & False))
    with pytest.raises(AssertionError, match="valid rows until it sets `world_done`"):
        conformance(lambda: endless(gymbal.make("CartPole-v1", num_envs)))


@pytest.mark.parametrize("kind", [NeverValid, DoneAtReset])
def test_it_catches_an_env_in_which_nothing_happens(kind):
    with pytest.raises(AssertionError, match="had none in 1000 steps"):
        conformance(lambda: gymbal.make(kind(2)))


def repeats_the_last_seed(env, seeds, where):
    last = vars(env).setdefault("last", [0] * len(seeds))
    for world in np.flatnonzero(where):
        last[world] = last[world] if seeds[world] is None else seeds[world]
    return env.reset(seed=last, where=where)


def falls_back_on_a_fixed_seed(env, seeds, where):
    return env.reset(seed=[w if seed is None else seed for w, seed in enumerate(seeds)], where=where)


def gives_all_the_first_seed(env, seeds, where):
    return env.reset(seed=seeds[:1] * len(seeds) if all(where) else seeds, where=where)


def seeds_worlds_outside_where(env, seeds, where):
    for world, seed in enumerate(seeds):
        if seed is not None:
            env.set_attr("np_random", np.random.default_rng(seed), where=np.arange(len(seeds)) == world)
    return env.reset(seed=seeds, where=where)


class Coin(Counter):
    """All of its chance is in one toss, at its first step."""

    def step(self, action):
        seen, _, *others = super().step(action)
        return seen, float(self.steps == 1 and self.np_random.random() < 0.5), *others

    def _observe(self):
        return [self.steps]


@pytest.mark.parametrize("source", ["CartPole-v1", Coin])
@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        (repeats_the_last_seed, "keeps its random stream"),
        (falls_back_on_a_fixed_seed, "keeps its random stream"),
        (gives_all_the_first_seed, "a seed of its own"),
        (seeds_worlds_outside_where, "whatever is refused, unread"),
    ],
)
def test_it_catches_a_broken_rule_of_seeding(source, fault, rule):
    class Broken(gymbal.Wrapper):
        def reset(self, *, seed=None, where=None, options=None):
            return fault(self.env, world_seeds(seed, 3) or [None] * 3, check_where(where, 3))

    with pytest.raises(AssertionError, match=rule):
        conformance(lambda: Broken(gymbal.make(source, 3)))


class Levels(Counter):
    """It shows the next of three levels in each episode, whatever the seed."""

    level = 0

    def reset(self, **options):
        self.level = (self.level + 1) % 3
        return super().reset(**options)

    def _observe(self):
        return [self.level]


@pytest.mark.parametrize("seed", [0, 100, 200])
@pytest.mark.parametrize("source", [Coin, Levels])
def test_worlds_with_little_or_no_chance_pass(source, seed):
    conformance(lambda: gymbal.make(source, 8), seed=seed)


class CannotPause(Relay):
    """A world that is left out of a step is abandoned."""

    def __init__(self, can_reset):
        super().__init__(3)
        self.spec = replace(self.spec, can_pause=False, can_reset=can_reset)

    def step(self, actions, *, where=None):
        self.time[~check_where(where, 3)] = 9
        return super().step(actions)


@pytest.mark.parametrize("can_reset", [False, True])
def test_an_env_that_cannot_pause_passes_only_if_it_heeds_where(can_reset):
    class IgnoresWhere(CannotPause):
        def step(self, actions, *, where=None):
            return super().step(actions)

    conformance(lambda: gymbal.make(lambda: CannotPause(can_reset), 6))
    with pytest.raises(AssertionError, match="outside `where`"):
        conformance(lambda: gymbal.make(IgnoresWhere(can_reset)))


def test_info_may_be_an_array_of_strings():
    talks = rewriting(lambda step: replace(step, info={"mood": np.where(step.valid, "up", "down")}))
    conformance(lambda: gymbal.make(talks(Nim(2))))


def test_a_bare_env_is_told_where_the_checks_come_from():
    with pytest.raises(AssertionError, match=r"wrap it in gymbal\.make"):
        conformance(Nim)


def test_nim_pays_the_taker_of_the_last_stone():
    with gymbal.make(Nim(stones=4)) as env:
        assert env.reset().acting.tolist() == [True, False]
        step = env.step([2, 0])
        assert (step.first.tolist(), step.legal[1].tolist()) == ([False, True], [True, False, False])
        step = env.step([0, 0])
    assert (step.reward.tolist(), step.terminated.tolist()) == ([-1, 1], [True, True])
