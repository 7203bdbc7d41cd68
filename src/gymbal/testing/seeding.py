"""The rules of seeding, for the worlds that prove to be random."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gymbal._policy import random_policy
from gymbal.arrays.tree import map_tree
from gymbal.batch.actions import split_mask
from gymbal.batch.layout import Layout
from gymbal.checks.compare import fingerprint
from gymbal.core.env import Env
from gymbal.testing.compare import require

_OPENING_STEPS = 4
_ROUNDS_TO_SEE_CHANCE = 6
# Worlds that draw from few outcomes agree now and then. It takes this many rounds to rule that out.
_ROUNDS_TO_BE_SURE = 60


def check_seeding(env: Env, seed: int) -> None:
    """Each round plays a seeded opening, then an unseeded one. It stops once nothing looks wrong."""
    seeded: list[list[bytes]] = []
    unseeded: list[list[bytes]] = []
    for count in range(_ROUNDS_TO_BE_SURE):
        seeded.append(_opening(env, seed + count))
        unseeded.append(_opening(env, None))
        if count + 1 >= _ROUNDS_TO_SEE_CHANCE and not (faults := _faults(seeded, unseeded)):
            return
    # A world may also vary with its history. It is the seed only if a replay in another order agrees.
    again = [_opening(env, seed + count) for count in reversed(range(_ROUNDS_TO_BE_SURE))][::-1]
    for world, rule in faults:
        openings = [each[world] for each in seeded]
        is_varied = max(Counter(openings).values()) <= 0.7 * len(openings)
        require(not is_varied or openings != [each[world] for each in again], f"{rule} (world {world})")


def _faults(seeded: Sequence[list[bytes]], unseeded: Sequence[list[bytes]]) -> list[tuple[int, str]]:
    """The worlds that vary and seem to break a rule so far, each with that rule."""
    faults, others = [], set()
    worlds = zip(zip(*seeded, strict=True), zip(*unseeded, strict=True), strict=True)
    for world, (firsts, seconds) in enumerate(worlds):
        if len(set(firsts)) > 1:
            if firsts in others:
                faults.append((world, "each world gets a seed of its own"))
            if seconds == firsts or len(set(seconds)) == 1:
                faults.append((world, "a world keeps its random stream across an unseeded reset"))
            others.add(firsts)
    return faults


def _opening(env: Env, seed: int | None) -> list[bytes]:
    """What each world shows at the start of an episode. All get the same actions, every time."""
    spec, layout = env.spec, Layout("observation", env.spec.observation_space)
    policy, agents = random_policy(spec, 0), len(spec.agents)
    like_world_0 = np.arange(spec.rows) % agents
    steps = [env.reset(seed=seed)]
    while len(steps) <= _OPENING_STEPS and not (step := steps[-1]).world_done.all():
        if step.legal is None:
            actions = map_tree(lambda leaf: leaf[like_world_0], policy(step))
        else:
            (leaf,) = Layout("action", spec.action_space).leaves
            choices = np.array([mask.argmax(axis=1) for mask in split_mask(leaf.space, step.legal)])
            actions = choices.T.reshape(spec.rows, *leaf.shape) + leaf.space.start
        steps.append(env.step(actions))
    openings = [b""] * spec.num_envs
    for step in steps:
        arrays = (step.raw_reward, step.terminated, step.acting, *layout.flatten(step.observation))
        for row in np.flatnonzero(step.valid):
            openings[row // agents] += b"".join(fingerprint(array[row]) for array in arrays)
    return openings
