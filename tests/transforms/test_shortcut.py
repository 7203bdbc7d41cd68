"""After its first sample, a robot's stream may take a shortcut. Nothing but the time may tell."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import gymbal
from gymbal import transforms as T
from tests.transforms.catalog import STATS, assert_same, build, draw, every_case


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
        {"z": x},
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
