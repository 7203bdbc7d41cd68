"""Snapshots of simulators and wrappers that use what is outside them: objects, functions and generators."""

import itertools
import random
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal import SnapshotError
from gymbal.state import get_state
from gymbal.testing import Nim

SCHEDULES = {"easy": lambda sim: 1, "hard": lambda sim: 7}


class Task(gymnasium.Env):
    """Its reward is `pay(self)`."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(1)

    def __init__(self, pay, **attributes):
        vars(self).update(attributes, pay=pay)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, float(self.pay(self)), False, False, {}


class Bonus(gymbal.Wrapper):
    def __init__(self, env, level):
        super().__init__(env)
        self.level = level

    def on_step(self, step):
        self.level["seen"] += 1
        self.row_state["reward"] = step.reward
        return step


def gain(sim):
    return sim.level["gain"]


def make_and_reset(pay, num_envs=1, **attributes):
    env = gymbal.make(lambda: Task(pay, **attributes), num_envs)
    env.reset(seed=0)
    return env


def rewards(env, steps=1):
    return [reward for _ in range(steps) for reward in env.step([0] * env.spec.rows).reward.tolist()]


@pytest.mark.parametrize(("worlds", "expected"), [(None, [1, 2]), ([0, 1], [1, 2]), ([0, None], [1, 9])])
def test_worlds_that_were_built_with_one_object_get_their_own_and_the_callers_stays(worlds, expected):
    level = {"gain": 9}
    with make_and_reset(gain, 2, level=level) as env, make_and_reset(gain, 2, level=level) as other:
        env.set_attr("level", {"gain": 1}, where=[True, False])
        env.set_attr("level", {"gain": 2}, where=[False, True])
        other.restore(env.snapshot(), worlds=worlds)
        assert (rewards(other), level) == (expected, {"gain": 9})


def test_worlds_share_after_a_restore_just_what_they_shared_before():
    def pay(sim):
        sim.total += 1
        return sim.rng.random() + sim.total[0] + next(sim.turns)

    def make():
        return make_and_reset(
            pay, 2, rng=np.random.default_rng(), total=np.zeros(1), turns=itertools.cycle([1, 2, 3])
        )

    with make() as env, make() as fresh:
        env.set_attr("total", np.zeros(1))
        saved, expected = env.snapshot(), rewards(env, 2)
        for each in (fresh, env):
            each.restore(saved)
            assert rewards(each, 2) == expected


def test_a_wrapper_gets_back_the_object_that_it_was_built_with_and_no_other_is_written():
    levels = [{"seen": 0}, {"seen": 10}, {"seen": 20}]
    with Bonus(make_and_reset(gain, level={"gain": 1}), levels[0]) as env:
        env.reset()
        first, env.level = env.snapshot(), levels[1]
        second, env.level = env.snapshot(), levels[2]
        step = env.step([0])
        env.restore(second, worlds=[0])
        env.restore(second)
        assert (env.level, levels, step.reward[0]) == ({"seen": 10}, [{"seen": n} for n in (1, 10, 21)], 1)
        levels[0]["seen"] = 5
        env.restore(first)
        assert env.level is levels[0]
        assert levels[0] == {"seen": 1}


def test_the_copies_of_a_stack_branch_with_the_arrays_that_their_helpers_hold():
    class Summed(gymbal.Wrapper):
        unsaved_attributes = ("add",)

        def __init__(self, env):
            super().__init__(env)
            self.total = np.zeros(1, np.float32)
            self.add = self.total.__iadd__

        def on_step(self, step):
            self.add(step.reward)
            step.reward = self.total * step.valid
            return step

    with gymbal.make(lambda: Summed(gymbal.make(lambda: Task(lambda sim: 1))), 2) as env:
        env.reset(seed=0)
        env.step([0, 0], where=[True, False])
        env.restore(env.snapshot(), worlds=[0, 0])
        assert rewards(env) == [2, 2]


def test_a_large_table_is_copied_once_and_is_kept_while_it_is_unchanged():
    prices = np.arange(20_000.0)
    one, other = (get_state(SimpleNamespace(prices=prices), "env")["nodes"][1][1]["data"] for _ in range(2))
    assert one is other
    with make_and_reset(lambda sim: sim.prices is prices, 2, prices=prices) as env:
        saved = env.snapshot()
        env.restore(saved, worlds=[1, 1])
        assert rewards(env) == [1, 1]
        prices[1] = 0
        env.restore(saved)
        assert (env.get_attr("prices")[0][1], prices[1]) == (1, 0)


def test_a_restore_brings_back_the_saved_lambda():
    with make_and_reset(SCHEDULES["easy"]) as env, make_and_reset(lambda sim: 3) as other:
        easy = env.snapshot()
        env.set_attr("pay", SCHEDULES["hard"])
        other.restore(env.snapshot())
        env.restore(easy)
        assert (rewards(env), rewards(other)) == ([1], [7])


def test_a_function_from_set_attr_that_no_restore_could_find_is_refused_at_the_snapshot():
    with make_and_reset(gain) as env:
        env.set_attr("pay", eval("lambda sim: 7", {"__name__": "a_notebook"}))
        env.snapshot(episodes=False)
        with pytest.raises(SnapshotError, match=r"save pay: `set_attr` gave it a_notebook:<lambda>"):
            env.snapshot()


def gust():
    return np.random.rand()  # noqa: NPY002


class Gusty(Task):
    def __init__(self):
        super().__init__(lambda sim: sim.wind() if sim.steps == 1000 else 0)

    def wind(self):
        return gust()


class Shuffled(Task):
    def __init__(self):
        super().__init__(gain, level=self.draw_level())

    def draw_level(self):
        return {"gain": random.random()}


class Noisy(gymbal.Wrapper):
    def on_step(self, step):
        step.reward += random.random()
        return step


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: gymbal.make(Gusty), "np.random, which gust"),
        (lambda: Noisy(gymbal.make(Shuffled)), "random, which Noisy.on_step"),
        (lambda: make_and_reset(gain, rng=np.random), "np.random, which env.rng"),
    ],
)
def test_code_that_may_draw_from_a_global_generator_is_refused_unless_only_a_constructor_does(make, cause):
    with make() as env:
        env.reset(seed=0)
        env.snapshot(episodes=False)
        with pytest.raises(SnapshotError, match=f"global {cause} draws.*gymbal_get_state.*episodes=False"):
            env.snapshot()


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_torchs_global_generator_is_refused_too():
    import torch

    with torch.random.fork_rng(), make_and_reset(lambda sim: torch.rand(1).item()) as env:
        rewards(env)
        with pytest.raises(SnapshotError, match="global torch"):
            env.snapshot()


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_an_opponents_generator_is_restored_and_its_learner_is_left_alone():
    import torch

    league = [SimpleNamespace(net=torch.nn.Identity(), updates=0, log=(x for x in "ab")) for _ in range(2)]
    rng = np.random.default_rng(0)

    def playing_as(learner):
        return lambda step: learner.net(rng.integers(1, size=2))

    with gymbal.Versus(Nim(1), playing_as(league[0])) as env:
        env.reset(seed=0)
        saved, draw = env.snapshot(), rng.random()
        league[0].updates, league[1].updates, env.opponent = 1, 2, playing_as(league[1])
        env.restore(saved)
        assert ([each.updates for each in league], rng.random()) == ([1, 2], draw)


def test_an_opponents_memory_by_row_refuses_to_branch_and_a_random_policy_does_not():
    class Counting:
        def __init__(self, spec):
            self.moves = np.zeros(spec.rows, int)

        def __call__(self, step):
            self.moves += step.acting
            return self.moves % 1

    def branch(make_opponent, worlds):
        one, many = (gymbal.Versus(game, make_opponent(game.spec)) for game in (Nim(1), Nim(worlds)))
        one.reset(seed=0)
        many.restore(one.snapshot(), worlds=[0] * worlds)

    branch(gymbal.random_policy, 1), branch(gymbal.random_policy, 2)
    with pytest.raises(SnapshotError, match=r"Versus\.opponent\.moves has an entry for each row"):
        branch(Counting, 2)


@pytest.mark.needs("pygame-ce")
def test_a_surface_whose_pixels_a_step_reads_is_state():
    import pygame

    def paint(sim):
        red = sim.canvas.get_at((1, 1)).r + 1
        sim.canvas.fill((red, 0, 0))
        return red

    for flags in (0, pygame.SRCALPHA):
        with (
            make_and_reset(paint, canvas=pygame.Surface((3, 2), flags, 32)) as env,
            make_and_reset(paint, canvas=None) as fresh,
        ):
            rewards(env, 2)
            saved = env.snapshot()
            rewards(env, 2)
            for each in (env, fresh):
                each.restore(saved)
                assert rewards(each, 2) == [3, 4]


@pytest.mark.needs("pygame-ce")
def test_a_surface_is_state_however_a_step_reads_it():
    import pygame

    def by_bytes(sim):
        sim.canvas.fill((1, 0, 0), special_flags=pygame.BLEND_ADD)
        return pygame.image.tobytes(sim.canvas, "RGB")[0]

    def by_size(sim):
        sim.canvas = pygame.transform.scale_by(sim.canvas, 2)
        return np.log2(sim.canvas.get_width())

    class Painter(Task):
        def step(self, action):
            if self.render_mode == "human":
                self.render()
            return 0, self.render_trail(), False, False, {}

        def render_trail(self):
            self.canvas.fill((1, 0, 0), special_flags=pygame.BLEND_ADD)
            return self.canvas.get_at((0, 0)).r

    for task, pay in (Task, by_bytes), (Task, by_size), (Painter, None):
        with gymbal.make(task(pay, canvas=pygame.Surface((1, 1), 0, 32))) as env:
            env.reset(seed=0)
            rewards(env, 2)
            saved = env.snapshot()
            rewards(env, 2)
            env.restore(saved)
            assert rewards(env, 2) == [3, 4]


@pytest.mark.needs("pygame-ce")
def test_a_surface_that_a_step_reads_only_to_fill_a_window_is_left_out():
    import pygame

    class Shown(Task):
        def step(self, action):
            if self.render_mode == "human":
                self.render()
            return super().step(action)

        def render(self):
            return pygame.surfarray.array3d(self.canvas)

    with gymbal.make(Shown(gain, canvas=(canvas := pygame.Surface((1, 1), 0, 32)))) as env:
        env.reset(seed=0)
        saved = env.snapshot()
        canvas.fill((7, 0, 0))
        env.restore(saved)
        assert env.get_attr("canvas")[0].get_at((0, 0)).r == 7
