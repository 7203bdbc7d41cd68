"""For learners that number their envs, and step or reset any subset of them."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gymbal.core.arguments import Seed, check_where, world_seeds
from gymbal.core.env import Env, Wrapper
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.masks import has_all, has_any
from gymbal.core.nest import Layout, Leaf
from gymbal.core.records import Array, Info, Nest, Step


class Subsets(Wrapper):
    """Refuses the subsets that the simulator would not serve exactly. `way_out` is for a subset step."""

    def __init__(self, env: Env, way_out: str) -> None:
        super().__init__(env)
        self._way_out = way_out
        self._is_live = np.zeros(env.spec.num_envs, bool)

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        seeds = world_seeds(seed, len(chosen))
        is_seeded = any(chosen[world] for world, each in enumerate(seeds or ()) if each is not None)
        if is_seeded and not (self.spec.can_reseed or has_all(chosen)):
            raise UsageError("these worlds cannot be seeded one by one: seed a reset of all of them")
        step = reset_worlds(self.env, seeds, chosen, options)
        self._is_live = (self._is_live | chosen) & ~step.world_done
        return step

    def step(self, actions: Nest, *, where: ArrayLike | None = None) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        if has_any(idle := chosen & ~self._is_live):
            raise UsageError(f"world {idle.argmax()} has no open episode: reset it before you step it")
        if not self.spec.can_pause and has_any(left := self._is_live & ~chosen):
            raise UsageError(
                f"world {left.argmax()} is left out of this step, but the simulator cannot pause: "
                f"{self._way_out}"
            )
        step = self.env.step(actions, where=where)
        self._is_live &= ~step.world_done
        return step


def reset_worlds(env: Env, seeds: Sequence[int | None] | None, where: Array, options: Info | None) -> Step:
    """A learner turns its seed `s` into `s + i`. A vector env whose worlds share one generator gets `s`."""
    try:
        return env.reset(seed=seeds, where=where, options=options or None)
    except SimulatorError as error:
        first = seeds[0] if seeds else None
        is_one_seed = first is not None and list(seeds or ()) == list(range(first, first + len(where)))
        if not (is_one_seed and "one int for all" in error.problem):
            raise
    return env.reset(seed=first, where=where, options=options or None)


def check_ids(ids: Any, count: int) -> Array:
    """One number, several or None for all of the `count` envs, as an array."""
    if ids is None:
        return np.arange(count)
    array = np.atleast_1d(ids)
    is_list = array.ndim == 1 and array.size and array.dtype.kind in "iu"
    if not is_list or array.min() < 0 or array.max() >= count or len(set(array.tolist())) < len(array):
        raise UsageError(f"env ids must be different numbers from 0 to {count - 1}, not {reprlib.repr(ids)}")
    return array


def whole_worlds(ids: Array, num_envs: int, width: int, way_out: str) -> Array:
    """The `where` of these envs, if each world is `width` envs."""
    counts = np.bincount(ids // width, minlength=num_envs)
    if has_any(split := counts % width != 0):
        raise UsageError(
            f"the {width} agents of world {split.argmax()} move together, but only some are chosen: {way_out}"
        )
    return counts > 0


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


def spread_actions(layout: Layout, actions: Any, at: Array, rows: int) -> Nest:
    """The actions of a batch of `rows`, from one of `from_zero`'s for each of the rows `at`."""
    try:
        columns = [
            np.asarray(actions if layout.is_flat else [leaf.pick(action) for action in actions])
            for leaf in layout.leaves
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"the actions do not fit {layout.space}: {error}") from error
    spread = layout.build([_spread(*pair, at, rows) for pair in zip(layout.leaves, columns, strict=True)])
    start = start_of(layout.space)
    return spread if start is None else spread + start


def _spread(leaf: Leaf, column: Array, at: Array, rows: int) -> Array:
    if column.shape[:1] != at.shape:
        raise UsageError(f"{len(at)} envs need one {leaf.key} each, but the shape is {column.shape}")
    # Learners disagree on whether one number has the shape () or (1,).
    if [n for n in column.shape[1:] if n != 1] != [n for n in leaf.shape if n != 1]:
        raise UsageError(f"{leaf.key} has shape {column.shape[1:]}, but its space says {leaf.shape}")
    spread = np.zeros((rows, *leaf.shape), column.dtype)
    spread[at] = column.reshape(len(at), *leaf.shape)
    return spread


def split_nest(nest: Nest) -> list[Any]:
    """One nest for each row. Its arrays are views."""
    if isinstance(nest, dict):
        return [
            dict(zip(nest, row, strict=True)) for row in zip(*map(split_nest, nest.values()), strict=True)
        ]
    return list(zip(*map(split_nest, nest), strict=True) if isinstance(nest, tuple) else nest)
