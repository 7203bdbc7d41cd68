"""Snapshots of real simulators, and of a user's own."""

import random
import socket
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode

import gymbal
from tests.snapshots import Case, digest, require_exact, require_exact_here
from tests.sources.games import Knockout, Market
from tests.toys import TAXI

START = np.zeros(2)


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


def blow(env):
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
    cases = {name: case(name, 2, short) for name in [*tasks, "CliffWalking-v1", "Blackjack-v1"]}
    cases |= {mode.name: case(partial(wrapped_vector, mode), ignore=("t",)) for mode in AutoresetMode}
    cases |= {
        "a random map": case("FrozenLake-v1", 2, {"map_name": None}, renders=True),
        "masks": case(TAXI, 1, {"is_rainy": True, **short}, {"legal_key": "action_mask"}),
        "pictures": case("Pendulum-v1", 1, short, renders=True),
        "wrappers": case(usual_wrappers, ignore=("t",)),
        "a bare vector env": case(partial(vector, AutoresetMode.NEXT_STEP)),
        "an array of one": case(partial(gymnasium.make_vec, "CartPole-v1", 1), 1),
        "old Gym": case("gym:MountainCar-v0", points=(0,)),
        "plain data": case(Field, begin=blow),
        "its own methods": case(lambda: wrappers.FrameStackObservation(SavesItself(), 2), begin=blow),
    }
    require_exact(cases)


@pytest.mark.slow
def test_pettingzoos_games_go_on_exactly_in_a_fresh_process():
    def in_turns(name, **settings):
        import mpe2  # noqa: F401
        import pettingzoo

        return pettingzoo.make("aec", name, **settings)

    games = ["tictactoe", "connect_four", "rps", "leduc_holdem", "texas_holdem", "texas_holdem_no_limit"]
    cases = {name: case(f"pettingzoo:classic/{name}", 1, points=(1,)) for name in games}
    cases |= {
        "chess": case("pettingzoo:classic/chess", 1, points=(60,), limit=0),
        "go": case("pettingzoo:classic/go", 1, {"board_size": 5}, points=(9,)),
        "hanabi": case("pettingzoo:classic/hanabi", 1, {"random_start_player": True}, points=(2,)),
        "reference": case("pettingzoo:mpe/simple_reference", 1, options={"critic": True}, points=(3,)),
        "crypto in turns": case(partial(in_turns, "mpe/simple_crypto-v3"), 1, points=(4,)),
        "pictures": case("pettingzoo:classic/tictactoe", 2, points=(3,), calls=5, renders=True),
        "MPE's pictures": case("pettingzoo:mpe/simple_tag", 1, points=(3,), calls=5, renders=True),
    }
    require_exact(cases)


def test_agents_who_have_left_or_are_held_back_stay_so():
    held = {"hold_departed": True}
    require_exact_here(
        {"turns": case(Knockout, options=held, calls=20), "parallel": case(partial(Market, True), calls=20)}
    )
