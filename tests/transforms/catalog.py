"""Every transform, each in a few pipelines, with data to put through them."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

import gymbal
from gymbal import transforms as T
from gymbal.transforms.spaces import bounds

SHARED = Path(__file__).parents[3] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="../shared is absent")

VECTOR = Box(np.float32([-3, 0, 100]), np.float32([5, 0.01, 101]))
DOUBLE = Box(-7, 1e3, (2, 3), np.float64)
PICTURE = Box(0, 255, (9, 12, 3), np.uint8)
WHOLE = Box(np.int32([-5, 4, 0]), np.int32([9, 4, 1000]), dtype=np.int32)
POSE = Box(np.float32(0.1), np.float32(1), (7,))
STATS = {
    "x": {
        "mean": [1, 0.005, 100.5],
        "std": [2, 0.003, 0.3],
        "min": [-3, 0, 100],
        "max": [5, 0.01, 101],
        "q01": [-2, 0.001, 100.1],
        "q99": [4, 0.009, 100.9],
    }
}
COLOURS = {"x": {"mean": [[[0.4]], [[0.5]], [[0.6]]], "std": [[[0.2]], [[0.3]], [[0.1]]]}}
CONVENTIONS = ("safe", "lerobot", "openpi", "openvla", "octo", "gr00t")
MODES = ("mean_std", "min_max", "quantile")

CASES = {
    "scale bytes": (lambda: [T.Scale("x", 1 / 255)], PICTURE),
    "scale down": (lambda: [T.Scale("x", -0.3)], DOUBLE),
    "rescale": (lambda: [T.Rescale("x")], VECTOR),
    "rescale double": (lambda: [T.Rescale("x")], DOUBLE),
    "rescale whole": (lambda: [T.Rescale("x")], WHOLE),
    "rescale discrete": (lambda: [T.Rescale("x")], Discrete(5, start=-1)),
    "clip": (lambda: [T.Clip("x", 0.001, [1, 1, 100.3])], VECTOR),
    "clip one side": (lambda: [T.Clip("x", high=2.5)], WHOLE),
    "clip to space": (lambda: [T.Clip("x")], DOUBLE),
    "cast up": (lambda: [T.Cast("x", np.float32)], WHOLE),
    "cast down": (lambda: [T.Cast("x", "uint8")], DOUBLE),
    "cast flags": (lambda: [T.Cast("x", np.float32)], MultiBinary(3)),
    "running": (lambda: [T.RunningNormalize("x", clip=1.5)], VECTOR),
    "running free": (lambda: [T.RunningNormalize("x", clip=None)], DOUBLE),
    "running bytes": (lambda: [T.RunningNormalize("x", clip=None)], PICTURE),
    "colours last": (lambda: [T.Scale("x", 1 / 255), T.Normalize("x", COLOURS)], PICTURE),
    "colours first": (
        lambda: [T.ChannelsFirst("x"), T.Scale("x", 1 / 255), T.Normalize("x", COLOURS)],
        PICTURE,
    ),
    "flatten": (lambda: [T.Flatten("x")], DOUBLE),
    "one hot": (lambda: [T.OneHot("x")], Discrete(4, start=2)),
    "many hot": (lambda: [T.OneHot("x")], MultiDiscrete([[2, 3], [4, 1]], start=[[0, -1], [5, 0]])),
    "range clip": (lambda: [T.RangeClip("x", ceiling=500)], DOUBLE),
    "concat": (lambda: [T.Concat(["y", "x"], "z")], VECTOR),
    "rename": (lambda: [T.Rename({"x": "y", "y": "x"})], VECTOR),
    "select": (lambda: [T.Select("x")], VECTOR),
    "shrink": (lambda: [T.Resize("x", (4, 5))], PICTURE),
    "letterbox": (lambda: [T.Resize("x", 16, "letterbox", pad=7)], PICTURE),
    "area": (lambda: [T.Scale("x", 0.1), T.Resize("x", 5, method="area")], PICTURE),
    "crop": (lambda: [T.Crop("x", (4, 7))], PICTURE),
    "float image": (lambda: [T.FloatImage("x")], PICTURE),
    "grey": (lambda: [T.Grayscale("x")], PICTURE),
    "relative": (
        lambda: [T.OneHot("y"), T.Relative("x", to="y", indices=[2, None, 0]), T.Scale("y", 3)],
        Box(np.float32([-3, 0, 100]), np.float32([5, 1, 101])),
    ),
    "relative whole": (lambda: [T.OneHot("y"), T.Relative("x", to="y")], WHOLE),
    "rotation": (lambda: [T.Rotation("x", "euler_xyz", "6d_rows", 1)], POSE),
    "pose": (
        lambda: [T.RelativePose("x", "w", "quat_wxyz", to_rotation="rotvec")],
        POSE,
    ),
    "angles": (lambda: [T.Relative("x", to="w", indices=[0, 1, None], angles=[0])], VECTOR),
    "scale each": (lambda: [T.Scale("x", [2, -1, 0.1])], DOUBLE),
    "pad and slice": (lambda: [T.Pad("x", 5, value=2), T.Slice("x", [-1, 2, 0], fill=[4, 2])], WHOLE),
    "threshold": (lambda: [T.Threshold("x", [1, 100.5], [0, 2])], VECTOR),
    "discretize": (lambda: [T.Discretize("x", 7)], VECTOR),
    "augment": (lambda: [T.RandomCrop("x", (4, 7)), T.ColorJitter("x")], PICTURE),
    "stack": (lambda: [T.Stack("x", 3), T.Rescale("x"), T.Flatten("x")], VECTOR),
}
for mode in MODES:
    for convention in CONVENTIONS:
        CASES[f"{convention} {mode}"] = (lambda m=mode, c=convention: [T.Normalize("x", STATS, m, c)], VECTOR)

every_case = pytest.mark.parametrize("name", CASES)


def draw(spaces, leading, seed=0):
    """A sample within `spaces`. A fifth of its numbers lie on a bound."""
    rng, sample = np.random.default_rng(seed), {}
    for key, space in spaces.items():
        low, high = (side.astype(float) for side in bounds(space))
        share = (rng.random((*leading, *space.shape)) * 1.25 - 0.125).clip(0, 1)
        values = (low + share * (high - low)).clip(low, high)
        sample[key] = np.asarray(values if space.dtype.kind == "f" else values.round(), space.dtype)
    return sample


def build(name):
    """Its pipeline, bound and taught."""
    stages, space = CASES[name]
    pipeline = gymbal.Pipeline(stages(), spaces={"x": space, "y": Discrete(3), "w": POSE})
    pipeline.update(draw(pipeline.spaces, (50,), seed=99))
    return pipeline


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key in ours:
        np.testing.assert_array_equal(ours[key], theirs[key], strict=True, err_msg=key)
