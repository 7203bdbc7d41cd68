"""Transforms: sample -> sample, and back. Use them as `from gymbal import transforms as T`."""

from gymbal.transforms.base import Transform
from gymbal.transforms.builtin.agents import AgentId
from gymbal.transforms.builtin.augment import ColorJitter, RandomCrop
from gymbal.transforms.builtin.discretize import Discretize
from gymbal.transforms.builtin.flatland import tree_pipeline
from gymbal.transforms.builtin.images import ChannelsFirst, Crop, FloatImage, Grayscale, Resize
from gymbal.transforms.builtin.keys import Concat, Rename, Select
from gymbal.transforms.builtin.normalize import Normalize
from gymbal.transforms.builtin.poses import RelativePose, Rotation
from gymbal.transforms.builtin.realism import Delay, Noise
from gymbal.transforms.builtin.relative import Relative
from gymbal.transforms.builtin.running import NormalizeReward, RunningNormalize
from gymbal.transforms.builtin.scaling import Cast, Clip, Rescale, Scale
from gymbal.transforms.builtin.shapes import Flatten, OneHot, Stack
from gymbal.transforms.builtin.text import Tokenize
from gymbal.transforms.builtin.vectors import Pad, RangeClip, Slice, Threshold
from gymbal.transforms.context import Context
from gymbal.transforms.moments import Moments
from gymbal.transforms.registry import register
from gymbal.transforms.rotation_dims import RotationDims

__all__ = [
    "AgentId",
    "Cast",
    "ChannelsFirst",
    "Clip",
    "ColorJitter",
    "Concat",
    "Context",
    "Crop",
    "Delay",
    "Discretize",
    "Flatten",
    "FloatImage",
    "Grayscale",
    "Moments",
    "Noise",
    "Normalize",
    "NormalizeReward",
    "OneHot",
    "Pad",
    "RandomCrop",
    "RangeClip",
    "Relative",
    "RelativePose",
    "Rename",
    "Rescale",
    "Resize",
    "Rotation",
    "RotationDims",
    "RunningNormalize",
    "Scale",
    "Select",
    "Slice",
    "Stack",
    "Threshold",
    "Tokenize",
    "Transform",
    "register",
    "tree_pipeline",
]
