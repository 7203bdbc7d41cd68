"""Discrete action spaces, as learners see them."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array


class LegalDiscrete(spaces.Discrete):
    """It samples among `legal`, since checkers and random collectors pass no mask, and one binds."""

    legal: Array | None = None

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        if mask is None and probability is None and self.legal is not None and not self.legal.all():
            mask = self.legal.astype(np.int8)
        return super().sample(mask, probability)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "legal": None}  # a copy would keep one position's mask for ever


def from_zero(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """An action space as a learner sees it: policies ignore `start`, so the choices count from 0."""
    if start_of(space) is None:
        return space
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec)
    return spaces.Discrete(spaces.flatdim(space))


def start_of(space: spaces.Space[Any]) -> Any:
    """What to add to the actions of `from_zero(space)`, or None."""
    has_start = isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.count_nonzero(space.start)
    return space.start if has_start else None  # type: ignore[attr-defined]
