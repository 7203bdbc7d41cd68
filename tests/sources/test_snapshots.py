"""Snapshots of real simulators, and of a user's own."""

import random
import socket
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode

import gymbal
from gymbal import SnapshotError
from tests.snapshots import Case, digest, require_exact, require_exact_here
from tests.sources.games import Knockout, Market
from tests.toys import TAXI, zeros

START = np.zeros(2)
ZOMBIES = "pettingzoo:butterfly/knights_archers_zombies"


class Walker:
    def __init__(self, place):
        self.place, self.trail = place, []


class Field(gymnasium.Env):
    """Plain data of many kinds. It first draws from `np_random` late, and starts from a shared constant."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Discrete(3)

    def __init__(self):
        self.wind, self.dice, self.episodes = 0.0, random.Random(), 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.dice.seed(seed)
        self.walkers, self.episodes = [Walker(START), Walker(START + 1)], self.episodes + 1
        self.leader = self.dice.choice(self.walkers)
        return self.leader.place, {"episodes": self.episodes}

    def step(self, action):
        for walker in self.walkers:
            walker.trail.append(int(action))
            walker.place = walker.place + self.wind + self.dice.random()
        steps = len(self.leader.trail)
        reward = self.np_random.random() if steps > 3 else sum(self.leader.trail)
        return self.leader.place, reward, steps == 9, False, {}


class Connected(Field):
    def __init__(self):
        super().__init__()
        self.link, self.far_end = socket.socketpair()

    def close(self):
        self.link.close()
        self.far_end.close()


class SavesItself(Connected):
    def gymbal_get_state(self):
        return {name: x for name, x in vars(self).items() if name not in ("link", "far_end", "wind")}

    def gymbal_set_state(self, state):
        vars(self).update(state)


def usual_wrappers():
    env = wrappers.StickyAction(gymnasium.make("CartPole-v1", max_episode_steps=30), 0.3)
    env = wrappers.RecordEpisodeStatistics(wrappers.TransformReward(env, lambda reward: 2 * reward))
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.DelayObservation(env, 2)))
    return wrappers.FrameStackObservation(wrappers.TimeAwareObservation(env), 3)


def vector(mode, form="sync", name="CartPole-v1"):
    return gymnasium.make_vec(name, 2, form, vector_kwargs={"autoreset_mode": mode})


def wrapped_vector(mode):
    return wrappers.vector.RecordEpisodeStatistics(wrappers.vector.NormalizeReward(vector(mode)))


def case(source, num_envs=2, env_kwargs=None, options=None, **settings):
    return Case(partial(gymbal.make, source, num_envs, env_kwargs=env_kwargs, **options or {}), **settings)


def set_wind(env):
    env.set_attr("wind", 0.5, where=[False, True])


def run(env, steps):
    """What the next steps give, with action 0 and with resets."""
    seen = []
    for _ in range(steps):
        seen += [digest(x) for x in env.step_and_reset(np.zeros(env.spec.rows, int)) if x is not None]
    return seen


@pytest.mark.slow
@pytest.mark.both
def test_gymnasium_and_old_gym_and_a_users_simulators_go_on_exactly_in_a_fresh_process():
    short = {"max_episode_steps": 25}
    tasks = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
    cases = {name: case(name, 1, short, points=(7,)) for name in [*tasks, "CliffWalking-v1", "Blackjack-v1"]}
    cases |= {
        mode.name: case(partial(wrapped_vector, mode), ignore=("t",), points=()) for mode in AutoresetMode
    }
    cases |= {
        "a random map": case("FrozenLake-v1", 2, {"map_name": None}, renders=True),
        "masks": case(TAXI, 1, {"is_rainy": True, **short}, {"legal_key": "action_mask"}),
        "pictures": case("Pendulum-v1", 1, short, renders=True),
        "wrappers": case(usual_wrappers, ignore=("t",)),
        "a bare vector env": case(partial(vector, AutoresetMode.NEXT_STEP)),
        "an array of one": case(partial(gymnasium.make_vec, "CartPole-v1", 1), 1),
        "old Gym": case("gym:MountainCar-v0", points=(0,)),
        "plain data": case(Field, begin=set_wind),
        "its own methods": case(lambda: wrappers.FrameStackObservation(SavesItself(), 2), begin=set_wind),
    }
    require_exact(cases)


@pytest.mark.slow
def test_pettingzoos_games_go_on_exactly_in_a_fresh_process():
    def in_turns(name, **settings):
        import mpe2  # noqa: F401
        import pettingzoo

        return pettingzoo.make("aec", name, **settings)

    games = ["tictactoe", "connect_four", "rps", "leduc_holdem", "texas_holdem", "texas_holdem_no_limit"]
    cases = {name: case(f"pettingzoo:classic/{name}", 1, points=()) for name in games}
    cases |= {
        "chess": case("pettingzoo:classic/chess", 1, points=(60,), limit=0),
        "go": case("pettingzoo:classic/go", 1, {"board_size": 5}, points=(9,)),
        "hanabi": case("pettingzoo:classic/hanabi", 1, points=(2,)),
        "reference": case("pettingzoo:mpe/simple_reference", 1, options={"critic": True}, points=(3,)),
        "crypto in turns": case(partial(in_turns, "mpe/simple_crypto-v3"), 1, points=(4,)),
        "a screen made at a reset": case("pettingzoo:butterfly/cooperative_pong", 1, calls=3, limit=0),
        "sprites": case(ZOMBIES, 1, {"spawn_delay": 2}, points=(9,), calls=20, limit=0, renders=True),
        "pictures": case("pettingzoo:classic/tictactoe", 2, points=(3,), calls=5, renders=True),
        "MPE's pictures": case("pettingzoo:mpe/simple_tag", 1, points=(3,), calls=5, renders=True),
    }
    require_exact(cases)


def test_agents_who_have_left_or_are_held_back_stay_so():
    held = {"hold_departed": True}
    require_exact_here(
        {"turns": case(Knockout, options=held, calls=20), "parallel": case(partial(Market, True), calls=20)}
    )


def test_a_branch_takes_what_set_attr_set_and_a_restore_takes_back_what_it_set_later():
    with gymbal.make(SavesItself, 3) as env:
        env.reset(seed=0)
        env.set_attr("wind", 0.5, where=[False, True, False])
        saved = env.snapshot()
        env.set_attr("wind", 2.0)
        env.restore(saved, worlds=[1, 0, None])
        assert env.get_attr("wind") == [0.5, 0.0, 2.0]
    assert not START.any()


@pytest.mark.parametrize("source", ["FrozenLake-v1", Field, "pettingzoo:classic/leduc_holdem"], ids=str)
def test_branches_share_their_future_unless_they_get_seeds(source):
    def futures(seed):
        step, seen = env.restore(saved, worlds=[0, 0], seed=seed), []
        for _ in range(15):
            actions = np.ones(env.spec.rows, int) if step.legal is None else step.legal.argmax(axis=1)
            last, start = env.step_and_reset(actions)
            step = start or last
            seen.append(step.observation.reshape(2, -1))
        return np.stack(seen, axis=1).tolist()

    with gymbal.make(source, 2) as env:
        env.reset(seed=0)
        saved = env.snapshot()
        (one, other), seeded = futures(None), futures(5)
        assert one == other != seeded[0] != seeded[1]
        assert futures(5) == seeded


@pytest.mark.parametrize(
    ("saved_from", "other", "difference"),
    [
        ("CartPole-v1", "CartPole-v0", "CartPole-v1.*CartPole-v0"),
        (Field, SavesItself, "Field.*SavesItself"),
        (Field, lambda: wrappers.ClipReward(Field(), 0, 1), r"Field.*ClipReward\(Field\)"),
        (Field, [Field, lambda: wrappers.ClipReward(Field(), 0, 1)], r"Field.*ClipReward\(Field\)"),
    ],
    ids=["id", "class", "wrapper", "second world"],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_a_snapshot_of_another_simulator_is_refused_and_changes_nothing(saved_from, other, difference):
    with gymbal.make(saved_from, 2) as env:
        env.reset(seed=0)
        saved = env.snapshot()
    with gymbal.make(other, 2) as env, gymbal.make(other, 2) as untouched:
        env.reset(seed=1)
        untouched.reset(seed=1)
        with pytest.raises(SnapshotError, match=difference):
            env.restore(saved)
        assert run(env, 3) == run(untouched, 3)


@pytest.mark.parametrize("draws", [False, True])
def test_drawing_from_a_global_generator_is_refused_but_only_seeding_it_is_not(draws):
    class Careless(Field):
        def reset(self, *, seed=None, options=None):
            np.random.seed(seed)  # noqa: NPY002
            self.wind = vars(np.random)["rand"]() if draws else 0.0  # which only a run shows
            return super().reset(seed=seed)

    with gymbal.make(Careless) as env:
        for seed in range(8):
            env.reset(seed=seed)
        env.snapshot(episodes=False)
        with pytest.raises(SnapshotError, match=r"global np\.random.*own") if draws else nullcontext():
            env.snapshot()


def test_a_refusal_leaves_a_new_env_as_it_was():
    with gymbal.make([Field, Field]) as env, gymbal.make([Field, SavesItself]) as other:
        env.reset(seed=0)
        with pytest.raises(SnapshotError, match="SavesItself"):
            other.restore(env.snapshot())
        assert other.get_attr("episodes") == [0, 0]


def test_the_worlds_of_a_wrapped_vector_env_are_not_split():
    with gymbal.make(partial(wrapped_vector, AutoresetMode.NEXT_STEP), 4) as env:
        first = env.reset(seed=0).observation
        saved = env.snapshot()
        assert env.restore(saved, worlds=[2, 3, 0, 1]).observation.tolist() == first[[2, 3, 0, 1]].tolist()
        for worlds in ([1, 0, 2, 3], [0, 3, 2, 3], [0, None, 2, 3]):
            with pytest.raises(SnapshotError, match="only together and in their order"):
                env.restore(saved, worlds=worlds)


slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("source", "cause", "setting"),
    [
        (Connected, r"env\.link: it is a socket.*gymbal_get_state", ("wind", 0.5)),
        slow("LunarLander-v3", r"env\.env\.world: it is a Box2D.*gymbal_get_state", ("gravity", -3.0)),
        slow("BipedalWalker-v3", r"env\.env\.world: it is a Box2D", ("world.warmStarting", False)),
        slow("pettingzoo:butterfly/pistonball", "space.*_cffi_backend", None),
        slow("envpool:CartPole-v1", "EnvPool has no call", None),
        slow(partial(vector, AutoresetMode.NEXT_STEP, "async"), "AsyncVectorEnv.*workers", ("gravity", 3.0)),
    ],
    ids=["socket", "LunarLander", "BipedalWalker", "Pymunk", "EnvPool", "AsyncVectorEnv"],
)
def test_what_cannot_be_exact_is_refused_but_resumes_with_new_episodes(source, cause, setting):
    with gymbal.make(source, 2) as env:
        first = env.reset(seed=0)
        if setting:
            env.set_attr(*setting, where=[False, True])
            values = env.get_attr(setting[0])
        env.step(gymbal.random_policy(env.spec, 0)(first))
        with pytest.raises(SnapshotError, match=f"{cause}.*episodes=False"):
            env.snapshot()
        env.snapshot(episodes=False).save("run.safetensors")
        used = env.restore(gymbal.Snapshot.load("run.safetensors"))
    with gymbal.make(source, 2) as env:
        start = env.restore(gymbal.Snapshot.load("run.safetensors"))
        assert start.first.all()
        assert not setting or env.get_attr(setting[0]) == values
        assert np.array_equal(start.observation, used.observation)
        if source is Connected:
            assert start.info["episodes"].tolist() == [2, 2]
        else:
            assert (start.observation != first.observation).reshape(2, -1).any(axis=1).all()
        env.step(gymbal.random_policy(env.spec, 0)(start))


@pytest.mark.needs("flatland-rl")
def test_flatland_goes_on_exactly_in_a_fresh_process():
    faulty = {"malfunction_rate": 0.02, "trains": 3, "size": 25}
    require_exact(
        {
            "compiled": case("flatland:sparse", 1, {**faulty, "conflicts": True}, points=(30,)),
            "library": case(
                "flatland:sparse", 1, {**faulty, "tree": "library"}, points=(30,), limit=0, calls=60
            ),
        }
    )


@pytest.mark.needs("flatland-rl")
def test_a_seed_gives_flatland_other_malfunctions_and_their_numbers_are_not_saved():
    def malfunctions(seed):
        step = env.restore(saved, seed=seed)
        return [env.step(zeros(step)).info["malfunction"].tolist() for _ in range(10)]

    with gymbal.make("flatland:sparse", 1, env_kwargs={"malfunction_rate": 0.1, "tree": "library"}) as env:
        env.step(zeros(env.reset(seed=0)))
        saved = env.snapshot()
        saved.save("run.safetensors")
        assert Path("run.safetensors").stat().st_size < 1e6  # it keeps a million random numbers of 8 bytes
        assert malfunctions(None) != malfunctions(1) == malfunctions(1) != malfunctions(2)


class Graded(Field):
    def __init__(self, curriculum):
        super().__init__()
        self.curriculum = curriculum

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.curriculum["level"], *rest


class Teacher(gymbal.Wrapper):
    def __init__(self, env, curriculum):
        super().__init__(env)
        self.curriculum = curriculum

    def on_step(self, step):
        self.curriculum["level"] += int(not step.first.any())
        return step


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda one: gymbal.make(one, 2),
        lambda one: gymbal.make(lambda: gymbal.Monitor(gymbal.make(one)), 2),
        lambda one: gymbal.make(wrappers.vector.ClipReward(gymnasium.vector.SyncVectorEnv([one] * 2), 0, 9)),
    ],
)
def test_simulators_still_share_a_curriculum_with_their_wrapper_after_a_restore(make):
    def taught():
        curriculum = {"level": 0}
        return Teacher(make(lambda: Graded(curriculum)), curriculum)

    with taught() as env, taught() as new:
        env.reset(seed=0)
        env.step([0, 0])
        saved = env.snapshot()
        env.step([0, 0])
        for each in env, new:
            each.restore(saved)
            assert [each.step([0, 0]).reward.tolist() for _ in range(3)] == [[1, 1], [2, 2], [3, 3]]


class SavesItsSocket(Connected):
    def gymbal_get_state(self):
        return {"link": self.link, "episodes": self.episodes, "walkers": self.walkers}

    def gymbal_set_state(self, state):
        vars(self).update(state)


@pytest.mark.slow
def test_without_episodes_the_part_of_a_simulators_own_state_that_cannot_be_saved_stays():
    with gymbal.make(SavesItsSocket) as env, gymbal.make(SavesItsSocket) as new:
        for _ in range(3):
            env.reset()
        saved = env.snapshot(episodes=False)
        for each in env, new:
            each.restore(saved)
            assert each.get_attr("episodes") == [4]
            assert each.get_attr("link")[0].send(b"x") == 1
            assert each.get_attr("far_end")[0].recv(1) == b"x"
