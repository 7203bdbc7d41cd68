"""An Env that loops over simulators of one world and one agent."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info, batch_info
from gymbal.batch.layout import Leaf
from gymbal.batch.packed_info import batch_uniform_info
from gymbal.batch.results import REWARD, SCALARS, TERMINATED, TRUNCATED, require_parts, stack, stack_masks
from gymbal.batch.specs import join_specs
from gymbal.core.arguments import ResetOptions, Seeds, options_of
from gymbal.core.errors import SimulatorError
from gymbal.core.step import Step
from gymbal.sources._common.adapter import World
from gymbal.sources._common.serial_base import SerialBase, copy_info


class Serial(SerialBase[World]):
    """A batch of `World`s. `legal_key` names the mask in their info, and `start` numbers the first."""

    def __init__(
        self, worlds: list[World], legal_key: str | None, start: int, remake: Callable[[int], Any] | None
    ) -> None:
        spec = join_specs([world.spec for world in worlds], start)
        super().__init__(replace(spec, masked=legal_key is not None), worlds, remake)
        self._legal_key = legal_key
        self._masks = np.ones((len(worlds), spec.action_size), bool) if self.spec.masked else None
        if self._masks is not None:
            self._row_arrays = {"masks": self._masks}
        self._all = range(len(worlds))
        self._latest = [self._rows.latest[0][world, ...] for world in self._all]
        """A view of each world's latest observation, if that is one array."""

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        infos: dict[int, Info] = {}

        def move(worlds: Iterator[int]) -> None:
            for world in worlds:
                self.running[0] = world
                own_options = None if options is None else copy_containers(options_of(options, world))
                result = self._adapters[world].reset(seeds[world] if seeds else None, own_options)
                observation, info = require_parts(result, "observation", "info")
                self._rows.put(world, observation)
                if type(info) is not dict or info:
                    infos[world] = copy_info(info)

        def build_step(faults: Mapping[int, SimulatorError]) -> Step:
            valid = where.copy()
            for world in faults:
                valid[world] = False
                infos.pop(world, None)
            legal = None if self._masks is None else self._read_masks(infos, valid, ~valid)
            return self._rows.build_step(valid, self._batch_info(infos), legal=legal)

        return self._move_each(where.nonzero()[0].tolist(), "reset", move, build_step)

    def _step(self, actions: list[Array], where: Array) -> Step:
        valid, by_world = where & self._rows.live, list(self._actions_by_row(actions))
        rewards, ends = [0.0] * len(valid), np.zeros((2, len(valid)), bool)
        infos: dict[int, Info] = {}

        def move(worlds: Iterator[int]) -> None:
            # This loop is most of gymbal's cost for a Python simulator, so the usual case makes no call.
            running, adapters, latest = self.running, self._adapters, self._latest
            dtype, shape = latest[0].dtype, latest[0].shape if self.observations.is_flat else None
            for world in worlds:
                running[0] = world
                result = adapters[world].step(by_world[world])
                if type(result) is not tuple or len(result) != 5:
                    require_parts(result, "observation", "reward", "terminated", "truncated", "info")
                observation, reward, terminated, truncated, info = result
                if type(observation) is ndarray and observation.dtype is dtype and observation.shape == shape:
                    latest[world][...] = observation
                else:
                    self._rows.put(world, observation)
                rewards[world] = reward if type(reward) in SCALARS else stack(REWARD, [reward], [0])[0]
                if terminated is not False or truncated is not False:
                    ends[0, world] = _flag(TERMINATED, terminated)
                    ends[1, world] = _flag(TRUNCATED, truncated)
                if type(info) is not dict or info:
                    infos[world] = copy_info(info)

        def build_step(faults: Mapping[int, SimulatorError]) -> Step:
            for world in faults:
                valid[world], rewards[world], ends[:, world] = False, 0.0, False
                infos.pop(world, None)
            legal = None if self._masks is None else self._read_masks(infos, valid, ends[0] | ends[1])
            outcome = stack(REWARD, rewards, self._all), ends
            return self._rows.build_step(valid, self._batch_info(infos), outcome, legal)

        return self._move_each(valid.nonzero()[0].tolist(), "step", move, build_step)

    def _read_masks(self, infos: dict[int, Info], moved: Array, ended: Array) -> Array:
        """Take the masks of the worlds that have moved and not ended from their infos. Returns all masks."""
        assert self._masks is not None
        assert self._legal_key is not None
        self._masks[moved], acting = True, moved & ~ended
        key, masks = f"info[{self._legal_key!r}]", []
        for world in (worlds := acting.nonzero()[0].tolist()):
            if self._legal_key not in infos.get(world, ()):
                raise SimulatorError(f"{key} is missing", world)
            masks.append(infos[world][self._legal_key])
        if worlds:
            self._masks[acting] = stack_masks(self.spec.action_space, masks, worlds, key)
        return self._masks.copy()

    def _batch_info(self, infos: dict[int, Info]) -> Info:
        if not infos:
            return {}
        dicts = list(infos.values())
        uniform = batch_uniform_info(dicts) if len(dicts) == len(self._all) else None
        return uniform or batch_info(dicts, list(infos), len(self._all))


def _flag(leaf: Leaf, value: Any) -> Any:
    return value if type(value) is bool or type(value) is np.bool_ else stack(leaf, [value], [0])[0]
