"""An observation builder for RailEnv, which has Numba write the flat trees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.sources.flatland.kernels import DONE, MOVING, Network, build_trees, predict
from gymbal.sources.flatland.trees import split_trees, tree_space, tree_widths


class TreeBuilder:
    """A builder that gives what `flatten_trees` makes of the nodes of `TreeObsForRailEnv`.

    The library predicts shortest paths, but never finds a conflict on them: it seeks a list among numbers.
    So that number is always inf here too, unless `predicted_steps` says how far to look for one.
    """

    def __init__(self, depth: int, predicted_steps: int | None = None) -> None:
        self._space, self._widths = tree_space(depth), tree_widths(depth)
        self._times = 0 if predicted_steps is None else predicted_steps + 1
        self.env: Any = None

    def get_observation_space(self, handle: int = 0) -> spaces.Dict:
        return self._space

    def set_env(self, env: Any) -> None:
        """Before 4.3, Flatland gives itself here and not to `reset`."""
        self.env = env

    def reset(self, env: Any = None) -> None:
        self.env = env = env or self.env
        grid, agents = env.rail.grid, env.agents
        self._width = width = grid.shape[1]
        self._starts = [self._place(agent.initial_configuration) for agent in agents]
        targets = np.array([self._place(next(iter(agent.targets))) // 4 for agent in agents], np.int64)
        speeds = [agent.speed_counter.max_speed for agent in agents]
        self._network = Network(
            grid=grid.astype(np.int64).ravel(),
            strides=np.array([-width, 1, width, -1], np.int64),
            is_target=np.isin(np.arange(grid.size), targets),
            targets=targets,
            distances=np.ascontiguousarray(env.distance_map.get(), np.float64).reshape(len(agents), -1),
            paces=1 / np.array(speeds, np.float64),
            dwells=np.array([1 // speed for speed in speeds], np.int64),
        )

    def get_many(self, handles: Sequence[int]) -> dict[int, dict[str, Array]]:
        network, trains = self._network, self._trains()
        plans = np.empty((len(trains), self._times), np.int64)
        bookings = np.zeros((self._times, len(network.grid)), np.uint8)
        if self._times:
            predict(network, trains, plans, bookings)
        groups = {name: np.full((len(trains), width), -np.inf) for name, width in self._widths.items()}
        build_trees(network, trains, plans, bookings, *groups.values())
        trees = split_trees(groups)
        return {handle: trees[handle] for handle in handles}

    def _trains(self) -> Array:
        """`[trains, 4]`, in the kernels' order of columns."""
        numbers: list[float] = []
        for agent, start in zip(self.env.agents, self._starts, strict=True):
            if (state := int(agent.state)) < MOVING:
                place = start
            elif state == DONE:  # before 4.3, Flatland forgets which way the train came in
                place = self._place(getattr(agent, "target_configuration", None) or next(iter(agent.targets)))
            else:
                place = self._place(agent.current_configuration)
            countdown, speed = agent.malfunction_handler.malfunction_down_counter, agent.speed_counter.speed
            numbers += state, place, countdown, speed.numerator / speed.denominator
        return np.array(numbers, np.float64).reshape(-1, 4)

    def _place(self, configuration: Any) -> int:
        (row, column), heading = configuration
        return int(4 * (row * self._width + column) + heading)
