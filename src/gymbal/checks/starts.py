"""What an episode's first observation looks like, and what an ordinary move does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.checks.copies import Copy, Frame
from gymbal.checks.play import SEEDS, Episode, episodes, play

StartTest: TypeAlias = Callable[[Frame], bool]
"""A function that tells whether a frame looks like the start of an episode."""

RESETS = 48


class Range:
    """The box around some vectors, a tenth wider on each side."""

    def __init__(self, vectors: Sequence[Array]) -> None:
        low, high = np.min(vectors, axis=0), np.max(vectors, axis=0)
        margin = (high - low) / 10 + 1e-6 * np.maximum(abs(low), abs(high))
        self._low, self._high = low - margin, high + margin

    def exceeded_by(self, vector: Array) -> Array:
        return np.asarray((vector < self._low) | (self._high < vector))


class Starts:
    """The first observations of a series of resets. A simulator's own restarts draw these very starts."""

    def __init__(self, copy: Copy, agent: int = 0) -> None:
        steps = len(copy.spec.agents) if copy.spec.turn_based else 0  # until each has had a turn
        runs = [play(copy, None if index else SEEDS[0], steps, index) for index in range(RESETS)]
        firsts = [episode[0] for run in runs for episode in episodes(run, agent)]
        self._digests = {frame.digests for frame in firsts}
        self._range = Range([frame.features for frame in firsts]) if firsts else None

    def include(self, frame: Frame) -> bool:
        """Whether the observation equals one of the starts."""
        return frame.digests in self._digests

    def surround(self, frame: Frame) -> bool:
        """Whether the observation lies within the range of the starts."""
        return self._range is not None and not self.exceeded_by(frame).any()

    def exceeded_by(self, frame: Frame) -> Array:
        """A mask of the frame's numbers that no start is near."""
        assert self._range is not None
        return self._range.exceeded_by(frame.features)


def share(is_start: StartTest, frames: Iterable[Frame]) -> float:
    """The share of `frames` that look like a start."""
    return float(np.mean([is_start(frame) for frame in frames]))


def often_jump(pairs: Sequence[Sequence[Frame]], played: Iterable[Episode]) -> bool:
    """Whether several of these moves are unlike any within the episodes."""
    moves = [b.features - a.features for episode in played for a, b in pairwise(episode) if not b.is_last]
    if not moves:
        return False
    usual = Range(moves)
    jumps = sum(bool(usual.exceeded_by(b.features - a.features).any()) for a, b in pairs)
    return jumps >= max(2, len(pairs) / 10)
