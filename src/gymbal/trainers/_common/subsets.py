"""For learners that number their envs, and step or reset any subset of them."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import Seed, check_where, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.step import Info, Step
from gymbal.core.wrapper import Wrapper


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

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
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
