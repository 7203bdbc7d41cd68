"""A simulator's info, kept clear of the names that a learner reads."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from gymbal.arrays.info import Info, split_info
from gymbal.core.step import Step

RAW_EPISODE = "raw_episode"
"""The entry of a last step's info with the raw return `r` and the length `l`, where rewards are changed."""


def is_reward_changed(step: Step) -> bool:
    """Whether a layer has changed a NumPy step's reward. A user's wrapper need not say so in its spec."""
    reward, raw_reward = step.reward, step.raw_reward
    return reward.tobytes() != raw_reward.tobytes() and not np.array_equal(reward, raw_reward)


def set_aside(info: Info, reserved: Iterable[str]) -> Info:
    """A row's info or a batch's, with each reserved `name` moved to `simulator_name`."""
    for name in reserved:
        if name in info:
            new = free_name(name, info)
            moves = {name: new, f"_{name}": f"_{new}"}
            info = {moves.get(key, key): value for key, value in info.items()}
    return info


def free_name(name: object, used: Container[str]) -> str:
    """The name under which a simulator's entry is set aside."""
    new = f"simulator_{name}"
    return free_name(new, used) if new in used else new


def text_name(name: object, used: Container[str]) -> str:
    """A key as a string, for the learners that take no other."""
    if isinstance(name, str):
        return name
    return free_name(name, used) if str(name) in used else str(name)


def plain_infos(info: Info, rows: int) -> list[Info]:
    """A dict for each row, in which Python's own numbers are such again."""
    return [_plain(each) for each in split_info(info, rows)]


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {name: _plain(part) for name, part in value.items()}
    return value.item() if type(value) in (np.bool_, np.int64, np.float64) else value
