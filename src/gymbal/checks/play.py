"""Runs of a copy under random actions that can be repeated, and their comparison."""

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
from gymbal.checks.copies import Copy, Frame, Run

Episode: TypeAlias = list[Frame]

SEEDS = range(0, 10**7, 100_003)
"""Seeds from 0, which `if seed:` drops. They are far apart, since a vector env gives world `i` `s + i`."""
BY_CHANCE = 1e-6
"""What is less likely than this is no accident."""


class RandomPlayer:
    """A source of legal random actions, with a seed for each watched world and one for all the others."""

    def __init__(self, copy: Copy, action_seeds: int | Sequence[int]) -> None:
        self._copy, spec, agents = copy, copy.spec, len(copy.spec.agents)
        if isinstance(action_seeds, int):
            action_seeds = range(100 * action_seeds, 100 * action_seeds + copy.watched + 1)
        sizes = [*[1] * copy.watched, spec.num_envs - copy.watched]
        self._policies = []
        for world, (size, seed) in enumerate(zip(sizes, action_seeds, strict=True)):
            if size:
                policy = random_policy(replace(spec, num_envs=size, device=None), seed)
                self._policies.append((slice(world * agents, (world + size) * agents), policy))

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
    seed: int | None,
    steps: int,
    action_seeds: int | Sequence[int] = 0,
    meanwhile: Callable[[], object] = lambda: None,
    is_due: Callable[[], bool] = lambda: False,
) -> Run:
    """Reset all worlds and play, with `meanwhile` before each step. `is_due` may end it after any step."""
    copy.generators.pin()
    copy.reset(seed)
    copy.generators.watch("reset")
    player = RandomPlayer(copy, action_seeds)
    for taken in range(steps):
        if taken and is_due():
            break
        meanwhile()
        player.move()
    copy.generators.watch("step")
    return copy.run


def episodes(run: Run, agent: int) -> Iterator[Episode]:
    """The agent's episodes in every watched world, finished or not."""
    for frames in run:
        episode: Episode = []
        for frame in (frame for frame in frames if frame.agent == agent):
            if frame.first and episode:
                yield episode
                episode = []
            episode.append(frame)
        if episode:
            yield episode


def difference(copy: Copy, one: Run, other: Run) -> str | None:
    """The first difference between two runs, in words."""
    for ours, theirs in zip(one, other, strict=True):
        for a, b in zip_longest(ours, theirs):
            if a == b:
                continue
            what = "the episode's ending"
            if a and b and (a.agent, a.first, a.is_last) == (b.agent, b.first, b.is_last):
                leaves = zip(copy.observations.leaves, a.digests, b.digests, strict=True)
                what = "the reward" if a.reward != b.reward else what
                what = next((f"the {leaf.key}" for leaf, x, y in leaves if x != y), what)
            return f"{what} differs {'already at the reset' if (a or b).step == 0 else 'at a later step'}"
    return None


def chance_of_agreeing(outcomes: Sequence[Hashable]) -> float:
    """A rough upper bound on the chance that an independent series of such outcomes equals this one."""
    return float((max(Counter(outcomes).values()) / len(outcomes)) ** len(outcomes))
