"""Rotations and poses, against SciPy."""

from itertools import product

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Text

import gymbal
from gymbal import transforms as T
from tests.datasets.folders import lerobot

pytestmark = pytest.mark.needs("scipy")

SEQUENCES = [a + b + c for a, b, c in product("xyz", repeat=3) if a != b != c]
EULER = [f"euler_{axes}" for lower in SEQUENCES for axes in (lower, lower.upper())]
FORMS = ["quat_xyzw", "quat_wxyz", "rotvec", "matrix", "6d_rows", "6d_columns", "euler_xyz", "euler_ZXZ"]
PRECISIONS = [(np.float32, 4e-6), (np.float64, 1e-11)]


@pytest.fixture(scope="module")
def scipy():
    from scipy.spatial.transform import Rotation

    return Rotation


def write(rotation, form):
    if form.startswith("quat"):
        return rotation.as_quat(canonical=True, scalar_first=form == "quat_wxyz")
    if form.startswith("euler"):
        return rotation.as_euler(form[-3:], suppress_warnings=True)
    if form == "rotvec":
        return rotation.as_rotvec()
    matrix = (rotation.inv() if form == "6d_columns" else rotation).as_matrix().reshape(-1, 9)
    return matrix if form == "matrix" else matrix[:, :6]


def read(scipy, x, form):
    x = np.asarray(x, float)
    if form.startswith("quat"):
        return scipy.from_quat(x, scalar_first=form == "quat_wxyz")
    if form.startswith("euler"):
        return scipy.from_euler(form[-3:], x)
    if form == "rotvec":
        return scipy.from_rotvec(x)
    if form == "matrix":
        return scipy.from_matrix(x.reshape(-1, 3, 3))
    q, r = np.linalg.qr(x.reshape(-1, 2, 3).transpose(0, 2, 1))
    a, b = np.moveaxis(q * np.sign(np.diagonal(r, 0, 1, 2))[:, None], -1, 0)
    return scipy.from_matrix(np.stack([a, b, np.cross(a, b)], 1 if form == "6d_rows" else 2))


def hard_rotations(scipy, axes="xyz"):
    """Random ones, and those at and beside no turn, a half turn and gimbal lock."""
    rng, near = np.random.default_rng(0), np.array([0, 1e-13, 1e-9, 1e-7, 1e-6, 1e-5, 1e-3])
    directions = np.concatenate([np.eye(3), [[0.6, -0.8, 0]], scipy.random(4, rng=1).apply([1, 0, 0])])
    turns = np.concatenate([near, np.pi - near])[:, None, None] * directions
    middles = np.concatenate([lock + way * near for lock in np.arange(-1, 3) * np.pi / 2 for way in (1, -1)])
    locks = np.stack([rng.uniform(-3, 3, len(middles)), middles, rng.uniform(-3, 3, len(middles))], axis=1)
    special = [scipy.from_rotvec(turns.reshape(-1, 3)), scipy.from_euler(axes, locks)]
    return scipy.concatenate([scipy.random(50, rng=2), *special])


def assert_same_turn(ours, theirs, tolerance):
    assert (ours.inv() * theirs).magnitude().max() < tolerance


@pytest.mark.parametrize("form", dict.fromkeys(FORMS + EULER))
def test_every_form_is_right_both_ways_at_half_turns_and_gimbal_lock(scipy, form):
    truth = hard_rotations(scipy, form[-3:] if form in EULER else "xyz")
    for dtype, tolerance in PRECISIONS:
        pipeline = gymbal.Pipeline([T.Rotation("x", "quat_xyzw", form)], {"x": Box(-1, 1, (4,), dtype)})
        q, space = truth.as_quat().astype(dtype), pipeline.output_spaces["x"]
        y = pipeline({"x": q})["x"]
        assert y.dtype == dtype
        assert ((space.low <= y) & (y <= space.high)).all()
        assert_same_turn(read(scipy, y, form), truth, tolerance)
        np.testing.assert_allclose(y[:50], write(truth[:50], form), atol=10 * tolerance)
        np.testing.assert_array_equal(pipeline({"x": -q})["x"], y)
        assert_same_turn(scipy.from_quat(pipeline.inverse({"x": y})["x"]), truth, tolerance)


@pytest.mark.parametrize(
    ("axes", "middle"), [("xyz", np.pi / 2), ("ZYX", -np.pi / 2), ("zxz", 0), ("YXY", np.pi)]
)
def test_at_gimbal_lock_the_angles_are_scipys(scipy, axes, middle):
    truth, form = scipy.from_euler(axes, [[0.3, middle, -1.1]]), f"euler_{axes}"
    for dtype, tolerance in PRECISIONS:
        y = T.Rotation("x", "quat_xyzw", form)({"x": truth.as_quat().astype(dtype)})["x"]
        np.testing.assert_allclose(y, write(truth, form), atol=tolerance)


@pytest.mark.parametrize("form", FORMS)
def test_a_models_output_need_not_be_normalised(scipy, form):
    y = write(scipy.random(200, rng=0), form)
    y = y + np.random.default_rng(0).normal(0, 0.2, y.shape)
    for size in (1, 7) if form == "rotvec" or form in EULER else (1e-25, 0.3, 1e25):
        q = T.Rotation("x", "quat_xyzw", form).inverse({"x": np.float32(y * size)})["x"]
        np.testing.assert_allclose(np.linalg.norm(q, axis=1), 1, atol=1e-6)
        assert_same_turn(scipy.from_quat(q), read(scipy, np.float32(y * size), form), 4e-6)


@pytest.mark.parametrize(
    ("form", "numbers"), [("quat_wxyz", [0] * 4), ("matrix", [0] * 9), ("6d_rows", [1, 2, 3, 2, 4, 6])]
)
def test_numbers_that_are_no_rotation_never_become_one(form, numbers):
    pipeline = gymbal.Pipeline([T.Rotation("action", "rotvec", form)])
    with pytest.raises(gymbal.UsageError, match=r"action holds .* is no rotation"):
        pipeline.inverse({"action": numbers})
    with pytest.raises(gymbal.UsageError, match="action would hold NaN"):
        pipeline.stream(1).inverse({"action": [numbers]})


@pytest.mark.parametrize("form", FORMS)
def test_nan_stays_nan(scipy, form):
    x = write(scipy.random(1, rng=0), form)
    x[0, -1] = np.nan
    assert np.isnan(T.Rotation("x", form, "quat_xyzw")({"x": x})["x"]).all()
    assert np.isnan(T.Rotation("x", "quat_xyzw", form)({"x": [0, 0, np.nan, 1]})["x"]).all()


def test_two_arms_keep_their_other_dimensions(scipy):
    left, right = scipy.random(5, rng=0), scipy.random(5, rng=1)
    rest = np.arange(20.0).reshape(4, 5, 1)

    def arms(form):
        return np.hstack([rest[0], write(left, form), rest[1], rest[2], write(right, form), rest[3]])

    rotation = T.Rotation("x", "quat_wxyz", "6d_columns", start=[7, 1])
    np.testing.assert_allclose(rotation({"x": arms("quat_wxyz")})["x"], arms("6d_columns"), atol=1e-12)
    np.testing.assert_allclose(
        rotation.inverse({"x": arms("6d_columns")})["x"], arms("quat_wxyz"), atol=1e-12
    )


@pytest.mark.parametrize(
    ("form", "low", "high", "x"),
    [
        ("euler_xyz", [0, -2, -np.pi], [2 * np.pi, 2, np.pi], [4, 1, -3]),
        ("euler_xyz", [-1, 1, -1], [1, 2, 1], [0.1, 1.9, 0.2]),
        ("euler_ZXZ", [-1, -1, -1], [1, 1, 1], [0.1, -0.5, 0.2]),
        ("rotvec", [2, -1, -1], [4, 1, 1], [3.4, 0.5, 0]),
        ("quat_xyzw", [0.5, -1, -1, -1], [1, 1, 1, 1], [0.8, 0, 0, -0.6]),
    ],
)
def test_a_rotation_comes_back_as_the_numbers_that_its_space_holds(form, low, high, x):
    space = Box(np.float32(low), np.float32(high))
    pipeline = gymbal.Pipeline([T.Rotation("x", form, "6d_rows")], {"x": space})
    np.testing.assert_allclose(pipeline.inverse(pipeline({"x": x}))["x"], x, atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_a_chunk_of_two_arms_is_in_the_frames_of_one_anchor(scipy, form):
    rng, steps = np.random.default_rng(0), 6
    frames = [scipy.from_rotvec([[np.pi, 0, 0]]), scipy.random(1, rng=1)]
    origins, places = rng.normal(size=(2, 1, 3)), rng.normal(size=(2, steps, 3))
    turns, grip = [scipy.random(steps, rng=seed) for seed in (2, 3)], rng.random((steps, 1))
    state = np.hstack([origins[1], -write(frames[1], "quat_wxyz"), origins[0], write(frames[0], "quat_wxyz")])
    chunk = np.hstack([places[0], write(turns[0], form), grip, places[1], write(turns[1], form)])
    left, right = (
        np.hstack([frame.inv().apply(place - origin), write(frame.inv() * turn, form)])
        for frame, origin, place, turn in zip(frames, origins, places, turns, strict=True)
    )
    starts = [0, left.shape[1] + 1]
    relative = T.RelativePose("action", "state", form, starts, to_start=[7, 0], to_rotation="quat_wxyz")
    stream = gymbal.Pipeline([relative]).stream()
    offsets = stream({"state": state[0], "action": chunk})["action"]
    np.testing.assert_allclose(offsets, np.hstack([left, grip, right]), atol=1e-12)
    back = stream.inverse({"action": offsets})["action"]
    same_sign = T.Rotation("action", form, form, [start + 3 for start in starts])
    np.testing.assert_allclose(same_sign({"action": back})["action"], chunk, atol=1e-12)


def test_a_command_has_the_sign_of_the_anchors_quaternion():
    relative, pose = T.RelativePose("action", "state", "quat_xyzw"), [1, 2, 3, 0.6, 0, 0, -0.8]
    command = relative.inverse({"action": [0, 0, 0, 0, 0, 0, -3]}, given={"state": pose})["action"]
    np.testing.assert_allclose(command, pose, atol=1e-7)


def test_a_row_that_was_never_valid_has_no_anchor():
    stream = gymbal.Pipeline([T.RelativePose("action", "state", "quat_xyzw")]).stream(2)
    stream({"state": np.float32([[1, 0, 0, 0, 0, 1, 0], [0] * 7])}, valid=[True, False])
    commands = stream.inverse({"action": np.float32([[5, 0, 0, 0, 0, 0, 1]] * 2)})["action"]
    assert commands.tolist() == [[-4, 0, 0, 0, 0, 1, 0], [5, 0, 0, 0, 0, 0, 1]]


@pytest.mark.parametrize(
    ("low", "high", "state", "action", "back"),
    [
        (-np.inf, np.inf, 3.1, -3.1, 2 * np.pi - 3.1),
        (-np.pi, np.pi, 3.1, -3.1, -3.1),
        (0, 2 * np.pi, 2 * np.pi - 0.04, 2 * np.pi - 6.24, 2 * np.pi - 6.24),
        (-7, 7, 3.1, -3.1, 2 * np.pi - 3.1),  # a joint with room for two turns takes the short way
        (-6.25, 6.25, 6.2, 2 * np.pi, 2 * np.pi),  # and does not unwind at its stop
        (-2.9, 2.9, 3.1, -3.1, 2 * np.pi - 3.1),  # nor does one that overshoots swing to its other stop
    ],
)
def test_chosen_angles_wrap_at_pi(low, high, state, action, back):
    spaces = dict.fromkeys(["state", "action"], Box(low, high, (2,), np.float64))
    pipeline = gymbal.Pipeline([T.Relative("action", "state", angles=[1])], spaces)
    y = pipeline({"state": [state] * 2, "action": [action] * 2})
    np.testing.assert_allclose(y["action"], [action - state, 2 * np.pi - 6.2])
    np.testing.assert_allclose(pipeline.inverse(y)["action"], [action, back])
    assert pipeline.output_spaces["action"].high[1] == np.pi


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: T.Rotation("x", "quat", "rotvec"), "quat_xyzw.* not 'quat'"),
        (lambda: T.Rotation("x", "rotvec", "euler_xYz"), "not 'euler_xYz'"),
        (lambda: T.Rotation("x", "rotvec", "matrix", [0, 2]), "overlap"),
        (lambda: T.Rotation("x", "rotvec", "matrix", -3), "start must be a dimension"),
        (lambda: T.Rotation("x", "rotvec", "matrix", 5), r"x has shape \(7,\), but needs 3 dimensions"),
        (lambda: T.RelativePose("x", "y", "rotvec", to_start=2), r"y has shape \(7,\), but needs 6"),
        (lambda: T.RelativePose("x", "y", "rotvec", to_start=[0, 6]), "one entry for each arm"),
        (lambda: T.Relative("x", "y", angles=[7]), "reaches outside x"),
        (lambda: T.RotationDims("x", "rotvec", [0, 1]), "has 3 dimensions"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(gymbal.UsageError, match=message):
        build().bind(dict.fromkeys("xy", Box(-1, 1, (7,))))


def test_a_pipeline_reports_each_rotation_of_the_raw_action_once():
    stages = [
        T.Rotation("state", "quat_xyzw", "6d_rows", 3),
        T.Select(["state", "task", "action"]),
        T.Clip("action"),
        T.Rotation("action", "quat_xyzw", "6d_rows", 3),
        T.RelativePose("action", "state", "6d_rows"),
        T.Relative("action", "state", [None] * 9 + [9], angles=9),
    ]
    pipeline = gymbal.Pipeline(
        stages, dict.fromkeys(["state", "action"], Box(-4, 4, (8,))) | {"task": Text(9)}
    )
    assert pipeline.rotations() == [
        T.RotationDims("action", "quat_xyzw", [3, 4, 5, 6]),
        T.RotationDims("action", "angle", [7]),
    ]
    unbound = [T.RelativePose("action", "state", "rotvec"), T.Rotation("action", "rotvec", "6d_rows", 3)]
    assert gymbal.Pipeline(unbound).rotations() == [T.RotationDims("action", "rotvec", [3, 4, 5])]


def test_a_users_rotation_is_followed_back_through_a_join_and_degrees(scipy):
    class Wrist(T.Transform):
        def rotations(self):
            return [T.RotationDims("all", "euler_xyz", [2, 3, 4])]

    stages = [
        T.Scale("action.wrist", np.pi / 180),
        T.Concat(["action.xy", "action.wrist"], "all"),
        Wrist("all"),
    ]
    space = Dict(xy=Box(-1, 1, (2,)), wrist=Box(0, 360, (3,)))
    (dims,) = gymbal.Pipeline(stages, {"action": space}).rotations()
    assert (dims.key, dims.indices) == ("action.wrist", (0, 1, 2))
    x = np.array([359.0, 20, 100])
    assert_same_turn(scipy.from_quat(dims.read(x)), scipy.from_euler("xyz", x, degrees=True), 1e-5)
    x = dims.write(x, scipy.from_euler("xyz", [2, 21, 101], degrees=True).as_quat(), space["wrist"])
    np.testing.assert_allclose(x, [2, 21, 101], atol=1e-3)


def test_a_rotation_that_cannot_be_followed_is_refused():
    class Cube(T.Transform):
        def forward(self, x, key):
            return x**3

    pipeline = gymbal.Pipeline([Cube("action"), T.Rotation("action", "rotvec", "matrix")])
    with pytest.raises(gymbal.UsageError, match="only with spaces"):
        pipeline.rotations()
    with pytest.raises(gymbal.UsageError, match="declare the raw one"):
        pipeline.bind({"action": Box(-1, 1, (3,))}).rotations()


@pytest.mark.parametrize(
    ("form", "old"),
    [("quat_wxyz", [-0.6, 0, 0.8, 0]), ("rotvec", [0, 4, 3]), ("euler_xyz", [7, 2, -4]), ("angle", [-9])],
)
def test_a_rotation_is_written_as_the_nearest_numbers(form, old):
    dims, x = T.RotationDims("action", form, range(len(old))), np.array(old) + 0.01
    x = dims.write(x, dims.read(np.array(old)))
    np.testing.assert_allclose(x, old, atol=1e-12)


@pytest.mark.slow
@pytest.mark.needs("torch")
@pytest.mark.parametrize("form", FORMS)
def test_gradients_are_right_and_finite_at_no_turn_and_a_half_turn(scipy, form):
    import torch

    relative, rotation = T.RelativePose("x", "at", form, to_rotation="rotvec"), T.Rotation("x", form, form, 3)
    pipeline, at = gymbal.Pipeline([relative, rotation]), torch.zeros(6, dtype=torch.float64)

    def both_ways(x):
        return pipeline.inverse(pipeline({"x": x, "at": at}))["x"]

    turns = scipy.from_rotvec([[0, 0, 0], [np.pi, 0, 0], [0, np.pi / 2, 0], [0.3, -1, 0.5]])
    x = torch.tensor(np.hstack([np.ones((4, 3)), write(turns, form)]), requires_grad=True)
    assert torch.autograd.grad(both_ways(x).sum(), x)[0].isfinite().all()
    smooth = x[[3] if form == "euler_ZXZ" else [0, 3]]
    assert torch.autograd.gradcheck(both_ways, smooth, fast_mode=True)


@pytest.mark.slow
def test_statistics_are_those_of_each_chunk_in_the_frame_of_its_anchor(scipy):
    turns, places = scipy.random(9, rng=0), np.random.default_rng(0).normal(size=(9, 3))
    poses = np.float32(np.hstack([places, turns.as_quat()]))
    folder = lerobot([{"observation.state": poses[:-1], "action": poses[1:]}])
    stages = [
        T.RelativePose("action", "observation.state", "quat_xyzw"),
        T.Rotation("action", "quat_xyzw", "6d_rows", 3),
        T.Pad("action", 10),
    ]
    anchor, target = np.array([(t, t + n) for t in range(8) for n in (1, 2, 3) if t + n < 9]).T
    back = turns[anchor].inv()
    offsets = back.apply(places[target] - places[anchor])
    expected = np.hstack([offsets, write(back * turns[target], "6d_rows"), np.zeros((len(anchor), 1))])
    stats = gymbal.compute_stats(folder, stages, chunk=3)["action"]
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(stats[name], getattr(expected, name)(axis=0), atol=1e-6)
