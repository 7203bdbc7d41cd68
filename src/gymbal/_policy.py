"""Policies: functions from a Step or a Transition to actions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.arrays.tree import Tree, map_tree
from gymbal.batch.actions import integer_bounds, split_mask
from gymbal.batch.layout import Layout, Leaf
from gymbal.core.arguments import check_int
from gymbal.core.spec import Spec
from gymbal.core.step import Policy, Step, Transition


def random_policy(spec: Spec, seed: int | None = None) -> Policy:
    """A policy that draws uniformly from the legal actions, with a generator of its own.

    As in Gymnasium, an unbounded side of a Box is drawn from a normal or exponential distribution.
    """
    layout = Layout("action", spec.action_space)
    # The spawn key keeps this stream apart from that of a world with the same seed.
    entropy = None if seed is None else check_int("seed", seed, 0)
    rng = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=(1,)))
    samplers = [_sampler(leaf, (spec.rows, *leaf.shape), rng) for leaf in layout.leaves]

    def policy(step: Step | Transition) -> Tree:
        actions = draw(None if step.legal is None else to_numpy(step.legal))
        return actions if spec.device is None else map_tree(partial(to_device, device=spec.device), actions)

    def draw(legal: Array | None) -> Tree:
        if legal is None:
            return layout.build([sample() for sample in samplers])
        leaf = layout.leaves[0]
        parts = np.array([_draw_legal(mask, rng) for mask in split_mask(leaf.space, legal)])
        return (parts.T.reshape(len(legal), *leaf.shape) + leaf.space.start).astype(leaf.dtype)

    return policy


def _draw_legal(mask: Array, rng: np.random.Generator) -> Array:
    """The index of one true entry in each row of `mask`."""
    counts = mask.cumsum(axis=1)
    choices: Array = (counts > rng.random((len(counts), 1)) * counts[:, -1:]).argmax(axis=1)
    return choices


def _sampler(leaf: Leaf, shape: tuple[int, ...], rng: np.random.Generator) -> Callable[[], Array]:
    low, high = integer_bounds(leaf.space) or (leaf.space.low, leaf.space.high)
    if leaf.dtype.kind != "f":
        return lambda: rng.integers(low, high, shape, leaf.dtype, endpoint=True)
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    start, end = np.where(has_low, low, 0).astype(float), np.where(has_high, high, 0).astype(float)
    bounded = has_low & has_high

    def sample() -> Array:
        share = rng.random(shape)
        values = start * (1 - share) + end * share  # not start + width * share: the width can overflow
        if not bounded.all():
            tail = rng.exponential(size=shape)
            cases = [bounded, has_low, has_high]
            values = np.select(cases, [values, start + tail, end - tail], rng.normal(size=shape))
        drawn: Array = np.clip(values, low, high).astype(leaf.dtype)
        return drawn

    return sample
