"""Spaces and info, in the forms that DI-engine takes."""

from __future__ import annotations

from typing import Any

import gym
import numpy as np
from ding.torch_utils import to_tensor
from gymnasium import spaces

from gymbal.arrays.info import Info
from gymbal.batch.actions import integer_bounds
from gymbal.trainers._common.infos import text_name


def old_space(space: Any, is_action: bool = False) -> Any:
    """A space of old Gym, by whose classes DI-engine chooses the shape of its random actions.

    Actions are float32 or int64. Anything else is a Box of float32, with at least one axis.
    """
    if isinstance(space, spaces.Dict):
        return gym.spaces.Dict([(name, old_space(part, is_action)) for name, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return gym.spaces.Tuple([old_space(part, is_action) for part in space])
    if is_action and isinstance(space, spaces.Discrete):
        return gym.spaces.Discrete(int(space.n), start=int(space.start))
    is_vector = isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1
    if is_action and is_vector and not space.start.any():
        return gym.spaces.MultiDiscrete(space.nvec)
    dtype = np.int64 if is_action and space.dtype.kind != "f" else np.float32
    with np.errstate(over="ignore"):
        low, high = (
            np.full(space.shape or (1,), side, dtype)
            for side in integer_bounds(space) or (space.low, space.high)
        )
    return gym.spaces.Box(low, high, dtype=dtype)


def plain_info(info: Info) -> Info:
    """The part of an info that DI-engine's evaluator, which turns all of it into tensors, can take."""
    return {
        text_name(name, info): plain_info(value) if isinstance(value, dict) else value
        for name, value in info.items()
        if isinstance(value, dict | float | np.float32 | np.int64 | np.bool_) or _converts(value)
    }


def _converts(value: object) -> bool:
    try:
        to_tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return False
    return True
