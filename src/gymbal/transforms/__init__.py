"""Transforms: sample -> sample, and back. Use them as `from gymbal import transforms as T`."""

from gymbal.transforms.agents import AgentId
from gymbal.transforms.base import Transform
from gymbal.transforms.images import ChannelsFirst, Crop, Grayscale, Resize
from gymbal.transforms.keys import Concat, Rename, Select
from gymbal.transforms.normalize import Normalize
from gymbal.transforms.registry import register
from gymbal.transforms.relative import Relative
from gymbal.transforms.running import NormalizeReward, RunningNormalize
from gymbal.transforms.scaling import Cast, Clip, Rescale, Scale
from gymbal.transforms.shapes import Flatten, OneHot, RangeClip, Stack
from gymbal.transforms.trees import tree_pipeline

__all__ = [
    "AgentId",
    "Cast",
    "ChannelsFirst",
    "Clip",
    "Concat",
    "Crop",
    "Flatten",
    "Grayscale",
    "Normalize",
    "NormalizeReward",
    "OneHot",
    "RangeClip",
    "Relative",
    "Rename",
    "Rescale",
    "Resize",
    "RunningNormalize",
    "Scale",
    "Select",
    "Stack",
    "Transform",
    "register",
    "tree_pipeline",
]
