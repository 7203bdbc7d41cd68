import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import gymbal
from gymbal import transforms as T
from gymbal.testing import conformance
from tests.transforms.catalog import assert_same

STATE = "observation.state"
SPACES = {"observation": Dict({"state": Box(-50, 50, (3,), np.float64)}), "action": Box(-100, 100, (2,))}
STATS = {STATE: {"mean": [1, 2, 3], "std": [2, 4, 8]}, "action": {"mean": [1, 0], "std": [2, 1]}}
STATES = np.arange(15.0).reshape(5, 3)
WINDOWS = np.arange(32, dtype=np.float32).reshape(4, 4, 2)


def arm(to=STATE):
    """The first action follows the last state, and the second is a gripper."""
    return T.Relative("action", to, [2, None])


def anchors(states):
    return np.float32(states[..., None, [2, 2]] * [1, 0])


@pytest.mark.parametrize("spaces", [None, SPACES])
def test_a_window_is_anchored_on_its_own_frames_state(spaces):
    """There are as many frames as steps in a window, so broadcasting would also fit the wrong axis."""
    pipeline, batch = gymbal.Pipeline([arm()], spaces), {STATE: STATES[:4], "action": WINDOWS}
    expected = batch | {"action": WINDOWS - anchors(STATES[:4])}
    assert_same(pipeline(batch), expected)
    assert_same(pipeline.inverse(expected), batch)


@pytest.mark.parametrize("history", [[], [T.Stack(STATE, 2)]], ids=["at once", "by a stream"])
def test_replay_takes_windows_and_a_last_observation_without_an_action(history):
    pipeline = gymbal.Pipeline([arm(), T.Normalize([STATE, "action"], STATS), *history], SPACES)
    replayed = pipeline.replay({STATE: STATES, "action": WINDOWS})
    assert len(replayed[STATE]) == 5
    assert (replayed["action"] == (WINDOWS - anchors(STATES[:4]) - [1, 0]) / [2, 1]).all()


@pytest.mark.parametrize(
    ("stages", "anchor"),
    [
        (lambda: [arm(), T.Normalize(STATE, STATS), T.Clip(STATE, 0, 0.1)], 19),
        (lambda: [arm(), T.Rename({STATE: "observation.joints"})], 19),
        (lambda: [arm(), T.Select("action")], 19),
        (lambda: [T.Rename({STATE: "observation.joints"}), arm("observation.joints")], 19),
        (lambda: [T.Normalize(STATE, STATS), arm()], (19 - 3) / 8),
        (lambda: [T.Normalize(STATE, STATS, out_keys="observation.scaled"), arm()], 19),
    ],
)
@pytest.mark.parametrize("spaces", [None, SPACES])
def test_the_anchor_is_the_state_as_it_reaches_the_stage(stages, anchor, spaces):
    gymbal.Pipeline(stages(), spaces).save("saved")
    pipeline, raw, offsets = gymbal.Pipeline.load("saved"), {STATE: [0, 0, 19]}, {"action": [1.0, 1.0]}
    stream = pipeline.stream()
    stream(raw)
    for back in stream.inverse(offsets), pipeline.inverse(offsets, given=raw):
        assert back["action"].tolist() == [anchor + 1, 1]
    assert pipeline(raw | back)["action"].tolist() == stream(back)["action"].tolist() == [1, 1]


def test_each_row_keeps_its_latest_valid_anchor_and_given_leaves_it_alone():
    stream, zeros = gymbal.Pipeline([arm()], SPACES).stream(2), {"action": np.zeros((2, 3, 2))}
    stream({STATE: (first := STATES[:2].copy())})
    first[:] = -1
    stream({STATE: STATES[2:4]}, valid=[False, True])
    assert stream.inverse(zeros, given={STATE: STATES[3:]})["action"][..., 0].tolist() == [[11] * 3, [14] * 3]
    assert stream.inverse(zeros)["action"][..., 0].tolist() == [[2] * 3, [11] * 3]


def test_a_row_that_was_never_valid_has_the_anchor_of_its_observation_of_zeros():
    stream = gymbal.Pipeline([arm()], SPACES).stream(2)
    assert stream({STATE: STATES[:2]}, valid=[False, True])[STATE][:, 2].tolist() == [0, 5]
    assert stream.inverse({"action": np.ones((2, 2))})["action"][:, 0].tolist() == [1, 6]


def test_a_stream_prefers_its_anchor_to_a_state_that_was_clipped():
    stream = gymbal.Pipeline([arm(), T.Clip(STATE, -1, 1)], SPACES).stream()
    assert stream.inverse(stream({STATE: [0, 0, 9]}) | {"action": [1, 0]})["action"].tolist() == [10, 0]


def test_no_anchor_outlives_its_episode():
    pipeline, action = gymbal.Pipeline([arm()], SPACES), {"action": [0, 0]}
    for forget in (lambda stream: stream.reset(), lambda stream: stream({}, first=True)):
        stream = pipeline.stream()
        stream({STATE: STATES[0]})
        forget(stream)
        with pytest.raises(gymbal.UsageError, match="has no anchor"):
            stream.inverse(action)
    with pytest.raises(gymbal.UsageError, match="given=raw_sample"):
        pipeline.inverse(action)
    with pytest.raises(gymbal.UsageError, match=f"needs {STATE} in the sample"):
        pipeline(action)


def test_an_absolute_dimension_ignores_a_state_that_is_not_finite():
    assert arm()({STATE: [np.nan, np.inf, 1], "action": [3, 4]})["action"].tolist() == [2, 4]


def test_the_space_holds_every_offset():
    assert gymbal.Pipeline([arm()], SPACES).output_spaces["action"] == Box(
        np.float32([-150, -100]), np.float32([150, 100])
    )


@pytest.mark.parametrize("indices", [range(2), np.arange(2), (np.int64(0), 1)])
def test_indices_of_any_kind_of_list_are_saved(indices):
    gymbal.Pipeline([T.Relative("action", STATE, indices)], SPACES).save("saved")
    assert gymbal.Pipeline.load("saved")({STATE: [1, 2, 3], "action": [5, 5]})["action"].tolist() == [4, 3]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda: [T.Relative("action", STATE)], f"but {STATE} has 3 entries"),
        (lambda: [T.Relative("action", STATE, [0])], "but indices has 1 entries"),
        (lambda: [T.Relative("action", STATE, [0, 3])], f"reaches outside {STATE}"),
        (lambda: [T.Relative("action", STATE, [0, -1])], "an index must be"),
        (lambda: [T.Relative("action", STATE, 0)], "indices must be a list"),
        (lambda: [T.Relative("observation", STATE)], "to must be one key outside"),
        (lambda: [T.Relative("choice", STATE, [0])], "takes a Box"),
        (lambda: [arm("observation")], "names no one array"),
        (lambda: [T.Stack(STATE, 2), arm()], "before any Stack"),
    ],
)
def test_what_does_not_fit_is_refused(stages, message):
    with pytest.raises(gymbal.UsageError, match=message):
        gymbal.Pipeline(stages(), SPACES | {"choice": Discrete(2)})


def test_a_batch_needs_an_anchor_for_each_entry():
    with pytest.raises(gymbal.UsageError, match=r"does not begin with the axes \(5,\)"):
        arm()({STATE: STATES, "action": WINDOWS})


def pendulums():
    stages = [T.Relative("action", "observation", [2]), T.Rescale("observation")]
    return gymbal.Transformed(gymbal.make("Pendulum-v1", 3, env_kwargs={"max_episode_steps": 4}), stages)


def test_an_env_with_it_conforms():
    conformance(pendulums, steps=12)


def test_an_env_anchors_on_the_latest_observation_also_after_a_restart():
    ours, plain = gymbal.AutoReset(pendulums()), gymbal.AutoReset(pendulums().env)
    ours.reset(seed=0)
    now = plain.reset(seed=0)
    for _ in range(10):
        now = plain.step(now.observation[:, 2:] + np.float32(0.5))
        assert (ours.step(np.full((3, 1), 0.5, np.float32)).reward == now.reward).all()
