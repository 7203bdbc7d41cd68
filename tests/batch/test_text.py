"""Text in observations, from the simulator to the caller."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import gymbal
from gymbal.testing import conformance
from tests.snapshots import Case, record, replay, require_exact_here
from tests.texts import LINES, SAID, Talker, TextEnv, require_matching_lines
from tests.toys import Says


def vector(mode):
    return gymbal.make(VectorWrapper(SyncVectorEnv([Talker] * 2, autoreset_mode=mode)))


BATCHES = {
    "single": partial(gymbal.make, Talker, 2),
    "flat": partial(gymbal.make, partial(Talker, is_flat=True), 2),
    "same step": partial(vector, AutoresetMode.SAME_STEP),
    "next step": partial(vector, AutoresetMode.NEXT_STEP),
    "own Envs": partial(gymbal.make, TextEnv, 4),
    "restarts": partial(gymbal.make, Talker, 2, on_error="restart"),
}


def play(env, steps=30):
    loop = gymbal.AutoReset(env)
    seen = [loop.reset(seed=0)]
    return seen + [loop.step(np.zeros(env.spec.rows, int)) for _ in range(steps)]


def test_any_string_arrives_whole_and_a_row_without_one_is_empty():
    with gymbal.make(Talker, 3) as env:
        assert env.reset(seed=0, where=[True, False, False]).observation["said"].tolist()[1:] == ["", ""]
        seen = play(env)
    for now in seen:
        require_matching_lines(now.observation)
        require_matching_lines(now.final_observation)
    assert {text for now in seen for text in now.observation["said"]} == set(LINES)


@pytest.mark.slow
@pytest.mark.both
@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_with_text_keeps_the_contract(name):
    conformance(BATCHES[name], steps=12)


def test_a_snapshot_with_text_survives_its_file_and_branches(tmp_path):
    case = Case(BATCHES["flat"], points=(2,), calls=8)
    run = record(case)
    for point, saved in run.saved.items():
        saved.save(tmp_path / f"{point}.safetensors")
        run.saved[point] = tmp_path / f"{point}.safetensors"
    replay("flat", case, run)
    with gymbal.make(Talker, 3) as env:
        said = env.reset(seed=1).observation["said"]
        assert env.restore(env.snapshot(), worlds=[2] * 3).observation["said"].tolist() == [said[2]] * 3


@pytest.mark.slow
def test_workers_give_the_text_of_an_inline_batch_and_take_its_snapshots():
    with gymbal.make(Talker, 3) as inline, gymbal.make(Talker, 3, workers=2) as env:
        for ours, theirs in zip(play(env), play(inline), strict=True):
            assert ours.observation["said"].tolist() == theirs.observation["said"].tolist()
            require_matching_lines(ours.final_observation)
        require_matching_lines(env.reset(where=[False, False, True]).observation)
        require_exact_here({"workers": Case(partial(gymbal.make, Talker, 3), lambda: env, calls=10)})


@pytest.mark.slow
def test_text_stays_with_its_row_under_wait_for_and_restarts():
    with gymbal.make(partial(Talker, fails_at=7), 3, workers=2, wait_for=1, on_error="restart") as env:
        seen = play(env, 60)
        require_matching_lines(env.restore(env.snapshot()).observation)
    assert any(now.crashed.any() for now in seen)
    for now in seen:
        require_matching_lines(now.observation)
        require_matching_lines(now.final_observation)


@pytest.mark.parametrize("wrong", [None, 3, b"bytes", ["a", "b"]])
def test_what_is_no_string_is_refused(wrong):
    with gymbal.make(lambda: Says(spaces.Text(3), observation=wrong)) as env:
        env.reset()
        with pytest.raises(gymbal.SimulatorError, match=r"observation is .*, not a string"):
            env.step([0])


@pytest.mark.slow
@pytest.mark.posix
def test_an_async_vector_env_whose_text_would_be_stale_is_refused():
    with closing(AsyncVectorEnv([partial(Talker, ["go", "ball"])], context="fork")) as theirs:
        assert theirs.reset()[0]["said"][0] not in ("go", "ball")
        with pytest.raises(gymbal.UsageError, match="shared_memory=False"):
            gymbal.make(theirs)


def test_text_is_no_action():
    simulator = Talker()
    simulator.action_space = SAID
    with pytest.raises(gymbal.UsageError, match="action is a Text space"):
        gymbal.make(simulator)


@pytest.mark.needs("minigrid")
def test_minigrids_mission_is_text_in_the_spec_and_equals_its_own():
    name = "minigrid:BabyAI-GoToLocal-v0"
    with gymbal.make(name, 2) as env, gymnasium.make(name) as own:
        missions = env.reset(seed=[3, 4]).observation["mission"].tolist()
        assert missions == [own.reset(seed=seed)[0]["mission"] for seed in (3, 4)]
        space = env.spec.observation_space["mission"]
        assert type(space) is spaces.Text
        assert missions[0] in space
    require_exact_here({name: Case(partial(gymbal.make, name), points=(3,), calls=70, limit=0)})
