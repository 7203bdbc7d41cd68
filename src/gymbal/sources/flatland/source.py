"""Flatland's RailEnv, and `flatland:sparse`."""

from __future__ import annotations

import copy
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.core.arguments import check_int
from gymbal.core.errors import SimulatorError, UsageError, import_extra, require_known, unknown
from gymbal.sources._common.game import Game
from gymbal.sources._common.options import Options
from gymbal.sources.flatland.trees import flatten_trees, split_trees, tree_space

_ACTIONS = 5
_PREDICTED_STEPS = 30
_MALFUNCTION_STEPS = 20, 50


def find(name: str, kwargs: Mapping[str, Any]) -> Callable[[], Any]:
    if name != "sparse":
        raise unknown("id", f"flatland:{name}", ["flatland:sparse"])
    require_known("argument of flatland:sparse", kwargs, inspect.signature(_sparse).parameters)
    return partial(_sparse, **kwargs)


def adapt(simulator: Any, options: Options) -> Game:
    return _Railway(simulator)


def _sparse(
    size: int = 30,
    trains: int = 5,
    cities: int = 2,
    depth: int = 2,
    malfunction_rate: float = 0,
    tree: str = "compiled",
    conflicts: bool = False,
) -> Any:
    import_extra("flatland", "flatland", "flatland-rl")
    from flatland.envs import line_generators, malfunction_generators, rail_generators
    from flatland.envs.rail_env import RailEnv

    if not (isinstance(malfunction_rate, Real) and 0 <= float(malfunction_rate) < np.inf):
        raise UsageError(f"malfunction_rate must be a number of at least 0, not {malfunction_rate!r}")
    faults = malfunction_generators.MalfunctionParameters(malfunction_rate, *_MALFUNCTION_STEPS)
    malfunctions = malfunction_generators.ParamMalfunctionGen(faults) if malfunction_rate else None
    return RailEnv(
        check_int("size", size, 1),
        size,
        rail_generator=rail_generators.sparse_rail_generator(max_num_cities=check_int("cities", cities, 2)),
        line_generator=line_generators.sparse_line_generator(),
        number_of_agents=check_int("trains", trains, 1),
        obs_builder_object=_builder(tree, check_int("depth", depth, 1), conflicts),
        malfunction_generator=malfunctions,
    )


def _builder(tree: object, depth: int, conflicts: object) -> Any:
    if not isinstance(tree, str) or tree not in ("compiled", "library"):
        raise UsageError(f"tree must be 'compiled' or 'library', not {tree!r}")
    if not isinstance(conflicts, bool | np.bool_):
        raise UsageError(f"conflicts must be True or False, not {conflicts!r}")
    if tree == "compiled":
        from gymbal.sources.flatland.builder import TreeBuilder

        return TreeBuilder(depth, _PREDICTED_STEPS if conflicts else None)
    if conflicts:
        raise UsageError("the library's tree never finds a conflict: conflicts=True needs tree='compiled'")
    from flatland.envs import observations, predictions

    return observations.TreeObsForRailEnv(
        depth, predictions.ShortestPathPredictorForRailEnv(_PREDICTED_STEPS)
    )


class _Railway(Game):
    """The adapter of a RailEnv. It may pay a train after its arrival, so last steps wait for the end."""

    unsaved = (*Game.unsaved, "_renderer")

    def __init__(self, env: Any) -> None:
        from flatland.envs.observations import TreeObsForRailEnv
        from flatland.envs.step_utils.states import TrainState

        builder, trains = env.obs_builder, range(env.number_of_agents or len(env.agents))
        self._depth, self._arrived = None, TrainState.DONE
        if hasattr(builder, "get_observation_space"):
            own_spaces = [builder.get_observation_space(train) for train in trains]
        elif isinstance(builder, TreeObsForRailEnv):
            self._depth, own_spaces = builder.max_depth, [tree_space(builder.max_depth)] * len(trains)
        else:
            raise UsageError(
                f"{type(builder).__name__} has no space: give RailEnv a TreeObsForRailEnv as its "
                "obs_builder_object, or a builder with get_observation_space"
            )
        names = {train: f"train_{train}" for train in trains}
        super().__init__(
            env, names, own_spaces, [spaces.Discrete(_ACTIONS)] * len(trains), hold_departed=True
        )
        self._random, self._renderer = random.Random().getstate(), None

    def close(self) -> None:
        """A RailEnv holds nothing open."""

    def after_restore(self) -> None:
        if self._renderer is not None:
            self._renderer.reset()

    def reseed_world(self, seed: int) -> None:
        super().reseed_world(seed)
        self._random = random.Random(seed).getstate()

    def render(self) -> Any:
        from flatland.utils.rendertools import RenderTool

        renderer = self._renderer = self._renderer or RenderTool(self.env, gl="PILSVG")
        with self._own_random():
            return renderer.render_env(show=False, show_observations=False, return_image=True)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> None:
        env = self.env
        if getattr(env.obs_builder, "env", None) not in (None, env):  # it would describe another world
            env.obs_builder = builder = copy.copy(env.obs_builder)
            builder.predictor = copy.copy(getattr(builder, "predictor", None))
        if seed is not None and hasattr(faults := env.malfunction_generator, "_cached_rand"):
            # It draws all its numbers once, and would keep them whatever the seed.
            faults._cached_rand, faults._cached_broken, faults._rand_idx = None, None, 0
        with self._own_random():
            observations, info = env.reset(**options or {}, random_seed=seed)
        if len(env.agents) != len(self.spec.agents):
            raise SimulatorError(
                f"it has {len(env.agents)} trains, not its {len(self.spec.agents)} number_of_agents"
            )
        if self._renderer is not None:
            self._renderer.reset()
        self._emit_all(range(len(env.agents)), observations, info, False)

    def _step(self, actions: dict[Any, Any]) -> None:
        moves = {train: int(action) for train, action in actions.items()}
        with self._own_random():
            observations, rewards, dones, info = self.env.step(moves)
        self.add_rewards(rewards)
        self._emit_all(list(actions), observations, info, dones["__all__"])

    def _emit_all(self, trains: Sequence[int], observations: Any, info: Any, is_over: bool) -> None:
        trees = [observations[train] for train in trains]
        if self._depth is not None:
            trees = split_trees(flatten_trees(trees, self._depth))
        asked, countdowns, speeds = info["action_required"], info["malfunction"], info["speed"]
        for train, observation in zip(trains, trees, strict=True):
            state = info["state"][train]
            has_arrived = state == self._arrived
            facts = {
                "action_required": bool(asked[train]),
                "malfunction": countdowns[train],
                "speed": float(speeds[train]),
                "state": int(state),
                "success": has_arrived,
            }
            self.emit(train, observation, has_arrived, is_over and not has_arrived, info=facts)

    @contextmanager
    def _own_random(self) -> Iterator[None]:
        """Put this world's state in Python's global generator, which Flatland seeds and draws from."""
        theirs = random.getstate()
        random.setstate(self._random)
        try:
            yield
        finally:
            self._random = random.getstate()
            random.setstate(theirs)
