"""A quick test of a batch's actions. Where it fails, `ActionCheck` finds the row and the reason."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.arrays.numba_cache import cached_njit, entry_point
from gymbal.batch.actions import integer_bounds

NO_MASK = np.zeros((0, 0), bool)


def action_bounds(space: spaces.Space[Any]) -> tuple[Array, Array]:
    """The bounds that bind each number of an action, as flat arrays."""
    bounds = integer_bounds(space) or (-math.inf, math.inf)
    low, high = (np.broadcast_to(bound, space.shape or ()).flatten() for bound in bounds)
    return low, high


def action_test(space: spaces.Space[Any]) -> Callable[[Array, Array, Array], bool]:
    """A test of the acting rows' actions. It takes them flat, and then `acting`, and `legal` or `NO_MASK`."""
    bounds = action_bounds(space)
    examples = np.zeros(0, space.dtype), np.zeros(0, bool), NO_MASK
    return partial(entry_point(_are_valid, *bounds, *examples), *bounds)


@partial(cached_njit, _nrt=False)
def _are_valid(lowest: Array, highest: Array, actions: Array, acting: Array, legal: Array) -> bool:
    are_valid, start, parts = True, np.int64(0), len(lowest)
    for part in range(parts):
        low, high = lowest[part], highest[part]
        for row in range(len(acting)):  # without branches, since in turns they would be mispredicted
            action = actions[row * parts + part]
            is_allowed = (action >= low) & (action <= high)
            if len(legal):
                is_allowed &= legal[row, start + (np.int64(action) - np.int64(low)) * is_allowed]
            are_valid &= is_allowed | (not acting[row])
        if len(legal):
            start += np.int64(high) - np.int64(low) + 1
    return are_valid
