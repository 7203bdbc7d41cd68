"""Steps and resets of some envs, for learners that number them."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import ResetOptions, Seed, Seeds, check_where, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper


class Subsets(Wrapper):
    """A wrapper that refuses to step or reset only some worlds, where the simulator cannot do so exactly.

    `way_out` is the advice in the error for such a step.
    """

    def __init__(self, env: Env, way_out: str) -> None:
        super().__init__(env)
        self._way_out = way_out
        self._is_live = np.zeros(env.spec.num_envs, bool)

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        require_seedable(self.spec, world_seeds(seed, len(chosen)), chosen)
        step = self.env.reset(seed=seed, where=chosen, options=options or None)
        self._is_live = (self._is_live | chosen) & ~step.world_done
        return step

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        if has_any(idle := chosen & ~self._is_live):
            raise UsageError(f"world {idle.argmax()} has no open episode: reset it before you step it")
        require_pausable(self.spec, self._is_live & ~chosen, self._way_out)
        step = self.env.step(actions, where=where)
        self._is_live &= ~step.world_done
        return step

    def step_and_reset(self, actions: Tree, **arguments: Any) -> tuple[Step, Step | None]:
        call = self.env.step_and_reset if has_all(self._is_live) else super().step_and_reset
        return call(actions, **arguments)


def require_seedable(spec: Spec, seeds: Seeds, where: Array) -> None:
    """Refuse a reset that seeds some worlds, if they can be seeded only together."""
    is_seeded = any(where[world] for world, seed in enumerate(seeds or ()) if seed is not None)
    if is_seeded and not (spec.can_reseed or has_all(where)):
        raise UsageError("these worlds cannot be seeded one by one: after you give a seed, reset all of them")


def require_pausable(spec: Spec, left_out: Array, way_out: str) -> None:
    """Refuse a step that leaves out live worlds, if that would abandon them."""
    if not spec.can_pause and has_any(left_out):
        raise UsageError(
            f"world {left_out.argmax()} cannot be left out of a step, since it cannot pause: {way_out}"
        )


def check_ids(ids: Any, count: int) -> Array:
    """An array of env ids, from one number, several, or None for all of the `count` envs."""
    if ids is None:
        return np.arange(count)
    array = np.atleast_1d(ids)
    is_list = array.ndim == 1 and array.size and array.dtype.kind in "iu"
    if not is_list or array.min() < 0 or array.max() >= count or len(set(array.tolist())) < len(array):
        raise UsageError(f"env ids must be different numbers from 0 to {count - 1}, not {reprlib.repr(ids)}")
    return array


def whole_worlds(rows: ArrayLike, num_envs: int, width: int, subject: str, way_out: str = "") -> Array:
    """The `[num_envs]` mask of the worlds that the row numbers `rows` make up, `width` to a world.

    A choice of only some rows of a world is refused. `subject` names what made it.
    """
    counts = np.bincount(np.asarray(rows) // width, minlength=num_envs)
    if has_any(split := counts % width != 0):
        way_out = way_out or f"choose all {width} rows of a world, or none"
        raise UsageError(f"{subject} splits world {split.argmax()}, whose agents move together: {way_out}")
    return counts > 0
