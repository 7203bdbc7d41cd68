import json

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from typer.testing import CliRunner

import gymbal
from gymbal import UsageError
from gymbal.cli import app
from gymbal.testing import conformance

pytestmark = pytest.mark.needs("ale-py")

SHORT = {"max_num_frames_per_episode": 150}


def require_same_steps(env, raw):
    ends = 0
    with gymbal.AutoReset(env) as auto, raw:
        assert np.array_equal(auto.reset(seed=3).observation[0], raw.reset(seed=3)[0])
        for action in np.random.default_rng(0).integers(4, size=90):
            now, (*theirs, _) = auto.step([action]), raw.step(action)
            ours = now.final_observation[0], now.reward[0], now.terminated[0], now.truncated[0]
            assert all(map(np.array_equal, ours, theirs))
            if now.world_done[0]:
                assert np.array_equal(now.observation[0], raw.reset()[0])
                ends += 1
        assert np.array_equal(env.render(), raw.render())
    assert ends >= 2


def test_the_preset_conforms():
    conformance(
        lambda: gymbal.make("atari:Pong-v5", env_kwargs={"max_episode_steps": 8, "frameskip": 1}), steps=12
    )


@pytest.mark.parametrize(
    ("name", "game"),
    [("Pong-v5", "ALE/Pong-v5"), ("ALE/Breakout-v5", "ALE/Breakout-v5"), ("PongNoFrameskip-v4",) * 2],
)
def test_the_preset_equals_gymnasiums_preprocessing(name, game):
    env = gymbal.make(f"atari:{name}", env_kwargs=SHORT)
    assert env.spec.observation_space == gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    bare = gymnasium.make(f"ale_py:{game}", frameskip=1, render_mode="rgb_array", **SHORT)
    require_same_steps(env, FrameStackObservation(AtariPreprocessing(bare), 4))


@pytest.mark.parametrize(
    ("game", "on_life_loss"), [("Breakout", False), ("Breakout", True), ("Pooyan", False)]
)
def test_the_preset_equals_gymnasiums_at_a_games_end_and_on_a_taller_screen(game, on_life_loss):
    bare = gymnasium.make(f"ale_py:ALE/{game}-v5", frameskip=1, obs_type="grayscale")
    raw = FrameStackObservation(AtariPreprocessing(bare, terminal_on_life_loss=on_life_loss), 4)
    with gymbal.make(f"atari:{game}-v5") as env, raw:
        env.set_attr("terminal_on_life_loss", on_life_loss)
        step, _ = env.reset(seed=3), raw.reset(seed=3)
        for _ in range(200):
            step, (*theirs, info) = env.step([1]), raw.step(1)
            ours = step.observation[0], step.reward[0], step.terminated[0], step.truncated[0]
            assert all(map(np.array_equal, ours, theirs))
            assert {name: step.info[name][0] for name in info} == info
            if step.world_done[0]:
                break
        assert step.terminated[0] or game == "Pooyan"


def test_a_game_without_a_no_op_starts_without_any():
    with gymbal.make("atari:Backgammon-v5") as env:
        _, info = gymnasium.make("ale_py:ALE/Backgammon-v5").reset()
        assert env.reset().info["episode_frame_number"].tolist() == [info["episode_frame_number"]]


def test_a_plain_ale_id_gives_the_raw_game():
    raw = gymnasium.make("ale_py:ALE/Pong-v5", render_mode="rgb_array", **SHORT)
    require_same_steps(gymbal.make("ale_py:ALE/Pong-v5", env_kwargs=SHORT), raw)


def test_mistakes_are_refused_with_a_way_out():
    with pytest.raises(UsageError, match="close matches: atari:Pong-v5"):
        gymbal.make("atari:Pnog-v5")
    with pytest.raises(UsageError, match="use the id ale_py:ALE/Pong-v5"):
        gymbal.make("atari:Pong-v5", env_kwargs={"frameskip": 4})


def test_the_command_runs_an_id():
    done = CliRunner().invoke(app, ["run", "atari:Breakout-v5", "--envs", "1", "--episodes", "1", "--json"])
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["episodes"] == 1
