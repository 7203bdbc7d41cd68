"""Discrete and MultiDiscrete action spaces, and their masks, as learners see them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree


class _SamplesLegal(spaces.Space[Any]):
    """A space that samples among `legal`, since checkers and random collectors pass no mask."""

    legal: Array | None = None

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        if mask is None and probability is None and self.legal is not None and not self.legal.all():
            mask = gymnasium_mask(self, self.legal)
        return super().sample(mask, probability)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "legal": None}  # a copy would keep one position's mask for ever


class LegalDiscrete(_SamplesLegal, spaces.Discrete):
    """A Discrete whose samples are legal."""


class LegalMultiDiscrete(_SamplesLegal, spaces.MultiDiscrete):
    """A MultiDiscrete whose samples are legal."""


def legal_space(space: Any) -> LegalDiscrete | LegalMultiDiscrete:
    """A copy of a masked action space that samples among its attribute `legal`."""
    if isinstance(space, spaces.Discrete):
        return LegalDiscrete(space.n, start=space.start, dtype=space.dtype)
    return LegalMultiDiscrete(space.nvec, start=space.start, dtype=space.dtype)


def choice_counts(space: Any) -> Array:
    """The number of choices in each dimension. A Discrete's has the shape ()."""
    return np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)


def gymnasium_mask(space: spaces.Space[Any], legal: Array) -> Tree:
    """One row of `legal` as `space.sample` takes it: int8, and for a MultiDiscrete a tuple by dimension."""

    def nest(counts: Array, parts: Iterator[Array]) -> Tree:
        return tuple(nest(each, parts) for each in counts) if counts.ndim else next(parts)

    counts = choice_counts(space)
    return nest(counts, iter(np.split(legal.astype(np.int8), counts.cumsum()[:-1])))


def from_zero(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """An action space whose choices count from 0, since policies ignore `start`."""
    if start_of(space) is None:
        return space
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec)
    return spaces.Discrete(spaces.flatdim(space))


def start_of(space: spaces.Space[Any]) -> Any:
    """The offset to add to the actions of `from_zero(space)`. Returns None if there is none."""
    has_start = isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and np.count_nonzero(space.start)
    return space.start if has_start else None  # type: ignore[attr-defined]
