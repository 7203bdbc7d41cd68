"""`RandomCrop` and `ColorJitter`."""

import colorsys

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import gymbal
from gymbal import transforms as T
from tests.datasets.folders import record
from tests.transforms.catalog import PICTURE, draw
from tests.transforms.test_libraries import devices

# Each pixel holds its own row and column.
GRID = np.stack([*np.indices((9, 12)), np.zeros((9, 12))], axis=-1).astype(np.uint8)


class Camera(gymnasium.Env):
    observation_space, action_space = PICTURE, Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return GRID.copy(), {}

    def step(self, action):
        return GRID.copy(), 0.0, False, False, {}


def train(stages, frames, space=PICTURE, seed=0):
    return gymbal.Pipeline(stages, {"x": space}).replay({"x": frames}, training=True, seed=seed)["x"]


def test_a_crop_is_any_window_of_the_picture_and_follows_the_seed():
    frames = np.broadcast_to(GRID, (120, *GRID.shape))
    cuts = train([T.RandomCrop("x", (7, 9))], frames)
    corners = [tuple(cut[0, 0, :2]) for cut in cuts]
    assert set(corners) == set(np.ndindex(3, 4))
    for cut, (top, left) in zip(cuts, corners, strict=True):
        assert (cut == GRID[top : top + 7, left : left + 9]).all()
    assert (train([T.RandomCrop("x", (7, 9))], frames[:9]) == cuts[:9]).all()
    assert (train([T.RandomCrop("x", (7, 9))], frames[:9], seed=1) != cuts[:9]).any()


def test_the_keys_of_one_stage_are_cut_alike():
    pipeline = gymbal.Pipeline(
        [T.RandomCrop(["x", "depth"], 5)], {"x": PICTURE, "depth": Box(0, 99, (9, 12))}
    )
    frames = np.broadcast_to(GRID, (9, *GRID.shape))
    cuts = pipeline.replay({"x": frames, "depth": np.float32(frames[..., 1])}, training=True)
    assert (cuts["depth"] == cuts["x"][..., 1]).all()


@pytest.mark.parametrize("place", [0, 2])
def test_an_env_that_learns_has_one_draw_for_a_stack_and_evaluation_has_none(place):
    stages = [T.Rename({"observation": "observation.top"}), T.Stack("observation", 3)]
    stages[place:place] = T.RandomCrop("observation", 5), T.ColorJitter("observation")
    with gymbal.Transformed(gymbal.TimeLimit(gymbal.make(Camera, 4), 3), stages, learn=True) as env:
        steps = [env.reset(seed=0), env.step(np.zeros((4, 1))), env.step(np.zeros((4, 1))), env.reset()]
        stacks = np.stack([step.observation["top"] for step in steps])
        assert (stacks == stacks[:, :, :1]).all()
        assert len(np.unique(stacks.reshape(16, -1), axis=0)) == (16 if place else 8)
        assert (env.reset(seed=0).observation["top"] == stacks[0]).all()
        saved = env.snapshot()
        env.reset()
        env.restore(saved)
        assert (env.step(np.zeros((4, 1))).observation["top"] == stacks[1]).all()

        def policy(step):
            assert (step.observation["top"] == GRID[2:7, 3:8]).all()
            return np.zeros((4, 1))

        gymbal.evaluate(env, policy, 4)
        assert (env.pipeline.stream()({"observation": GRID})["observation.top"] == GRID[2:7, 3:8]).all()


@pytest.mark.slow
def test_a_dataset_draws_for_each_sample_on_either_side_of_a_stack():
    record(gymbal.TimeLimit(gymbal.make(Camera), 6), episodes=1)
    key = "observation"
    for order in (1, -1):
        pipeline = gymbal.Pipeline(
            [T.Stack(key, 3), gymbal.Pipeline([T.RandomCrop(key, 5), T.ColorJitter(key)])][::order]
        )
        stacks = np.stack(
            [sample[key] for sample in gymbal.Dataset("set", pipeline=pipeline, training=True, seed=0)]
        )
        assert (stacks == stacks[:, :1]).all()
        assert len(np.unique(stacks, axis=0)) == 6
        assert (gymbal.Dataset("set", pipeline=pipeline)[4][key] == GRID[2:7, 3:8]).all()


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_a_factor_scales_the_distance_from_black_or_grey(name):
    x = np.random.default_rng(0).uniform(0.4, 0.6, (40, 9, 12, 3))
    y = train([T.ColorJitter("x", **{name: 0.5})], x, Box(0, 1, x.shape[1:], np.float64))
    grey = (x @ [0.299, 0.587, 0.114])[..., None]
    base = {"brightness": 0, "contrast": grey.mean((1, 2), keepdims=True), "saturation": grey}[name]
    factors = ((y - base) * (x - base)).sum((1, 2, 3)) / ((x - base) ** 2).sum((1, 2, 3))
    np.testing.assert_allclose(y, base + factors[:, None, None, None] * (x - base), atol=1e-6)
    assert 0.5 < factors.min() < 0.6 < 1.4 < factors.max() < 1.5


def test_hue_turns_the_colour_wheel_and_keeps_the_grey():
    x = np.broadcast_to(np.float32([0.4, 0.6, 0.6]), (40, 1, 1, 3))
    y = train([T.ColorJitter("x", hue=1 / 6)], x, Box(0, 1, (1, 1, 3)))
    turns = np.array([colorsys.rgb_to_hsv(*pixel)[0] for pixel in y[:, 0, 0]]) - 0.5
    assert -1 / 6 < turns.min() < -1 / 8 < 1 / 8 < turns.max() < 1 / 6
    np.testing.assert_allclose((y - x) @ [0.299, 0.587, 0.114], 0, atol=1e-6)


def test_bytes_are_rounded_and_saturate_and_channels_may_come_first():
    x = draw({"x": PICTURE}, (6,))["x"]
    floats = train([T.ColorJitter("x")], np.float32(x), Box(0, 255, PICTURE.shape))
    first = train([T.ColorJitter("x")], np.moveaxis(x, -1, 1), Box(0, 255, (3, 9, 12), np.uint8))
    for y in train([T.ColorJitter("x")], x), np.moveaxis(first, 1, -1):
        assert (y.dtype, y.min(), y.max()) == (np.uint8, 0, 255)
        np.testing.assert_allclose(y, floats, atol=0.501)


@pytest.mark.parametrize(
    ("stage", "space", "message"),
    [
        (lambda: T.RandomCrop("x", 10), PICTURE, "reaches outside x"),
        (lambda: T.ColorJitter("x"), Box(-2, 2, PICTURE.shape), "put it before Normalize"),
        (lambda: T.ColorJitter("x"), Box(0, 1, (9, 12)), "takes RGB, or grey for brightness"),
        (lambda: T.ColorJitter("x", hue=0.7), PICTURE, "hue must be a number from 0 to 0.5"),
    ],
)
def test_mistakes_are_named(stage, space, message):
    with pytest.raises(gymbal.UsageError, match=message):
        stage().bind({"x": space})


@pytest.mark.slow
@pytest.mark.needs("torch", "jax")
def test_torch_and_jax_draw_the_same():
    import jax
    import torch

    stages = [T.Stack("x", 2), T.RandomCrop("x", (5, 7)), T.ColorJitter("x")]
    pipeline, x = gymbal.Pipeline(stages, {"x": PICTURE}), draw({"x": PICTURE}, (2,))["x"]

    def run(x):
        return pipeline.replay({"x": x}, training=True, seed=0)["x"]

    for y in run(torch.from_numpy(x)), jax.jit(run)(x):
        np.testing.assert_allclose(np.asarray(y, float), run(x), atol=1)


@pytest.mark.slow
@pytest.mark.needs("torch", "jax")
@pytest.mark.parametrize("shape", [(64, 64, 3), (3, 64, 64)])
def test_a_jitter_keeps_all_digits_where_a_matrix_product_would_not(shape):
    """On a GPU, JAX's default for a product is TF32."""
    import jax
    import torch

    spaces, device = {"x": Box(0, 1, shape)}, devices()[-1]
    pipeline, x = gymbal.Pipeline([T.ColorJitter("x")], spaces), draw(spaces, (2,))["x"]

    def run(x):
        return pipeline.replay({"x": x}, training=True, seed=0)["x"]

    with torch.autocast(device):
        tensor = run(torch.from_numpy(x).to(device))
    for y in tensor.cpu(), jax.jit(run)(x):
        np.testing.assert_allclose(y, run(x), atol=1e-6)
