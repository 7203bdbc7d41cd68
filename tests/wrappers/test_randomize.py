"""`Randomize`, and what it builds on: `set_attr(each=True)` and reset options for each world."""

import gc
import sys
import tracemalloc
from functools import partial
from types import SimpleNamespace
from zlib import crc32

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal import Randomize, UsageError
from gymbal.testing import Counter, Nim, conformance
from tests.engines.traps import die
from tests.snapshots import Case, digest, require_exact_here
from tests.toys import Relay


class Spring(Counter):
    """It shows its stiffness as of the reset, plus the option `offset`, and ends after `length` steps."""

    def __init__(self):
        super().__init__()
        self.body, self.shown = SimpleNamespace(stiffness=0.0), 0.0

    def reset(self, *, seed=None, options=None):
        self.shown = self.body.stiffness + (options or {}).get("offset", 0)
        return super().reset(seed=seed)

    def _observe(self):
        return np.float32([self.shown])

    def do(self, function):
        return function()


DRAWS = {"body.stiffness": lambda rng: rng.uniform(1, 2), "length": lambda rng: int(rng.integers(2, 5))}


def springs(num_envs=4, **arguments):
    return Randomize(gymbal.make(Spring, num_envs, **arguments), DRAWS)


def episodes(env, count=5, seed=0):
    """The stiffness in each world's first episodes. Their first info must have it, and their length."""
    loop, played = gymbal.AutoReset(env), [[] for _ in range(env.spec.num_envs)]
    now, left = loop.reset(seed=seed), np.zeros(env.spec.num_envs, int)
    while min(map(len, played)) < count:
        for world in np.flatnonzero(now.first):
            drawn = now.reset_info["randomized"]
            assert not left[world]
            assert now.observation[world, 0] == np.float32(drawn["body.stiffness"][world])
            played[world].append(now.observation[world, 0])
            left[world] = drawn["length"][world]
        now = loop.step(np.zeros(len(played), int))
        left -= now.valid
    return np.array([own[:count] for own in played])


def test_each_episode_begins_with_the_values_in_its_first_info_and_a_seed_fixes_them():
    with springs() as env, springs(1) as alone:
        run = episodes(env, seed=[5, 6, 7, 8])
        assert len(np.unique(run)) == run.size
        np.testing.assert_array_equal(episodes(env, seed=[5, 6, 7, 8]), run)
        np.testing.assert_array_equal(episodes(alone, seed=[7])[0], run[2])
    with springs() as one, springs() as other:
        assert (episodes(one, seed=None) != episodes(other, seed=None)).all()


def test_draws_are_those_of_philox_from_the_seed_the_name_and_the_episode():
    bits = [np.random.Philox(key=[9, crc32(b"body.stiffness")], counter=[0, 0, 0, k]) for k in range(5)]
    with springs(1) as env:
        expected = np.float32([np.random.Generator(each).uniform(1, 2) for each in bits])
        np.testing.assert_array_equal(episodes(env, seed=[9])[0], expected)


@pytest.mark.slow
def test_the_run_is_the_same_on_every_engine_and_after_a_worker_is_lost():
    with springs() as env:
        expected = episodes(env)
    with gymbal.make(partial(springs, 2), 4) as nested:
        np.testing.assert_array_equal(episodes(nested), expected)
    with springs(workers=2, wait_for=1) as env:
        np.testing.assert_array_equal(episodes(env), expected)
        with pytest.raises(gymbal.SimulatorError, match="killed"):
            env.call("do", [die], where=[False, False, False, True])
        np.testing.assert_array_equal(episodes(env), expected)
    with springs(workers=2, on_error="restart") as env:
        np.testing.assert_array_equal(episodes(env), expected)
        offsets = [{"offset": 10}, None, {}, {"offset": 30}]
        shown = env.reset(seed=0, options=offsets).observation[:, 0]
        np.testing.assert_allclose(shown, expected[:, 0] + [10, 0, 0, 30], rtol=1e-6)
        values = env.get_attr("body.stiffness")
        with pytest.raises(gymbal.SimulatorError, match="killed"):
            env.call("do", [die], where=[False, False, False, True])
        assert env.get_attr("body.stiffness") == values
        step, start = env.step_and_reset([0] * 4)
        assert step.crashed.tolist() == [False, False, True, True]
        np.testing.assert_array_equal(start.observation[2:, 0], expected[2:, 1])


def test_a_curriculum_acts_from_the_next_reset_and_is_part_of_a_snapshot():
    with springs() as env:
        expected = episodes(env, 2)
        env.reset(seed=0)
        easy = env.snapshot()
        env.draws["body.stiffness"] = lambda rng: rng.uniform(11, 12)
        hard = env.snapshot()
        np.testing.assert_array_equal(env.step([0] * 4).observation[:, 0], expected[:, 0])
        for saved, more in (easy, 0), (hard, 10):
            env.restore(saved)
            np.testing.assert_allclose(env.reset().observation[:, 0], expected[:, 1] + more, rtol=1e-6)


def test_a_branch_goes_on_with_its_worlds_draws_unless_it_is_seeded():
    with springs() as env:
        expected = episodes(env, 2)
        env.reset(seed=0)
        saved = env.snapshot()
        env.restore(saved, worlds=[3, 3, None, 0])
        np.testing.assert_array_equal(env.reset().observation[:, 0], expected[[3, 3, 2, 0], 1])
        env.restore(saved, worlds=[3] * 4, seed=1)
        assert len(set(env.get_attr("body.stiffness"))) == 1
        assert len(np.unique(env.reset().observation)) == 4


@pytest.mark.slow
def test_it_keeps_the_contract_and_its_snapshots_are_exact():
    conformance(springs, steps=20)
    restarting = partial(springs, on_error="restart")
    require_exact_here({"springs": Case(springs, into=restarting, calls=20)})


def test_an_agent_who_joins_late_finds_the_values_in_its_own_first_info():
    draws = {"note": lambda rng: rng.integers(1000)}

    def relay():
        env = Relay()
        env.note = 0
        return env

    with Randomize(gymbal.make(relay, 2), draws) as env:
        steps = [env.reset(seed=0), env.step([0] * 4), env.step_and_reset([0] * 4)[0]]
        assert "randomized" not in steps[1].info
        for step, agent in (steps[0], 0), (steps[2], 1):
            assert step.info["_randomized"].tolist() == step.first.tolist()
            assert step.info["randomized"]["note"][agent::2].tolist() == env.get_attr("note")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_episodes():
    def used_after(resets):
        for _ in range(resets):
            env.reset()
        sys._clear_type_cache()  # it holds up to 4,096 names of attributes
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with springs(on_error="restart") as env:
        tracemalloc.start()
        early, late = used_after(10), used_after(50)
        tracemalloc.stop()
    assert late - early < 8 * 4 * 50  # less than a pointer for each episode


def test_mistakes_are_refused_by_name():
    with gymbal.make(Spring, 2) as env:
        with pytest.raises(UsageError, match=r"lambda rng.*not 'length': \(1, 2\)"):
            Randomize(env, {"length": (1, 2)})
        with pytest.raises(UsageError, match="no attribute 'lenght'"):
            Randomize(env, {"lenght": DRAWS["length"]}).reset()
        with pytest.raises(UsageError, match="reset overwrites 'steps'"):
            Randomize(env, {"steps": DRAWS["length"]}).reset()
        with pytest.raises(UsageError, match="each of the 2 worlds, not 3"):
            env.set_attr("length", [1, 2, 3], each=True)
        with pytest.raises(UsageError, match="a list or an array, not 'ab'"):
            env.set_attr("end", "ab", each=True)
        with pytest.raises(UsageError, match="2 of them, one a world, not 1"):
            env.reset(options=[{}])
        env.set_attr("body", SimpleNamespace(stiffness=0))
        with pytest.raises(UsageError, match="shares the object 'body'"):
            env.set_attr("body.stiffness", [1, 2], each=True)


@pytest.mark.parametrize("start", [1.0, None])
def test_a_reset_that_overwrites_is_refused_when_a_curriculum_first_changes_the_value(start):
    class Forgets(Counter):
        mass = start

        def reset(self, **arguments):
            self.mass = 1.0
            return super().reset(**arguments)

    with Randomize(gymbal.make(Forgets, 2), {"mass": lambda rng: 1.0}) as env:
        if start is not None:
            env.reset()
        env.draws["mass"] = lambda rng: 2.0
        with pytest.raises(UsageError, match="reset overwrites 'mass'"):
            env.reset()


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_property_that_writes_to_an_object_of_all_worlds_is_refused(is_shared):
    class Configured(Counter):
        def __init__(self):
            super().__init__()
            self.config = shared if is_shared else dict(shared)

        mass = property(lambda self: self.config["mass"], lambda self, x: self.config.update(mass=min(x, 3)))

    shared = {"mass": 1}
    with gymbal.make(Configured, 3) as env:
        env.set_attr("mass", [2, 2, 2], each=True)
        for create in (False, True):
            with pytest.raises(UsageError, match="'config' is a dict"):
                env.set_attr("config.mass", 2, create=create)
        if is_shared:
            with pytest.raises(UsageError, match="world 0 has got another world's 'mass'"):
                env.set_attr("mass", [1, 4, 5], each=True)
            with pytest.raises(UsageError, match="world 1 has got another world's 'mass'"):
                env.set_attr("mass", 0, where=[True, False, False])
        else:
            env.set_attr("mass", [1, 4, 5], each=True)
            assert env.get_attr("mass") == [1, 3, 3]


def test_values_are_for_all_worlds_or_for_those_chosen():
    with gymbal.make(Spring, 3) as env:
        env.set_attr("body.stiffness", np.arange(3), each=True)
        env.set_attr("body.stiffness", [None, 5, None], each=True, where=[False, True, False])
        env.set_attr("body.stiffness", [7], each=True, where=[False, False, True])
        env.set_attr("note", ["a", "b", "c"], each=True, create=True)
        assert (env.get_attr("body.stiffness"), env.get_attr("note")) == ([0, 5, 7], ["a", "b", "c"])


def test_a_users_class_whose_set_attr_knows_one_value_gets_each_worlds_in_turn():
    class Doubles(gymbal.Wrapper):
        def set_attr(self, name, value, *, where=None):
            super().set_attr(name, 2 * value, where=where)

    with gymbal.Monitor(Doubles(gymbal.make(Spring, 3))) as env:
        env.set_attr("length", [1, 2, 3], each=True, where=[True, False, True])
        assert env.get_attr("length") == [2, 3, 6]


def test_a_plain_env_takes_values_into_an_array_and_options_group_by_group():
    class Piles(Nim):
        def __init__(self):
            super().__init__(3, stones=9)
            self.bonus, self.shared, self.got = np.zeros(3, int), 1, []

        def reset(self, *, seed=None, where=None, options=None):
            self.got.append((options, None if where is None else list(where)))
            return super().reset(seed=seed, where=where)

    for env in Piles(), gymbal.make(Piles):
        env.set_attr("bonus", [4, 5, 6], each=True, where=[True, False, True])
        assert env.unwrapped.bonus.tolist() == [4, 0, 6]
        with pytest.raises(UsageError, match=r"share 'shared'.*an array with an entry for each world"):
            env.set_attr("shared", [4, 5, 6], each=True)
        with pytest.raises(UsageError, match="not float64"):
            env.set_attr("bonus", [0.5] * 3, each=True)
        step = env.reset(seed=0, options=[{"a": 1}, None, {"a": 1}])
        assert env.unwrapped.got == [({"a": 1}, [True, False, True]), (None, [False, True, False])]
        assert digest(step) == digest(env.reset(seed=0))


def test_each_worlds_options_apply_at_every_restart():
    options = [{"offset": 1}, None, {"offset": 3}]
    vector = gymnasium.vector.SyncVectorEnv([Spring] * 3)
    for source in Spring, gymnasium.vector.VectorWrapper(vector):
        with gymbal.AutoReset(gymbal.make(source, 3), options=options) as env:
            seen = [env.reset().observation] + [env.step([0] * 3).observation for _ in range(4)]
            assert np.unique(seen, axis=0).ravel().tolist() == [1, 0, 3]


def test_a_vector_env_that_restarts_by_itself_begins_again_with_the_new_values():
    vector = gymnasium.vector.SyncVectorEnv([Spring] * 4, autoreset_mode="SameStep")
    with Randomize(gymbal.make(gymnasium.vector.VectorWrapper(vector)), DRAWS) as env, springs() as plain:
        np.testing.assert_array_equal(episodes(env), episodes(plain))


@pytest.mark.slow
def test_a_compiled_twin_plays_as_the_original_under_the_same_draws_and_options():
    def play(source):
        draws, limits = {"g": lambda rng: rng.uniform(1, 20)}, {"max_episode_steps": 4}
        env = Randomize(gymbal.make(source, 3, env_kwargs=limits), draws)
        with gymbal.AutoReset(env, options=[{"x_init": 0.1}, None, {"y_init": 5.0}]) as loop:
            seen = [loop.reset(seed=0).observation]
            return seen + [loop.step(np.ones((3, 1), np.float32)).observation for _ in range(10)]

    np.testing.assert_allclose(play("compiled:Pendulum-v1"), play("Pendulum-v1"), atol=1e-6)


@pytest.mark.slow
def test_a_compiled_simulator_of_records_takes_arrays():
    from gymbal.compiled import Simulator

    def reset(world):
        world.place[:] = world.goal

    def step(world, action):
        return 0.0, True

    def observe(world, out):
        out[:] = world.place

    simulator = Simulator(
        observation_space=gymnasium.spaces.Box(0, 99, (2,), np.int64),
        action_space=gymnasium.spaces.Discrete(2),
        state={"place": (np.int64, 2)},
        parameters={"goal": [0, 0]},
        reset=reset,
        step=step,
        observe=observe,
    )
    with Randomize(gymbal.make(simulator, 3), {"goal": lambda rng: rng.integers(99, size=2)}) as env:
        for start in env.reset(seed=0), env.step_and_reset(np.zeros(3, int))[1]:
            np.testing.assert_array_equal(start.observation, start.info["randomized"]["goal"])


@pytest.mark.needs("torch")
def test_on_tensors_the_values_are_tensors_too():
    with Randomize(gymbal.ToTorch(gymbal.make(Spring, 2), "cpu"), DRAWS) as env:
        step = env.reset(seed=0)
        assert step.info["randomized"]["body.stiffness"].float().equal(step.observation[:, 0])


@pytest.mark.needs("gymnax")
def test_gymnax_gets_the_same_draws_as_gymnasium_and_moves_by_them():
    draws = {"force_mag": lambda rng: rng.uniform(5, 15)}
    with Randomize(gymbal.make("gymnax:CartPole-v1", 3), draws) as env:
        start = env.reset(seed=0)
        pushed = env.step_and_reset(np.ones(3, int))[0].observation
        with pytest.warns(UserWarning, match="draws are Python functions"):
            assert not gymbal.to_jax(env).is_pure
    with Randomize(gymbal.make("CartPole-v1", 3), draws) as env:
        forces = env.reset(seed=0).info["randomized"]["force_mag"]
        env.set_attr("state", np.array(start.observation, float), each=True)
        np.testing.assert_allclose(start.info["randomized"]["force_mag"], forces, rtol=1e-6)
        np.testing.assert_allclose(pushed, env.step([1] * 3).observation, atol=1e-6)


@pytest.mark.slow
def test_the_examples_curriculum_beats_training_on_the_usual_physics(capsys):
    from examples import curriculum

    assert curriculum.main().interval[0] > 0
    assert "trained up to level 1.0" in capsys.readouterr().out
