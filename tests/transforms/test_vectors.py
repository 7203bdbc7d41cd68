"""`Pad`, `Slice`, `Threshold`, `Discretize`, and `Scale` by dimension."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import gymbal
from gymbal import transforms as T

ARM = Box(np.float32([-2, 0, -1]), np.float32([2, 8, 1]))
OPEN = Box(-np.inf, np.inf, (3,))


def bound(stage, space=ARM):
    return gymbal.Pipeline([stage], {"x": space})


def forward(pipeline, x):
    return pipeline({"x": x})["x"].tolist()


def back(pipeline, y):
    return pipeline.inverse({"x": y})["x"].tolist()


def test_pad_appends_zeros_and_its_inverse_drops_whatever_the_model_put_there():
    pipeline = bound(T.Pad("x", 5))
    assert forward(pipeline, [[1, 2, 1]]) == [[1, 2, 1, 0, 0]]
    assert back(pipeline, [[1, 2, 1, 9, np.nan]]) == [[1, 2, 1]]
    assert forward(bound(T.Pad("x", 3)), [1, 2, 1]) == [1, 2, 1]


def test_a_slice_has_an_inverse_if_it_keeps_or_fills_every_dimension():
    order, part, filled = (
        bound(stage)
        for stage in (T.Slice("x", [2, 0, 1]), T.Slice("x", range(2)), T.Slice("x", 1, fill=[-2, 0.5]))
    )
    assert [each.inverse_kind for each in (order, part, filled)] == ["exact", "absent", "lossy"]
    assert (forward(order, [-1, 5, 1]), back(order, [1, -1, 5])) == ([1, -1, 5], [-1, 5, 1])
    assert part.output_spaces["x"] == Box(ARM.low[:2], ARM.high[:2])
    assert back(filled, [[3], [4]]) == [[-2, 3, 0.5], [-2, 4, 0.5]]


def test_a_threshold_gives_0_or_1_and_its_inverse_the_bounds():
    pipeline = bound(T.Threshold("x", 0, indices=[-1]))
    np.testing.assert_array_equal(
        forward(pipeline, [[-1, 5, 0], [1, 5, 0.1], [1, 5, np.nan]]), [[-1, 5, 0], [1, 5, 1], [1, 5, np.nan]]
    )
    assert back(pipeline, [[0.25, 3, 0.4], [0.25, 3, 0.6]]) == [[0.25, 3, -1], [0.25, 3, 1]]
    assert back(bound(T.Threshold("x", 0, [2, 0], low=[1, 2], high=[3, 4]), OPEN), [1, 7, 0]) == [4, 7, 1]
    assert back(T.Threshold("x", 0.5), [0.4, 0.6]) == [0, 1]


def test_bins_are_equal_and_come_back_as_their_centres():
    pipeline = bound(T.Discretize("x", 4))
    assert pipeline.output_spaces["x"] == MultiDiscrete([4, 4, 4])
    assert forward(pipeline, [[-2, 2, 1], [-np.inf, 1.99, 9]]) == [[0, 1, 3], [0, 0, 3]]
    assert back(pipeline, [[0, 1, 3], [-5, 2, 9]]) == [[-1.5, 3, 0.75], [-1.5, 5, 0.75]]
    assert back(pipeline, [0.2, 0.9, 3.0]) == [-1.5, 3, 0.75]
    assert bound(T.Discretize("x"), Box(0, 1, ())).output_spaces["x"] == Discrete(256)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_openvlas_bins_are_those_of_digitize_also_at_their_edges(dtype):
    edges = np.linspace(-1, 1, 256)
    at = edges.astype(dtype)
    x = np.concatenate([at, np.nextafter(at, dtype(2)), np.nextafter(at, dtype(-2)), dtype([-7, 7])])
    pipeline = bound(T.Discretize("x", convention="openvla"), Box(-9, 9, (), dtype))
    assert forward(pipeline, x) == np.digitize(x.clip(-1, 1), edges).tolist()
    centres = ((edges[1:] + edges[:-1]) / 2).astype(dtype).tolist()
    assert back(pipeline, np.arange(1, 257)) == [*centres, centres[-1]]


def test_scale_takes_a_factor_for_each_dimension():
    pipeline = bound(T.Scale("x", [2, 1, -4]))
    assert (forward(pipeline, [1, 3, 1]), back(pipeline, [2, 3, -4])) == ([2, 3, -4], [1, 3, 1])
    assert pipeline.output_spaces["x"] == Box(np.float32([-4, 0, -4]), np.float32([4, 8, 4]))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: bound(T.Pad("x", 2)), "cannot shorten x"),
        (lambda: bound(T.Pad("x", 2), Discrete(3)), "one number, not a vector"),
        (lambda: bound(T.Pad("x", 4, value=-1), Box(0, 9, (3,), np.uint8)), "uint8 of x cannot hold"),
        (lambda: back(T.Pad("x", 2), [1, 0]), "needs the width of x"),
        (lambda: bound(T.Slice("x", [0, 3])), "no different dimensions"),
        (lambda: bound(T.Slice("x", [2, -1])), "no different dimensions"),
        (lambda: T.Slice("x", slice(2)), "list or range"),
        (lambda: T.Slice("x", [True, False]), "list or range"),
        (lambda: bound(T.Slice("x", [0, 1], fill=[1, 2])), "numbers in fill"),
        (lambda: bound(T.Threshold("x", [1, 2])), r"have shape \(2,\)"),
        (lambda: T.Threshold("x", np.nan), "finite"),
        (lambda: back(bound(T.Threshold("x", 0.04), OPEN), [0, 0, 1]), "needs `low` and `high`"),
        (lambda: bound(T.Discretize("x"), OPEN), "give `low` and `high`"),
        (lambda: T.Discretize("x", low=1, high=0), "low <= high"),
        (lambda: T.Discretize("x", 10**9), "past the limit"),
        (lambda: T.Discretize("x", convention="rt2"), "openvla"),
        (lambda: forward(bound(T.Discretize("x")), [0, np.nan, 0]), "x holds NaN"),
        (lambda: back(bound(T.Discretize("x")), [0, np.nan, 0]), "x holds NaN"),
        (lambda: T.Scale("x", [1, 0]), "size of factor"),
        (lambda: forward(T.Scale("x", [1, 2]), [[1], [2]]), "factors of Scale"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(gymbal.UsageError, match=message):
        mistake()


@pytest.mark.slow
@pytest.mark.needs("torch")
def test_gradients_reach_the_dimensions_that_are_kept():
    import torch

    stages = [T.Scale("x", [2, 3, 4]), T.Threshold("x", 0, 2), T.Pad("x", 4), T.Slice("x", [3, 2, 0])]
    x = torch.ones(3, requires_grad=True)
    gymbal.Pipeline(stages, {"x": ARM})({"x": x})["x"].sum().backward()
    assert x.grad.tolist() == [2, 0, 0]
