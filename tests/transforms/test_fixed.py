"""The known answers of the fixed transforms."""

import json

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import gymbal
from gymbal import transforms as T
from tests.transforms.catalog import DOUBLE, PICTURE, SHARED, VECTOR, WHOLE, draw, needs_shared

pytestmark = pytest.mark.both


def both_ways(transform, space=None):
    if space is not None:
        transform.bind({"x": space})
    return (lambda x: transform({"x": x})["x"]), (lambda y: transform.inverse({"x": y})["x"])


@pytest.mark.parametrize("factor", [1 / 255, 1 / 127.5, 0.3, -7])
@pytest.mark.parametrize("shape", [(256,), (16, 16)])
def test_all_256_bytes_come_back_from_scale(factor, shape):
    (there, back), values = both_ways(T.Scale("x", factor)), np.arange(256, dtype=np.uint8).reshape(shape)
    np.testing.assert_array_equal(there(values), values.astype(np.float32) * np.float32(factor), strict=True)
    np.testing.assert_array_equal(back(there(values)), values, strict=True)


def test_an_integer_inverse_rounds_and_saturates():
    there, back = both_ways(T.Scale("x", 1))
    there(np.uint8([0]))
    assert back([-3, 1.4, 1.6, 300, np.inf]).tolist() == [0, 1, 2, 255, 255]
    _, back = both_ways(T.Scale("x", 1), Box(2, 9, (), np.int64))
    assert back([-3.0, 300.0]).tolist() == [2, 9]
    with pytest.raises(gymbal.UsageError, match="x holds NaN"):
        back([np.nan])
    assert both_ways(T.Cast("x", np.int64))[0](np.array([1e30]))[0] > 2**62


def test_rescale_takes_integer_and_equal_bounds():
    there, back = both_ways(T.Rescale("x"), WHOLE)
    assert there([[-5, 4, 0], [9, 4, 500]]).tolist() == [[-1, 0, -1], [1, 0, 0]]
    assert back([[0.0, 0.7, 2.0]]).tolist() == [[2, 4, 1000]]
    with pytest.raises(gymbal.UsageError, match=r"finite bounds.*put a Clip before it"):
        T.Rescale("x").bind({"x": Box(0, np.inf, (1,))})


def test_rescale_gives_the_actions_of_gymnasium_and_keeps_them_in_the_space():
    theirs = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    _, back = both_ways(T.Rescale("x"), theirs.env.action_space)
    for action in np.linspace(-1, 1, 9, dtype=np.float32)[:, None]:
        np.testing.assert_allclose(back(action), theirs.action(action), atol=1e-6)
    for low, high in np.sort(np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)):
        space = Box(low, high, (2,))
        assert both_ways(T.Rescale("x"), space)[1]([-1, 1]) in space


def test_clip_has_the_same_bounds_both_ways():
    for way in both_ways(T.Clip("x"), Box(np.float32([0, -np.inf]), np.float32([1, 5]))):
        assert way([[-1, -1e9], [2, np.inf]]).tolist() == [[0, -1e9], [1, 5]]
    for way in both_ways(T.Clip("x", 0.5, 3.5)):
        assert way(np.arange(6)).tolist() == [0.5, 1, 2, 3, 3.5, 3.5]
        assert np.isnan(way(np.full((1, 1), np.nan)))
    for way in both_ways(T.Clip("x", 0.5, 3.5), Box(0, 9, (), int)):
        assert way(np.arange(6)).tolist() == [1, 1, 2, 3, 3, 3]
    for way in both_ways(T.Clip("x"), Box(0.25, 0.75, ())):
        assert way(np.arange(2)).tolist() == [0.25, 0.75]


def test_a_large_bound_that_a_float_holds_comes_back():
    there, back = both_ways(T.Cast("x", np.float32), Box(0, 10**7, (), np.int32))
    assert back(there(np.int32(10**7))) == 10**7


def test_floats_under_an_integer_space_are_not_cut_down():
    for transform in T.Resize("x", 4, "letterbox"), T.Grayscale("x"):
        assert both_ways(transform, PICTURE)[0](np.full(PICTURE.shape, 0.4)).max() == pytest.approx(0.4)
    concat = T.Concat(["a", "b"], "c").bind(dict.fromkeys("ab", Box(0, 255, (), np.uint8)))
    assert concat({"a": 300, "b": 0.5})["c"].tolist() == [300, 0.5]


def test_one_hot_is_gymnasiums_flattening():
    for space in Discrete(3, start=-1), MultiDiscrete([2, 3], start=[4, 0]):
        there, _ = both_ways(T.OneHot("x"), space)
        for x in draw({"x": space}, (9,))["x"]:
            assert there(x).tolist() == gymnasium.spaces.flatten(space, x).tolist()
    with pytest.raises(gymbal.UsageError, match="outside MultiDiscrete"):
        there([6, 0])


def test_flatten_works_key_by_key_and_concat_joins_in_the_order_given():
    spaces = {"o": Dict(a=Box(0, 9, (2, 2)), b=Discrete(5)), "other": Discrete(2)}
    pipeline = gymbal.Pipeline([T.Flatten("o"), T.Concat(["o.b", "o.a"], "o")], spaces=spaces)
    out = pipeline({"o.a": [[1, 2], [3, 4]], "o.b": 0, "task": "pick it up"})
    assert (out["o"].tolist(), out["task"]) == ([0, 1, 2, 3, 4], "pick it up")
    assert pipeline.output_spaces == {"other": Discrete(2), "o": Box(0, np.float32([4, 9, 9, 9, 9]))}
    with pytest.raises(gymbal.UsageError, match=r"lacks \['o.a'\]"):
        pipeline({"o.b": 0})


def test_rename_moves_a_nest_and_select_keeps_the_action():
    sample = {"observation.a.x": 1, "observation.ab": 2, "action": 3}
    renamed = T.Rename({"observation.a": "state"})(sample)
    assert list(renamed) == ["state.x", "observation.ab", "action"]
    assert list(T.Select("state")(renamed)) == ["state.x", "action"]
    with pytest.raises(gymbal.UsageError, match="two keys the name 'action'"):
        T.Rename({"observation.ab": "action"})(sample)


@needs_shared
def test_range_clip_matches_the_recorded_outputs_of_flatland():
    there, _ = both_ways(T.RangeClip("x"))
    for case in json.loads((SHARED / "cases/flatland_tree.json").read_text())["range_clip"]:
        vector = np.array([float(value) for value in case["input"]])
        np.testing.assert_allclose([there(vector), there(vector[None])[0]], [case["output"]] * 2, atol=1e-7)


@pytest.mark.parametrize("size", [(4, 5), (20, 7), (9, 12), (1, 1)])
@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_resize_is_pillows(size, method):
    from PIL import Image

    space = Box(0, 255, (9, 13))
    picture = draw({"x": space}, ())["x"]
    theirs = Image.fromarray(picture).resize(size[::-1], getattr(Image.Resampling, method.upper()))
    np.testing.assert_allclose(
        both_ways(T.Resize("x", size, method=method), space)[0](picture), theirs, atol=1e-3
    )


def test_resize_by_area_is_the_mean_of_each_block():
    picture = draw({"x": PICTURE}, ())["x"]
    out = both_ways(T.Resize("x", (3, 4), method="area"), PICTURE)[0](picture)
    np.testing.assert_array_equal(out, picture.reshape(3, 3, 4, 3, 3).mean(axis=(1, 3)).round())


def test_a_letterbox_keeps_the_proportions_in_either_layout():
    for shape, grey in ((6, 12, 3), lambda y: y[..., 0]), ((3, 6, 12), lambda y: y[0]):
        there, back = both_ways(T.Resize("x", 6, "letterbox", pad=9), Box(0, 255, shape, np.uint8))
        out = there(np.full(shape, 200, np.uint8))
        assert grey(out).tolist() == [[value] * 6 for value in (9, 200, 200, 200, 9, 9)]
        np.testing.assert_array_equal(back(out), np.full(shape, 200))


def test_crop_grey_and_channels_first():
    picture = draw({"x": PICTURE}, ())["x"]
    for transform, expected in (
        (T.Crop("x", (3, 4)), picture[3:6, 4:8]),
        (T.Crop("x", 2, top=0, left=10), picture[:2, 10:]),
        (T.ChannelsFirst("x"), picture.transpose(2, 0, 1)),
    ):
        np.testing.assert_array_equal(both_ways(transform, PICTURE)[0](picture), expected)
    grey = both_ways(T.Grayscale("x"), PICTURE)[0](picture)
    np.testing.assert_allclose(grey, picture @ [0.299, 0.587, 0.114], atol=0.5001)


@pytest.mark.parametrize(
    ("build", "space", "message"),
    [
        (lambda: T.Scale("x", 0), VECTOR, "the size of factor"),
        (lambda: T.Scale(["x", "x"], 1), VECTOR, "a list of different keys"),
        (lambda: T.Clip("x", 2, 1), VECTOR, "low <= high"),
        (lambda: T.Clip("x", [0, 0], 1), VECTOR, r"bounds of Clip have shape \(2,\)"),
        (lambda: T.Cast("x", complex), VECTOR, "real numbers"),
        (lambda: T.Stack("x", 0), VECTOR, "at least 1"),
        (lambda: T.Stack("x", 10**12), VECTOR, "past the limit"),
        (lambda: T.OneHot("x"), VECTOR, "takes a Discrete"),
        (lambda: T.OneHot("x"), Discrete(10**12), "past the limit"),
        (lambda: T.Resize("x", 10**6), PICTURE, "past the limit"),
        (lambda: T.AgentId("x", 10**12), VECTOR, "past the limit"),
        (lambda: T.Pad("x", 10**8), Box(0, 1, (10**4, 1)), "past the limit"),
        (lambda: T.Resize("x", 4, "fit"), PICTURE, "stretch, letterbox"),
        (lambda: T.Resize("x", 4), VECTOR, "no picture"),
        (lambda: T.Crop("x", 10), PICTURE, "reaches outside"),
        (lambda: T.Grayscale("x"), DOUBLE, "RGB"),
    ],
)
def test_bad_arguments_are_named(build, space, message):
    with pytest.raises(gymbal.UsageError, match=message):
        build().bind({"x": space})
