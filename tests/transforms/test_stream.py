"""A robot's stream: its later ticks follow a route unchecked, and it never gives a bad command."""

import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import gymbal
from gymbal import transforms as T
from tests.transforms.catalog import CASES, STATS, assert_same, build, draw, every_case


@every_case
def test_later_ticks_give_what_a_first_one_does(name):
    pipeline = build(name)
    if name == "stack":
        pipeline = gymbal.Pipeline(pipeline.transforms[1:])
    stream = pipeline.stream()
    for seed in range(4):
        sample = draw(pipeline.spaces, (), seed)
        if not name.startswith(("relative", "concat")):
            del sample["y"]
        fresh = pipeline.stream()
        assert_same(result := stream(sample), fresh(sample))
        if pipeline.inverse_kind != "absent":
            assert_same(stream.inverse(result), fresh.inverse(result))


def test_each_sample_is_taken_for_what_it_is():
    pipeline = gymbal.Pipeline([T.Normalize("x", STATS, out_keys="y"), T.Clip("y", -1, 1)])
    stream, x = pipeline.stream(), np.float32([2, np.nan, 100])
    for sample in (
        {"x": x, "z": x},
        {"x": x, "z": x + 1},
        {"x": x},
        {"observation": x},
        {"x": x.astype(float)},
        {"x": x[None]},
    ):
        for _ in range(2):
            assert_same(stream(sample), pipeline.stream()(sample))
    with pytest.raises(gymbal.UsageError, match="shape"):
        stream({"x": x[:2]})
    stream({"x": x})
    pipeline.bind({"x": Box(-200, 200, (3,), np.float64)})
    assert stream({"x": x})["y"].dtype == np.float64


def test_an_invalid_tick_repeats_the_last_one_whatever_became_of_its_arrays():
    stream = gymbal.Pipeline([T.Rescale("x")], {"x": Box(0, 10, (1,))}).stream()
    for value in 0, 10:
        stream({"x": np.float32([value])})["x"][:] = 7
    assert stream({"x": np.float32([5])}, valid=False)["x"].tolist() == [1]


STATE = "observation.state"


def arm(*more):
    spaces = {STATE: Box(-3, 3, (2,)), "observation.camera": Box(0, 1, (1,)), "action": Box(-1, 1, (2,))}
    return gymbal.Pipeline([T.Relative("action", to=STATE), *more], spaces)


@pytest.mark.parametrize("rows", [(), (3,)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_command_that_is_not_finite_is_refused_and_the_next_one_is_given(bad, dtype, rows):
    stream = arm().stream(*rows)
    good, broken = (np.full((*rows, 2), [0.5, last], dtype) for last in (0.25, bad))
    for state, action in (good, broken), (broken, good):
        for _ in range(2):
            stream({STATE: good})
            assert stream.inverse({"action": good})["action"].ravel()[:2].tolist() == [1, 0.5]
        stream({STATE: state})
        with pytest.raises(gymbal.UsageError, match="action would hold NaN or infinity"):
            stream.inverse({"action": action})


def test_the_largest_floats_are_finite_commands():
    stream, x = gymbal.Pipeline([T.Scale("action", 1)]).stream(), np.float32([3e38, -3e38])
    assert [stream.inverse({"action": x})["action"].tolist() for _ in range(2)] == [x.tolist()] * 2


@pytest.mark.needs("torch")
def test_a_tensor_that_is_nan_is_no_command_either():
    import torch

    with pytest.raises(gymbal.UsageError, match="would hold NaN"):
        gymbal.Pipeline([T.Clip("action", -1, 1)]).stream().inverse({"action": torch.tensor([torch.nan])})


@pytest.mark.parametrize("rows", [(), (3,)])
def test_a_frame_without_the_anchor_leaves_no_stale_one(rows):
    stream, action = arm().stream(*rows), {"action": np.zeros((*rows, 2))}
    stream({STATE: np.ones((*rows, 2))})
    stream({"observation.camera": np.ones((*rows, 1))})
    with pytest.raises(gymbal.UsageError, match="has no anchor"):
        stream.inverse(action)


@pytest.mark.parametrize(
    "library", [pytest.param(name, marks=pytest.mark.needs(name)) for name in ("torch", "jax")]
)
def test_a_tensors_nan_never_becomes_a_whole_number(library):
    convert = __import__("torch").from_numpy if library == "torch" else __import__("jax").numpy.asarray
    servo, good, bad = Box(0, 10, (2,), np.int32), *map(convert, np.float32([[0, 1], [np.nan, 1]]))
    for stage, space, anchor, action, expected in (
        (T.Rescale("action"), servo, good, bad, [5, 10]),
        (T.OneHot("action"), Discrete(2), good, bad, 1),
        (T.Relative("action", to=STATE), servo, bad, good, [0, 2]),
    ):
        stream = gymbal.Pipeline([stage], {"action": space, STATE: Box(0, 9, (2,))}).stream()
        assert stream.inverse({"action": good}, {STATE: good})["action"].tolist() == expected
        with pytest.raises(gymbal.UsageError, match="action holds NaN"):
            stream.inverse({"action": action}, {STATE: anchor})


def test_only_a_command_must_be_finite():
    stream = gymbal.Pipeline([T.Scale("joints", 2)]).stream()
    sample = dict.fromkeys(["joints", "action"], np.float32([2])) | {"value": np.float32([np.inf])}
    assert [stream.inverse(sample)["value"].tolist() for _ in range(2)] == [[np.inf]] * 2
    for key in "joints", "action":
        with pytest.raises(gymbal.UsageError, match=f"{key} would hold"):
            stream.inverse(sample | {key: sample["value"]})


class Fragile(T.Transform):
    inverse_kind = "exact"

    def forward(self, x, key):
        if (x == 2).any():
            raise KeyboardInterrupt
        return x


@pytest.mark.parametrize("rows", [(), (3,)])
def test_after_a_call_that_failed_halfway_a_stream_is_right_or_refuses(rows):
    def tick(value):
        return stream({"x": np.full(rows, value, np.float32)})["x"].ravel()[:2].tolist()

    for stages, has_changed in (
        ([Fragile("x"), T.Stack("x", 2)], False),
        ([T.Stack("x", 2), Fragile("x")], True),
    ):
        stream = gymbal.Pipeline(stages, {"x": Box(0, 9, ())}).stream(*rows)
        tick(1)
        with pytest.raises(KeyboardInterrupt):
            tick(2)
        if has_changed:
            with pytest.raises(gymbal.UsageError, match=r"reset\(\) it"):
                tick(3)
            stream.reset()
        assert tick(3) == ([3, 3] if has_changed else [1, 3])


def test_a_copy_of_a_stream_has_its_own_history():
    stream = gymbal.Pipeline([T.Stack("x", 2)], {"x": Box(0, 9, ())}).stream()
    stream({"x": np.array(1, np.float32)})
    twin = pickle.loads(pickle.dumps(stream))
    assert [each({"x": np.array(x, np.float32)})["x"].tolist() for each, x in ((twin, 2), (stream, 3))] == [
        [1, 2],
        [1, 3],
    ]


@pytest.mark.parametrize("name", [name for name in CASES if name != "stack"])
def test_later_batches_give_what_a_first_one_does(name):
    pipeline = build(name)
    samples = [draw(pipeline.spaces, (3,), seed) for seed in range(3)]
    for sample, result in zip(samples, [*map(pipeline, samples)], strict=True):
        assert_same(result, build(name)(sample))


def test_a_stage_may_give_a_plain_number_at_every_tick():
    class Total(T.Transform):
        out_keys = ("total",)

        def apply(self, sample, context):
            sample["total"] = float(sample["x"].sum())

    stream = gymbal.Pipeline([Total("x")]).stream()
    assert [stream({"x": np.full(2, value)})["total"] for value in (1, 2, 3)] == [2, 4, 6]
    assert stream({"x": np.zeros(2)}, valid=False)["total"] == 6
