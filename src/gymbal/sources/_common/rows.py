"""What a source keeps of each row between calls, and the Steps that it builds from that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.masks import has_any
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.batch.results import SCALARS, require_no_extra_parts, require_no_nan, stack
from gymbal.core.errors import SimulatorError
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState


class Rows:
    """The latest observation of each row, and which worlds are in an episode."""

    def __init__(self, spec: Spec) -> None:
        self._layout = layout = Layout("observation", spec.observation_space)
        self.latest = layout.zeros(spec.rows)
        self.live = np.zeros(spec.num_envs, bool)
        self._no_flags = np.zeros((3, spec.rows), bool)
        self._agents = len(spec.agents)
        self._world_of_row = np.arange(spec.rows) // self._agents
        # The dict has the values, by row, that wait to be cast and checked together.
        self._leaves = [(*pair, dict[int, Any]()) for pair in zip(layout.leaves, self.latest, strict=True)]

    def put(self, row: int, observation: Tree) -> None:
        """Copy an observation now, since the next world may write into the same array. `check` must follow.

        An error names world 0, and the caller adds the number.
        """
        for leaf, latest, uncast in self._leaves:
            try:
                value = leaf.pick(observation) if leaf.path else observation
            except LookupError as error:
                raise SimulatorError(str(error)) from None
            if leaf.is_text:
                latest[row] = value if type(value) is str else stack(leaf, [value], [0])[0]
            elif type(value) is not np.ndarray:
                uncast[row] = value if type(value) in SCALARS else stack(leaf, [value], [0])[0]
            elif value.dtype == leaf.dtype and value.shape == leaf.shape:
                latest[row] = value
            else:
                uncast[row] = value.copy()
        if self._layout.tuples:
            require_no_extra_parts(self._layout, observation)

    def check(self) -> None:
        """Check all that `put` has taken, or raise the SimulatorError of one world."""
        for leaf, latest, uncast in self._leaves:
            if uncast:
                rows = np.fromiter(uncast, np.intp, len(uncast))
                latest[rows] = stack(leaf, list(uncast.values()), self._world_of_row[rows])
                uncast.clear()
            require_no_nan(leaf, latest, self._world_of_row)

    def discard(self, world: int) -> None:
        """End a world that has failed, and drop its observations, which may be bad."""
        self.live[world] = False
        for leaf, latest, uncast in self._leaves:
            for row in range(world * self._agents, (world + 1) * self._agents):
                latest[row] = "" if leaf.is_text else 0
                uncast.pop(row, None)

    def put_batch(self, rows: Array | slice, leaves: Sequence[Array]) -> None:
        """Keep observations that have been checked. `leaves` have an entry for each of `rows`."""
        for latest, leaf in zip(self.latest, leaves, strict=True):
            latest[rows] = leaf

    def get_state(self) -> WorldState:
        """Copies of `live` and of the latest observations, for a snapshot."""
        return {name: array.copy() for name, array in self._state_arrays().items()}

    def set_state(self, state: WorldState, where: Array) -> None:
        copy_worlds(self._state_arrays(), state, where)

    def _state_arrays(self) -> dict[str, Array]:
        return {"live": self.live} | {f"latest.{n}": leaf for n, leaf in enumerate(self.latest)}

    def observation(self) -> Tree:
        """A copy of the latest observations."""
        return self._layout.build_copy(self.latest)

    def build_step(
        self,
        valid: Array,
        info: Info,
        outcome: tuple[Array, Array] | None = None,
        legal: Array | None = None,
        observation: Tree = None,
    ) -> Step:
        """The Step of worlds with one row each, of which those in `valid` have just moved.

        `outcome` is the reward, and terminated and truncated as `[2, rows]`. Without it, they were reset.
        `observation` may be a copy of the latest ones that the caller has already.
        """
        live, flags = self.live, self._no_flags.copy()
        step = object.__new__(Step)  # keyword arguments would triple its cost
        if outcome is None:
            live |= valid
            reward, ends, step.first = np.zeros(len(valid), np.float32), flags, valid.copy()
        else:
            (reward, ends), step.first = outcome, flags[0]
            if has_any(ends):
                live &= ~(ends[0] | ends[1])
        step.observation = self._layout.build_copy(self.latest) if observation is None else observation
        step.reward = step.raw_reward = reward
        step.valid, step.terminated, step.truncated, step.crashed = valid, ends[0], ends[1], flags[2]
        step.acting, step.world_done, step.legal, step.info = live.copy(), ~live, legal, info
        return step


def copy_worlds(arrays: Mapping[str, Array], state: WorldState, where: Array) -> None:
    """Copy the worlds in `where` from `state` into the `arrays` of its names, which go by world or by row."""
    for name, array in arrays.items():
        chosen = where.repeat(len(array) // len(where))
        array[chosen] = np.asarray(state[name])[chosen]
