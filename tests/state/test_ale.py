"""Snapshots of Atari games. ALE's own state lacks several things, and each shows only at some points."""

from functools import partial

import gymnasium
import numpy as np
import pytest

import gymbal
from gymbal import SnapshotError
from tests.snapshots import Case, digest, require_exact

pytestmark = [pytest.mark.needs("ale-py"), pytest.mark.slow]


def game(name, **kwargs):
    return partial(gymbal.make, f"ale_py:ALE/{name}-v5", env_kwargs={"frameskip": 1, **kwargs})


class Rewinding(gymnasium.Wrapper):
    """It edits the RAM, and starts each episode but the first from a state that it has kept."""

    def __init__(self):
        super().__init__(gymnasium.make("ale_py:ALE/Breakout-v5", obs_type="ram"))
        self.start, self.steps = None, 0

    def reset(self, **kwargs):
        self.steps = 0
        if self.start is None:
            return self.env.reset(**kwargs)
        self.unwrapped.restore_state(self.start)
        return self.unwrapped.ale.getRAM(), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 20:
            self.start = self.unwrapped.clone_state()
            self.unwrapped.ale.setRAM(3, 0)
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, self.steps == 30, info


def test_games_go_on_exactly_in_a_fresh_process():
    preset = partial(gymbal.make, "atari:Pong-v5", env_kwargs={"max_num_frames_per_episode": 350})
    often = partial(Case, points=tuple(range(200, 320, 9)), calls=12, limit=0, renders=True)
    sticky = partial(game, "Breakout", obs_type="ram")
    require_exact(
        {
            "the preset": Case(preset, points=(0, 61), renders=True),
            "a held action and its strength": often(
                sticky(continuous=True, frameskip=3, repeat_action_probability=0.7),
                points=tuple(range(70, 400, 33)),  # at some, the replay from the checkpoint goes wrong
            ),
            "an action held for long": often(sticky(repeat_action_probability=0.9, sound_obs=True)),
            "sprites' masks": often(game("YarsRevenge")),
            "half-drawn frames": often(game("TicTacToe3D"), points=tuple(range(40, 130, 4)), calls=3),
            "a start in mid-frame": Case(
                game("Qbert", frameskip=(2, 5), max_num_frames_per_episode=99), calls=40
            ),
            "a user's wrapper": Case(partial(gymbal.make, Rewinding), points=(25, 70), calls=40),
        }
    )


def test_seeds_give_new_futures_which_can_be_saved_in_turn():
    def future(step):
        for action in (2, 3) * 15:
            step = env.step([action] * 2)
        return step

    with gymbal.make("atari:Pong-v5", 2) as env:
        future(future(env.reset(seed=0)))
        saved = env.snapshot()
        same = future(env.restore(saved, worlds=[0, 0])).observation
        assert np.array_equal(*same)
        env.restore(saved, worlds=[0, 0], seed=1)
        branched, seeded = env.snapshot(), future(None)
        assert not np.array_equal(*seeded.observation)
        assert not np.array_equal(seeded.observation[0], same[0])
        assert digest(future(env.restore(branched))) == digest(seeded)
        assert digest(future(env.restore(saved, worlds=[0, 0], seed=1))) == digest(seeded)


def test_another_game_or_other_sticking_is_refused():
    from ale_py import AtariEnv

    def own(name, sticking=0.25):  # with no id, by which the games would be told apart
        return gymbal.make(
            partial(AtariEnv, name, full_action_space=True, repeat_action_probability=sticking)
        )

    with own("pong") as pong, own("breakout") as other, own("pong", 0.5) as stickier:
        pong.reset()
        with pytest.raises(SnapshotError, match="MD5"):
            other.restore(pong.snapshot())
        with pytest.raises(SnapshotError, match=r"repeat_action_probability is 0.5, but it was 0.25"):
            stickier.restore(pong.snapshot())


def test_a_log_that_has_grown_too_long_is_refused_until_the_next_reset():
    with game("Pong")() as env:
        env.reset()
        states = env.call("clone_state", [True])
        for _ in range(2**24 // len(states[0].serialize())):
            env.call("restore_state", states)
        with pytest.raises(SnapshotError, match="too long without a `reset_game`"):
            env.snapshot()
        start = env.reset()
        assert digest(env.restore(env.snapshot())) == digest(start)
