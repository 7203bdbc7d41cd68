from pathlib import Path

import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import gymbal
from gymbal import transforms as T
from tests.export.policies import Robot, echo, write

SENSOR, ACTION = Box(0, 10, (2,)), Box(-100, 100, (2,))
SPACES = {"observation": SENSOR, "action": ACTION}
STATS = {"observation": {"mean": [1, 2], "std": [2, 4]}, "action": {"mean": [10, 20], "std": [3, 5]}}


def export(stages, spaces=SPACES, path="robot.onnx"):
    gymbal.to_onnx(gymbal.Pipeline(stages, spaces), path)
    return Robot(path)


def test_it_goes_from_raw_observations_to_raw_actions_in_a_batch_of_any_size():
    echo("observation", SENSOR)
    robot = export([T.Normalize(list(STATS), STATS)])
    assert (robot.inputs, robot.outputs) == (["observation"], ["action"])
    for rows in 1, 33:
        assert robot({"observation": np.float32([[5, 6]] * rows)}).tolist() == [[16, 25]] * rows


def test_a_pipeline_without_spaces_takes_the_policys_and_stays_unbound():
    echo("observation", SENSOR)
    pipeline = gymbal.Pipeline([T.Scale("observation", 0.5), T.Normalize(list(STATS), STATS)])
    pipeline({"observation": np.uint8([1, 2])})
    gymbal.to_onnx(pipeline, "robot.onnx")
    assert Robot()({"observation": np.uint8([[10, 12]])}).tolist() == [[16, 25]]
    assert pipeline.spaces is None


def test_a_frame_stack_is_state_that_begins_as_zeros():
    echo("observation", Box(0, 10, (3, 2)))
    robot = export([T.Stack("observation", 3)])
    assert robot.inputs == ["observation", "state.observation", "state.observation.has_begun"]
    assert robot.outputs == ["action", "next_state.observation", "next_state.observation.has_begun"]
    seen = [
        robot({"observation": np.full((2, 2), time, np.float32)})[1, :, 0].tolist() for time in (1, 2, 3, 4)
    ]
    assert seen == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [2, 3, 4]]
    for state in robot.state.values():
        state[0] = 0
    assert robot({"observation": np.full((2, 2), 9, np.float32)})[..., 0].tolist() == [[9, 9, 9], [3, 4, 9]]


def test_a_whole_chunk_is_anchored_on_a_state_that_the_policy_never_sees():
    echo("observation.plan", Box(-1, 1, (3, 2)))
    spaces = {"observation": Dict(plan=Box(-1, 1, (3, 2)), place=SENSOR, spare=SENSOR), "action": ACTION}
    stages = [T.Relative("action", to="observation.place"), T.Stack("observation.spare", 2)]
    robot = export([*stages, T.Select("observation.plan")], spaces)
    assert sorted(robot.inputs) == ["observation.place", "observation.plan"]
    sample = {
        "observation.place": np.float32([[5, 7]]),
        "observation.plan": np.float32([[[0, 0], [1, 0], [1, 1]]]),
    }
    assert robot(sample).tolist() == [[[5, 7], [6, 7], [6, 8]]]


@pytest.mark.parametrize("opset", [9, 13, 18, 21])
def test_a_policy_of_any_opset_with_a_fixed_batch_and_other_outputs_is_taken(opset):
    body = "action = Neg(observation) value = ReduceMean(observation)"
    write("float[1, 2] observation", "float[1, 2] action, float[1, 1] value", body, opset=opset)
    robot = export([T.RangeClip("observation")])
    assert robot({"observation": np.float32([[2, 4], [8, 1]])}).tolist() == [[0, -1], [-1, 0]]
    assert robot.outputs == ["action"]


def test_weights_in_a_file_of_their_own_end_up_inside():
    write("float[N, 2] observation", "float[N, 2] action", "action = Mul(observation, gain)")
    model = onnx.load("policy.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2, 3]), "gain"))
    onnx.save(model, "policy.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    export([])
    Path("weights").unlink()
    assert Robot()({"observation": np.float32([[1, 1]])}).tolist() == [[2, 3]]
    with pytest.raises(gymbal.FormatError, match="weights"):
        export([])


@pytest.mark.parametrize(
    ("inputs", "outputs", "body", "message"),
    [
        (
            "float[N, 2] obs",
            "float[N, 2] action",
            "action = Neg(obs)",
            r"takes 'obs', but .* \['observation'\]",
        ),
        ("float[N, 2] observation", "float[N, 2] out", "out = Neg(observation)", "must be named 'action'"),
        (
            "float[N, 3] observation",
            "float[N, 3] action",
            "action = Neg(observation)",
            r"\(3,\), but .* \(2,\)",
        ),
        ("int64[N, 2] observation", "int64[N, 2] action", "action = Neg(observation)", "as int64"),
        (
            "float[N, 2] observation",
            "float[N, 4] action",
            "action = Concat<axis=1>(observation, observation)",
            r"each row must have \(2,\)",
        ),
        (
            "float[1, 2] observation",
            "float[1, 2] action",
            "shape = Constant<value_ints=[1, 2]>() action = Reshape(observation, shape)",
            "dynamic first axis",
        ),
        ("float[N, 2] observation", "float[N, 2] action", "action = RandomNormalLike(observation)", "random"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused_and_the_old_file_stays(inputs, outputs, body, message):
    write(inputs, outputs, body)
    Path("robot.onnx").write_text("old")
    with pytest.raises(gymbal.UsageError, match=message):
        export([T.Rescale(["observation", "action"])])
    assert Path("robot.onnx").read_text() == "old"


@pytest.mark.parametrize(
    ("stage", "spaces", "message"),
    [
        (T.Clip("observation"), None, "Clip.* needs spaces"),
        (T.Scale("observation.state", 2), None, "'observation.state' names nothing"),
        (T.RunningNormalize("observation"), SPACES, "RunningNormalize.* never learned"),
        (T.RangeClip("action"), SPACES, "RangeClip.* has no inverse"),
        (T.Scale("observation", 2), SPACES | {"action": Discrete(2)}, "argmax"),
    ],
)
def test_a_pipeline_that_does_not_fit_is_refused(stage, spaces, message):
    echo("observation", SENSOR)
    with pytest.raises(gymbal.UsageError, match=message):
        export([stage], spaces)


def test_the_policy_is_never_overwritten_or_wrapped_twice():
    echo("observation", SENSOR)
    with pytest.raises(gymbal.UsageError, match="is the policy itself"):
        export([], path="./policy.onnx")
    export([])
    with pytest.raises(gymbal.UsageError, match="has a pipeline in it already"):
        gymbal.to_onnx(gymbal.Pipeline([], SPACES), "again.onnx", policy="robot.onnx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no file"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (b"PK\3\4 a checkpoint of torch", "never unpickles"),
        (b"\x08\x08\x3a\x7f cut short", "truncated, damaged or not ONNX"),
    ],
)
def test_a_bad_policy_file_is_named(content, message):
    if content is not None:
        Path("policy.onnx").write_bytes(content)
    with pytest.raises(gymbal.FormatError, match=message) as caught:
        export([])
    assert "policy.onnx" in str(caught.value)
