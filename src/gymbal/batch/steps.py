"""Steps that sources and engines build in the same way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info, merge_info
from gymbal.arrays.tree import Tree, copy_tree
from gymbal.core.step import MOVE_REWARD, Step


def one_row_each(
    observation: Tree, reward: Array, valid: Array, first: Array, ends: Array, live: Array, **more: Any
) -> Step:
    """The Step of worlds of one agent, who acts while its world is `live`. `ends` is `[2, rows]`."""
    return Step(
        observation=observation,
        reward=reward,
        valid=valid,
        first=first,
        terminated=ends[0],
        truncated=ends[1],
        acting=live.copy(),
        world_done=~live,
        **more,
    )


def idle_step(latest: Step) -> Step:
    """The Step of worlds to which nothing has happened since `latest`."""
    valid, first, terminated, truncated = np.zeros((4, len(latest.valid)), bool)
    return Step(
        observation=copy_tree(latest.observation),
        reward=np.zeros(len(valid), np.float32),
        valid=valid,
        first=first,
        terminated=terminated,
        truncated=truncated,
        acting=latest.acting.copy(),
        world_done=latest.world_done.copy(),
        legal=None if latest.legal is None else latest.legal.copy(),
    )


def merge_parts(parts: Sequence[tuple[Info, Array | slice, Array | slice]], rows: int) -> Info:
    """`merge_info` for the parts of one Step. A game's move reward is there for all rows, idle ones too."""
    info = merge_info(parts, rows)
    if f"_{MOVE_REWARD}" in info:
        info[f"_{MOVE_REWARD}"].fill(True)
    return info
