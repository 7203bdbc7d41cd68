"""Every transform gives the same numbers in the graph, forward and back."""

from itertools import pairwise

import numpy as np
import pytest
from array_api_compat import array_namespace, device
from gymnasium.spaces import Box, Discrete, Text

import gymbal
from gymbal import transforms as T
from tests.export.policies import Robot, echo
from tests.transforms.catalog import CASES, POSE, VECTOR, build, draw, every_case

pytestmark = pytest.mark.slow  # the check of an export runs Numba's bodies

WITHOUT_ACTIONS = {"augment", "crop", "grey", "range clip", "concat", "rename", "select", "stack"}


@every_case
def test_forward(name):
    pipeline = build(name)
    key = "z" if name == "concat" else "x"
    echo(key, pipeline.output_spaces[key], opset=18 if len(name) % 2 else 13)
    gymbal.to_onnx(pipeline, "robot.onnx")
    robot, stream = Robot(), pipeline.stream(7)
    for seed in range(4):
        sample = draw(pipeline.spaces, (7,), seed)
        np.testing.assert_allclose(robot(sample), stream(sample)[key], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITHOUT_ACTIONS])
def test_inverse_of_a_chunk(name):
    inner = build(name)
    pipeline = gymbal.Pipeline([T.Rename({"action": "x"}), *inner.transforms, T.Rename({"x": "action"})])
    space = inner.output_spaces["x"]
    chunk = (
        Box(-1, 1, (2, *space.shape), space.dtype)
        if space.dtype.kind == "f"
        else Box(0, 1, (2, *space.shape), space.dtype)
    )
    pipeline.bind({"action": inner.spaces["x"], "y": Discrete(3), "w": POSE, "plan": chunk})
    echo("plan", chunk)
    gymbal.to_onnx(pipeline, "robot.onnx")
    given = {"y": np.arange(7) % 3} | draw({"w": POSE}, (7,), seed=1)
    plan = inner(draw(inner.spaces, (14,)))["x"].reshape(7, *chunk.shape)
    ours, theirs = Robot()(given | {"plan": plan}), pipeline.inverse({"action": plan}, given)["action"]
    assert ours.dtype == theirs.dtype
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)


def test_the_agent_is_an_input():
    pipeline = gymbal.Pipeline([T.AgentId("x", 3)], {"x": Box(0, 9, (1,))})
    echo("x", pipeline.output_spaces["x"])
    gymbal.to_onnx(pipeline, "robot.onnx")
    assert Robot()({"x": np.float32([[7], [8]]), "agent": np.array([2, 0])}).tolist() == [
        [7, 0, 0, 1],
        [8, 1, 0, 0],
    ]


class Own(T.Transform):
    def __init__(self, function):
        super().__init__("x")
        self.function = function

    def forward(self, x, key):
        return self.function(x)


def export(function):
    echo("x", VECTOR)
    gymbal.to_onnx(gymbal.Pipeline([Own(function)], {"x": VECTOR}), "robot.onnx")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 1 - abs(x) ** 0.5 / 2,
        lambda x: np.where((x > 0) & ~(x >= 3), np.tanh(x), np.clip(-x, -50, None)),
        lambda x: (x + 3) % 2 - x % -0.5,
        lambda x: x @ np.float32([[0, 1, 0], [1, 0, 0], [0, 0, 2]]) - x.max(-1, keepdims=True),
        lambda x: array_namespace(x).log(x * x + 1),
        lambda x: x[..., ::-1] - np.mean(x, axis=-1, keepdims=True),
        lambda x: np.concatenate([x[..., [2]], x[..., 1:].astype(np.float64)], axis=-1),
        lambda x: np.arcsin(x / 101) + np.arccos(x / -101) * np.tan(x / 99) + np.hypot(x, np.full_like(x, 2)),
        lambda x: np.arctan2(x * [1, -1, 0], np.minimum(x[..., :1], 0) + np.zeros(x.shape)),
        lambda x: np.stack([*np.split(np.square(x), 3, axis=-1)], -1).swapaxes(-1, -2)[..., 0],
    ],
)
def test_your_own_transform_is_exported_if_it_is_arithmetic(function):
    export(function)
    sample = draw({"x": VECTOR}, (7,))
    np.testing.assert_allclose(Robot()(sample), function(sample["x"]), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (np.sort, "it calls sort"),
        (lambda x: x // 2, "it calls floor_divide"),
        (np.asarray, "it reads the numbers"),
        (lambda x: x if x[..., 0] > 0 else -x, "it reads the numbers"),
        (lambda x: x - x[:1], "the rows of a batch"),
        (lambda x: np.ones(x.shape, np.float32), "does not come from its input"),
        (lambda x: x + np.random.default_rng().normal(size=3), "differ by 1e-05"),
    ],
)
def test_any_other_is_refused_by_name(function, cause, tmp_path):
    with pytest.raises(gymbal.UsageError, match=cause) as caught:
        export(function)
    assert "Own(" in str(caught.value)
    assert not (tmp_path / "robot.onnx").exists()


def test_your_own_transform_for_6d_rotations_is_exported():
    class Yaw(T.Transform):
        """A turn about z, as the first two rows of its matrix."""

        inverse_kind = "lossy"

        def space(self, space, key):
            return Box(-1, 1, (6,))

        def forward(self, x, key):
            xp = array_namespace(x)
            zero = xp.zeros(x.shape, dtype=x.dtype, device=device(x))
            return xp.concat([xp.cos(x), -xp.sin(x), zero, xp.sin(x), xp.cos(x), zero], axis=-1)

        def backward(self, y, key):
            xp = array_namespace(y)
            a = y[..., :3] / xp.linalg.vector_norm(y[..., :3], axis=-1, keepdims=True)
            b = y[..., 3:] - a * xp.expand_dims(xp.vecdot(a, y[..., 3:]), axis=-1)
            b = b / np.linalg.norm(b, axis=-1, keepdims=True)
            columns = xp.stack([a, b, xp.linalg.cross(a, b)], axis=-2).mT
            cosine, sine, _ = xp.unstack(columns[..., 0, :], axis=-1)
            return xp.atan2(sine, cosine)[..., None] * xp.sign(columns[..., 2, 2:])

    pipeline = gymbal.Pipeline([Yaw(["yaw", "action"])], dict.fromkeys(["yaw", "action"], Box(-3, 3, (1,))))
    echo("yaw", pipeline.output_spaces["yaw"])
    gymbal.to_onnx(pipeline, "robot.onnx")
    yaw = np.float32([[-3], [-1], [0], [1.5], [2]])
    np.testing.assert_allclose(Robot()({"yaw": yaw}), yaw, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_other_forms_of_a_rotation_are_exported(dtype):
    forms = ["rotvec", "matrix", "euler_ZXZ", "6d_columns", "quat_xyzw"]
    stages = [T.Rotation(["x", "action"], *pair) for pair in pairwise(forms)]
    pipeline = gymbal.Pipeline(stages, dict.fromkeys(["x", "action"], Box(-1, 1, (3,), dtype)))
    echo("x", pipeline.output_spaces["x"])
    gymbal.to_onnx(pipeline, "robot.onnx")
    turns = np.array([[0, 0, 0], [0, 0, 1], [3.14, 0, 0], [0.3, -2, 1]], dtype)
    np.testing.assert_allclose(Robot()({"x": turns}), turns, atol=2e-6)


def test_a_change_of_width_is_not_exported_without_spaces():
    echo("x", VECTOR)
    with pytest.raises(gymbal.UsageError, match=r"Pad.* needs spaces"):
        gymbal.to_onnx(gymbal.Pipeline([T.Pad("action", 3)]), "robot.onnx")


def test_a_stage_on_the_reward_needs_no_spaces():
    echo("x", VECTOR)
    gymbal.to_onnx(gymbal.Pipeline([T.Scale("x", 2), T.Scale("reward", 0.1)]), "robot.onnx")
    assert Robot()({"x": np.float32([[1, 2, 3]])}).tolist() == [[2, 4, 6]]


def test_your_own_row_state_becomes_state_of_the_graph():
    class Change(T.Transform):
        def apply(self, sample, context):
            if "x" in sample:
                x = sample["x"]
                sample["x"] = x - context.recall("last", x)
                context.remember("last", x)

    echo("x", VECTOR)
    gymbal.to_onnx(gymbal.Pipeline([Change("x")], {"x": VECTOR}), "robot.onnx")
    robot = Robot()
    assert [robot({"x": np.full((1, 3), x, np.float32)})[0, 0] for x in (1, 4, 9)] == [0, 3, 5]


def test_text_is_no_input_and_tokenize_says_how_to_export_the_rest():
    spaces = {"x": Box(0, 1, (1,)), "task": Text(9)}
    echo("x", spaces["x"])
    gymbal.to_onnx(gymbal.Pipeline([T.Scale("x", 2), T.Select("x")], spaces), "robot.onnx")
    assert Robot()({"x": np.ones((1, 1), np.float32)}).tolist() == [[2]]
    with pytest.raises(gymbal.UsageError, match="a pipeline of its own before the graph"):
        gymbal.to_onnx(gymbal.Pipeline([T.Tokenize("task", ["go"], 2)], spaces), "robot.onnx")
