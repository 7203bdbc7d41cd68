"""The pipeline for Flatland's tree observation."""

from __future__ import annotations

import numpy as np

from gymbal.core.arguments import check_int
from gymbal.core.errors import unknown
from gymbal.transforms.base import Transform
from gymbal.transforms.builtin.keys import Concat
from gymbal.transforms.builtin.scaling import Cast, Clip, Scale
from gymbal.transforms.builtin.shapes import Flatten, Stack
from gymbal.transforms.builtin.vectors import RangeClip
from gymbal.transforms.numbers import check_real
from gymbal.transforms.pipeline import Pipeline

_DATA, _DISTANCE, _AGENTS = _KEYS = ("observation.data", "observation.distance", "observation.agents")


def tree_pipeline(memory: int = 2, convention: str = "range", *, radius: float = 2) -> Pipeline:
    """The pipeline that turns Flatland's tree observation into one flat `observation` from -1 to 1.

    Args:
        memory: The number of frames, oldest first. Each has the data, the distances and the agents.
        convention: "range" scales data and distances each by their own range. "library" is flatland-rl's
            normaliser, which divides data by `radius`, and adds 1 to the top of the distances' range.
        radius: The divisor for "library".
    """
    stages: list[Transform]
    if convention == "range":
        stages = [RangeClip([_DATA, _DISTANCE])]
    elif convention == "library":
        factor = 1 / check_real("radius", radius, 1e-30, 1e30)
        stages = [Scale(_DATA, factor), Clip(_DATA, -1, 1), RangeClip(_DISTANCE, margin=1)]
    else:
        raise unknown("convention", str(convention), ["range", "library"])
    stages += [Cast(_AGENTS, np.float32), Clip(_AGENTS, -1, 1), Concat(_KEYS, "observation")]
    if check_int("memory", memory, 1) > 1:
        stages += [Stack("observation", memory), Flatten("observation")]
    return Pipeline(stages)
