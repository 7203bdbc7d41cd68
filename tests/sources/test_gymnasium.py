from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import gymbal
from gymbal.testing import Counter, conformance
from tests.toys import NESTED, TAXI, Echo, Says, counters

pytestmark = pytest.mark.both

ORACLES = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "FrozenLake-v1", "Blackjack-v1", TAXI, "Hopper-v5"]


def row(nest, world):
    return tuple(part[world] for part in nest) if isinstance(nest, tuple) else nest[world]


def require_info(info, world, theirs):
    assert {name for name in info if name[0] != "_" and info[f"_{name}"][world]} == theirs.keys()
    for name, value in theirs.items():
        np.testing.assert_array_equal(info[name][world], value)


# In workers: a tuple of integers, an info with arrays, and float64 with continuous actions.
@pytest.mark.parametrize(
    ("env_id", "workers"),
    [*((name, 0) for name in ORACLES), ("Blackjack-v1", 2), (TAXI, 2), ("Hopper-v5", 2)],
)
def test_every_world_replays_gymnasium(env_id, workers):
    limit = {"max_episode_steps": 25}
    oracles = [gymnasium.make(env_id, **limit) for _ in range(3)]
    with gymbal.AutoReset(gymbal.make(env_id, 3, env_kwargs=limit, workers=workers)) as env:
        assert env.spec.observation_space == oracles[0].observation_space
        assert env.spec.max_episode_steps == 25
        policy, now = gymbal.random_policy(env.spec, 0), env.reset(seed=7)
        for world, oracle in enumerate(oracles):
            start, _ = oracle.reset(seed=(7 + world * 2654435761) % 2**31)
            np.testing.assert_array_equal(row(now.observation, world), start)
        for _ in range(80):
            now = env.step(actions := policy(now))
            for world, oracle in enumerate(oracles):
                seen, reward, terminated, truncated, info = oracle.step(actions[world])
                np.testing.assert_array_equal(row(now.final_observation, world), seen)
                assert now.reward[world] == np.float32(reward)
                assert (now.terminated[world], now.truncated[world]) == (terminated, truncated)
                require_info(now.info, world, info)
                seen, info = oracle.reset() if terminated or truncated else (seen, {})
                np.testing.assert_array_equal(row(now.observation, world), seen)
                require_info(now.reset_info, world, info)


@pytest.mark.parametrize("env_id", ORACLES)
def test_ids_conform(env_id):
    conformance(lambda: gymbal.make(env_id, 3, env_kwargs={"max_episode_steps": 15}))


SPACES = [spaces.Discrete(3, start=-1), spaces.Box(0, 1, ()), spaces.MultiBinary((2, 2)), NESTED]
SPACES += [spaces.Box(0, 1, (2, 0))]


@pytest.mark.parametrize("space", SPACES, ids=["Discrete", "scalar", "MultiBinary", "nested", "empty"])
def test_each_kind_of_space_conforms(space):
    conformance(lambda: gymbal.make(partial(Echo, space), 3))


@pytest.mark.parametrize("workers", [0, 2])
def test_nested_actions_reach_their_world_and_come_back(workers):
    with gymbal.make(Echo, 3, workers=workers) as env:
        actions = gymbal.random_policy(env.spec, 0)(env.reset(seed=0))
        np.testing.assert_equal(env.step(actions).observation, actions)


def test_a_space_that_fits_no_array_is_refused_by_name():
    with pytest.raises(gymbal.UsageError, match=r"observation\.words is a Sequence space"):
        gymbal.make(Echo(spaces.Dict({"words": spaces.Sequence(spaces.Discrete(5))})))


def test_taxis_mask_stays_in_info_unless_it_is_asked_for():
    with gymbal.make(TAXI, 2) as plain, gymbal.make(TAXI, 2, legal_key="action_mask") as masked:
        step = plain.reset(seed=0)
        assert step.legal is None
        forbidden = step.info["action_mask"].argmin(axis=1)
        assert plain.step(forbidden).valid.all()
        assert (masked.reset(seed=0).legal == step.info["action_mask"]).all()
        with pytest.raises(gymbal.UsageError, match="illegal"):
            masked.step(forbidden)
    conformance(lambda: gymbal.make(TAXI, 3, legal_key="action_mask", env_kwargs={"max_episode_steps": 9}))


class Rota(Counter):
    """Only action `t mod 3` is legal."""

    def __init__(self):
        super().__init__(4)
        self.action_space = spaces.Discrete(3)

    def reset(self, **options):
        return super().reset(**options)[0], {"mask": [1, 0, 0]}

    def step(self, action):
        return *super().step(action)[:4], {"mask": np.arange(3) == self.steps % 3}


@pytest.mark.parametrize("workers", [0, 2])
def test_legal_matches_the_observation_also_after_a_restart(workers):
    with gymbal.AutoReset(gymbal.make(Rota, 2, legal_key="mask", workers=workers)) as env:
        now = env.reset()
        for _ in range(10):
            assert now.legal.dtype == bool
            assert (now.legal == (np.arange(3) == now.observation % 100 % 3)).all()
            with pytest.raises(gymbal.UsageError, match="illegal"):
                env.step(now.legal.argmin(axis=1))
            actions, now.legal[...] = now.legal.argmax(axis=1), False
            now = env.step(actions)


@pytest.mark.parametrize(("info", "message"), [({"mask": [0, 0, 0]}, "allows no action"), ({}, "is missing")])
def test_an_acting_row_needs_a_legal_action(info, message):
    class Stuck(Rota):
        def step(self, action):
            return *super().step(action)[:4], info

    with gymbal.make([Rota, Stuck], legal_key="mask") as env:
        env.reset()
        with pytest.raises(gymbal.SimulatorError, match=rf"world 1: info\['mask'\] {message}"):
            env.step([0, 0])


@pytest.mark.parametrize("workers", [0, 2])
def test_attributes_and_methods_reach_the_chosen_simulators(workers):
    with gymbal.make("Pendulum-v1", 3, workers=workers) as env:
        env.set_attr("g", 2.0, where=[False, True, True])
        assert env.get_attr("g") == [10.0, 2.0, 2.0]
        assert [each.g for each in env.get_attr("unwrapped", where=[True, False, True])] == [10.0, 2.0]
        assert env.call("get_wrapper_attr", ["g"], where=[False, False, True]) == [2.0]
        with pytest.raises(gymbal.UsageError, match="no attribute 'gravity'"):
            env.get_attr("gravity")
        with pytest.raises(gymbal.UsageError, match="not a method"):
            env.call("g")


@pytest.mark.parametrize("workers", [0, 2])
def test_an_id_renders_without_asking(workers):
    oracle = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    oracle.reset(seed=4)
    with gymbal.make("CartPole-v1", 2, workers=workers) as env:
        env.reset(seed=[9, 4])
        assert (env.render(1) == oracle.render()).all()
        assert env.get_attr("screen", where=[True, False]) == [None]


def test_without_a_render_mode_only_a_rendered_world_draws_in_its_steps(monkeypatch):
    class Draws(Counter):
        def __init__(self, render_mode=None):
            super().__init__()
            self.render_mode, self.drawn = render_mode, 0

        def step(self, action):
            self.drawn += self.render_mode is not None
            return super().step(action)

    monkeypatch.setitem(
        gymnasium.registry, "Draws-v0", gymnasium.envs.registration.EnvSpec("Draws-v0", Draws)
    )
    with gymbal.make("Draws-v0", 2, env_kwargs={"render_mode": None}) as env:
        env.reset()
        env.step([0, 0])
        assert (env.render(1) == 10).all()
        env.step([0, 0])
        assert env.get_attr("drawn") == [0, 1]


def test_a_factory_without_a_render_mode_is_told_how_to_get_one():
    with gymbal.make(lambda: gymnasium.make("CartPole-v1")) as env:
        env.reset()
        with pytest.raises(gymbal.UsageError, match="render_mode='rgb_array'"):
            env.render()


def test_mujoco_renders_each_world():
    with gymbal.make("Hopper-v5", 2) as env:
        env.reset(seed=[1, 2])
        before = env.render(0)
        for _ in range(20):
            env.step([[0, 0, 0], [-1, -1, -1]], where=[False, True])
        assert before.shape == (480, 480, 3)
        assert (env.render(1) != before).any()
        assert (env.render(0) == before).all()


def test_a_simulators_exception_keeps_its_traceback():
    class Fails(Counter):
        def reset(self, **options):
            raise KeyError("no level")

    with gymbal.make([Counter, Fails]) as env, pytest.raises(gymbal.SimulatorError) as caught:
        env.reset()
    assert caught.value.world == 1
    assert 'raise KeyError("no level")' in caught.value.traceback
    assert isinstance(caught.value.__cause__, KeyError)


def test_each_world_gets_the_options_whole():
    class Takes(Counter):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0] + options.pop("start"), {}

    options = {"start": 5}
    with gymbal.make(Takes, 2) as env:
        assert env.reset(options=options).observation.tolist() == [[5], [5]]
    assert options == {"start": 5}


def test_all_simulators_close_even_if_one_raises():
    simulators, closed = [Says(), Says(), Says()], []
    simulators[0].close, simulators[2].close = lambda: closed.append(0), lambda: closed.append(2)
    simulators[1].close = lambda: 1 / 0
    with pytest.raises(gymbal.SimulatorError, match="world 1: close raised ZeroDivisionError"):
        gymbal.make(simulators).close()
    assert closed == [0, 2]


def test_counters_of_unequal_length_conform():
    conformance(lambda: counters(1, 2, 5))
