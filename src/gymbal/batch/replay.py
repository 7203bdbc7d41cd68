"""`ReplayInfo`: each world's seed and step, for the message of an error."""

from __future__ import annotations

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.branching import choose_worlds
from gymbal.arrays.masks import has_all
from gymbal.core.arguments import Seeds
from gymbal.core.errors import SimulatorError
from gymbal.core.world_state import WorldState


class ReplayInfo:
    """Each world's latest seed and its steps since then, which are what it takes to replay a fault."""

    __slots__ = ("_steps", "seeds", "ticks")

    def __init__(self, num_envs: int) -> None:
        self.seeds: list[int | None] = [None] * num_envs
        self.ticks = 0
        """The steps that all worlds took together. A world's count is this plus its entry in `_steps`."""
        self._steps = np.zeros(num_envs, np.int64)

    def seed(self, seeds: Seeds, where: Array) -> None:
        if seeds:
            given = {w: seed for w in np.flatnonzero(where).tolist() if (seed := seeds[w]) is not None}
            for world, seed in given.items():
                self.seeds[world] = seed
            self._steps[list(given)] = -self.ticks

    def count(self, moved: Array) -> None:
        """Count a step. `moved` is a mask of worlds, or of rows."""
        if 0 not in moved.tobytes():
            self.ticks += 1
        elif len(moved) == len(self._steps):
            self._steps += moved
        else:
            self._steps[moved.nonzero()[0] // (len(moved) // len(self._steps))] += 1

    def get_state(self) -> WorldState:
        return {"batch.seed": list(self.seeds), "batch.steps": self._steps + self.ticks}

    def set_state(self, state: WorldState, where: Array, seeds: Seeds) -> None:
        """Take the saved counts. A world that has a new seed is known by that."""
        saved, steps = state["batch.seed"], state["batch.steps"]
        if seeds is not None and None in seeds:
            saved = [old if new is None else new for old, new in zip(saved, seeds, strict=True)]
        elif seeds is not None:
            saved = seeds
        self.seeds = saved.copy() if has_all(where) else choose_worlds(where, list(saved), list(self.seeds))
        np.copyto(self._steps, steps - self.ticks, where=where)

    def label(self, error: SimulatorError, is_step: bool) -> SimulatorError:
        """Add the world's seed and steps to `error`, unless a batch further in has."""
        if error.steps is None and 0 <= error.world < len(self._steps):  # a user's Env may name any world
            error.seed = self.seeds[error.world]
            error.steps = self.ticks + int(self._steps[error.world])
            when = f"at step {error.steps + 1}" if is_step else f"after {error.steps} steps"
            error._moment = f"{when}, unseeded" if error.seed is None else f"{when} from seed {error.seed}"
        return error
