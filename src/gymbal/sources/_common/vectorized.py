"""The base of the Envs over a NumPy simulator that steps many worlds in one call."""

from __future__ import annotations

import secrets
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.base import BatchEnv
from gymbal.batch.layout import Leaf
from gymbal.batch.results import REWARD, TERMINATED, TRUNCATED, flatten_observation, stack
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.errors import SimulatorError
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState
from gymbal.sources._common.rows import Rows
from gymbal.transforms.spaces import nearest_zero


class BatchResult(NamedTuple):
    """What a step of a batched simulator gave, in new arrays with an entry for each world."""

    observation: list[Array]
    reward: Array
    ends: Array
    """`[2, worlds]`: terminated and truncated."""
    info: Info


class VectorizedEnv(BatchEnv):
    """A batch over one simulator of many worlds, each with one row."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._rows, self._all = Rows(spec), np.arange(spec.num_envs)
        self._idle_action = [nearest_zero(leaf.space) for leaf in self.check_actions.layout.leaves]
        """For a world that must be sent an action although its caller gave none."""
        self._next_seeds: dict[int, int] = {}
        """The seeds that a restore has left for these worlds' next resets."""

    @abstractmethod
    def _step_batch(self, actions: list[Array], moving: Array) -> BatchResult:
        """Step the worlds in `moving`. Info may have only their rows, and no other row is read."""

    @abstractmethod
    def _reset_batch(self, seeds: Seeds, where: Array, options: ResetOptions) -> Info:
        """Restart the worlds in `where`, and give their observations to `self._rows.put_batch`."""

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        if self._next_seeds:
            left = {world: self._next_seeds.pop(world, None) for world in np.flatnonzero(where).tolist()}
            seeds = [left.get(w) if x is None else x for w, x in enumerate(seeds or [None] * len(where))]
        if seeds:
            read = [seed if chosen else None for seed, chosen in zip(seeds, where, strict=True)]
            seeds = read if any(seed is not None for seed in read) else None
        info = self._reset_batch(seeds, where, options) if has_any(where) else {}
        return self._rows.build_step(where.copy(), info)

    def _step(self, actions: list[Array], where: Array) -> Step:
        rows = self._rows
        moving = where & rows.live
        if has_all(moving):
            leaves, reward, ends, info = self._step_batch(actions, moving)
            rows.put_batch(slice(None), leaves)
            return rows.build_step(moving, info, (reward, ends), None, self.observations.build(leaves))
        leaves, reward, ends, info = self._step_batch(actions, moving) if has_any(moving) else self._zeros()
        rows.put_batch(moving, [leaf[moving] for leaf in leaves])
        if not self.spec.can_pause:
            rows.live &= where
        return rows.build_step(moving, info, (np.where(moving, reward, np.float32(0)), ends & moving))

    def _step_and_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None] | None:
        if seeds or options:  # the reset may refuse these, and then the step would be lost
            return None
        step = self._step(actions, self._everyone)
        return step, self._reset(None, step.world_done, None) if has_any(step.world_done) else None

    def _seed_next_resets(self, state: WorldState, where: Array, seeds: Seeds) -> None:
        """Restore worlds whose generators cannot be read, so that they do not repeat their first episodes.

        Each gets a seed that follows from its latest one and its steps since then.
        """
        for world in np.flatnonzero(where).tolist():
            given, latest = seeds[world] if seeds else None, state["batch.seed"][world]
            entropy = [secrets.randbits(64) if latest is None else latest, int(state["batch.steps"][world])]
            derived = int(np.random.SeedSequence(entropy, spawn_key=(2,)).generate_state(1)[0]) >> 1
            self._next_seeds[world] = derived if given is None else given

    def _zeros(self) -> BatchResult:
        worlds = len(self._all)
        reward, ends = np.zeros(worlds, np.float32), np.zeros((2, worlds), bool)
        return BatchResult(self.observations.zeros(worlds), reward, ends, {})

    def _validate_observation(self, observation: Any, worlds: Array, is_fresh: bool = False) -> list[Array]:
        """The checked leaves, as copies. With `is_fresh`, the simulator never reuses an array."""
        arrays = flatten_observation(self.observations, observation)
        pairs = zip(self.observations.leaves, arrays, strict=True)
        return [_validate(leaf, array, worlds, is_fresh) for leaf, array in pairs]


def validate_outcome(reward: Any, terminated: Any, truncated: Any, worlds: Array) -> tuple[Array, Array]:
    """The checked reward, and the two flags as `[2, worlds]`, in new arrays."""
    ends = [_validate(TERMINATED, terminated, worlds, True), _validate(TRUNCATED, truncated, worlds, True)]
    return _validate(REWARD, reward, worlds, False), np.array(ends)


def with_masks(info: Info, rows: int) -> Info:
    """An info whose columns have every row, with their presence masks."""
    masked, present = Info(), np.frombuffer(b"\1" * rows, bool)
    for name, column in info.items():
        masked[name] = with_masks(column, rows) if isinstance(column, dict) else column
        masked[f"_{name}"] = present.copy()
    return masked


def _validate(leaf: Leaf, values: Any, worlds: Array, is_fresh: bool) -> Array:
    if type(values) is np.ndarray and values.shape == worlds.shape + leaf.shape:
        if is_fresh and values.dtype == leaf.dtype and leaf.dtype.kind != "f":
            return values  # no value can be wrong, and no copy is needed
        if leaf is REWARD and values.dtype.kind == "i":  # as ALE's, which can only be rounded
            return values.astype(leaf.dtype)
    if not isinstance(values, np.ndarray | list | tuple):
        raise SimulatorError(f"{leaf.key} is {type(values).__name__}, not a NumPy array")
    count = values.shape[:1] if isinstance(values, np.ndarray) else (len(values),)
    if count != worlds.shape:
        raise SimulatorError(f"{leaf.key} has {sum(count)} rows, not one for each of {len(worlds)} worlds")
    return stack(leaf, values, worlds)
