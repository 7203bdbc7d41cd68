"""Playing a copy with random actions that can be repeated, and comparing what it did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from types import SimpleNamespace
from typing import TypeAlias

import numpy as np

from gymbal._policy import random_policy
from gymbal.arrays.backend import Array
from gymbal.checks.copies import Copy, Run, Turn
from gymbal.checks.generators import Globals

Episode: TypeAlias = list[Turn]

SEEDS = range(0, 10**7, 100_003)
"""`if seed:` drops the first. They are far apart, since a vector env gives world `i` the seed `s + i`."""
BY_CHANCE = 1e-6
"""What is less likely than this is no accident."""


class Player:
    """Legal random actions. `styles` has a seed for each watched world, and one for all the others."""

    def __init__(self, copy: Copy, styles: int | Sequence[int]) -> None:
        self._copy, spec, agents = copy, copy.spec, len(copy.spec.agents)
        if isinstance(styles, int):
            styles = range(100 * styles, 100 * styles + copy.watched + 1)
        sizes = [*[1] * copy.watched, spec.num_envs - copy.watched]
        self._policies = [
            (
                slice(at * agents, (at + size) * agents),
                random_policy(replace(spec, num_envs=size, device=None), style),
            )
            for at, (size, style) in enumerate(zip(sizes, styles, strict=True))
            if size
        ]

    def move(self) -> None:
        """Restart the worlds that wait, and take one step."""
        copy = self._copy
        if copy.done.any():
            copy.restart(copy.done)
        copy.step(self._draw())

    def _draw(self) -> list[Array]:
        legal, flatten = self._copy.legal, self._copy.actions.flatten
        parts = [
            flatten(policy(SimpleNamespace(legal=None if legal is None else legal[rows])))
            for rows, policy in self._policies
        ]
        return [np.concatenate(leaf) for leaf in zip(*parts, strict=True)]


def play(
    copy: Copy,
    lent: Globals,
    seed: int | None,
    steps: int,
    styles: int | Sequence[int] = 0,
    meanwhile: Callable[[], object] = lambda: None,
) -> Run:
    """Reset all worlds and play, with `meanwhile` before each step."""
    lent.pin()
    copy.reset(seed)
    lent.watch("reset")
    player = Player(copy, styles)
    for _ in range(steps):
        meanwhile()
        player.move()
    lent.watch("step")
    return copy.run


def episodes(run: Run, agent: int) -> Iterator[Episode]:
    """The agent's in every watched world, finished or not."""
    for turns in run:
        episode: Episode = []
        for turn in (turn for turn in turns if turn.agent == agent):
            if turn.first and episode:
                yield episode
                episode = []
            episode.append(turn)
        if episode:
            yield episode


def difference(copy: Copy, one: Run, other: Run) -> str | None:
    """Where two runs first part, in words."""
    for ours, theirs in zip(one, other, strict=True):
        for a, b in zip_longest(ours, theirs):
            if a == b:
                continue
            what = "the episode's ending"
            if a and b and (a.agent, a.first, a.is_last) == (b.agent, b.first, b.is_last):
                leaves = zip(copy.observations.leaves, a.digests, b.digests, strict=True)
                keys = [leaf.key for leaf, x, y in leaves if x != y] + ["reward"] * (a.reward != b.reward)
                what = f"the {keys[0]}" if keys else what
            return f"{what} differs {'already at the reset' if (a or b).step == 0 else 'at a later step'}"
    return None


def chance_of_agreeing(outcomes: Sequence[Hashable]) -> float:
    """At most about this likely, an independent series of such outcomes equals this one."""
    return float((max(Counter(outcomes).values()) / len(outcomes)) ** len(outcomes))
