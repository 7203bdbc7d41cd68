"""An Env that loops over simulators of one world and one agent."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.batch.packed_info import batch_uniform_info
from gymbal.batch.results import REWARD, SCALARS, TERMINATED, TRUNCATED, require_parts, stack, stack_masks
from gymbal.batch.specs import join_specs
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.errors import SimulatorError
from gymbal.core.info import batch_info
from gymbal.core.step import Info, Step
from gymbal.sources._common.adapter import World
from gymbal.sources._common.serial_base import SerialBase, copy_info

_BOOLS = bool, np.bool_


class Serial(SerialBase[World]):
    """A batch of `World`s. `legal_key` names the mask in their info, and `start` numbers the first."""

    def __init__(
        self, worlds: list[World], legal_key: str | None, start: int, remake: Callable[[int], Any] | None
    ) -> None:
        spec = join_specs([world.spec for world in worlds], start)
        super().__init__(replace(spec, masked=legal_key is not None), worlds, remake)
        self._legal_key = legal_key
        self._masks = np.ones((len(worlds), spec.action_size), bool) if self.spec.masked else None
        self._all = range(len(worlds))

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        infos: dict[int, Info] = {}

        def move(world: int) -> None:
            result = self._adapters[world].reset(seeds[world] if seeds else None, copy_containers(options))
            observation, info = require_parts(result, "observation", "info")
            self._rows.put(world, observation)
            if type(info) is not dict or info:
                infos[world] = _own_info(info)

        def build_step(faults: Mapping[int, SimulatorError]) -> Step:
            valid = where.copy()
            for world in faults:
                valid[world] = False
                infos.pop(world, None)
            legal = None if self._masks is None else self._read_masks(infos, valid, valid)
            return self._rows.build_step(valid, self._batch_info(infos), None, legal)

        return self._move_each(where.nonzero()[0].tolist(), "reset", move, build_step)

    def _step(self, actions: list[Array], where: Array) -> Step:
        adapters, put, by_world = self._adapters, self._rows.put, self._actions_by_row(actions)
        valid, infos = where & self._rows.live, dict[int, Info]()
        rewards, ends = [0.0] * len(valid), np.zeros((2, len(valid)), bool)

        def move(world: int) -> None:
            result = adapters[world].step(by_world[world])
            if type(result) is not tuple or len(result) != 5:
                require_parts(result, "observation", "reward", "terminated", "truncated", "info")
            observation, reward, terminated, truncated, info = result
            put(world, observation)
            rewards[world] = reward if type(reward) in SCALARS else stack(REWARD, [reward], [0])[0]
            if type(terminated) not in _BOOLS or type(truncated) not in _BOOLS:
                terminated = stack(TERMINATED, [terminated], [0])[0]
                truncated = stack(TRUNCATED, [truncated], [0])[0]
            if terminated or truncated:
                ends[0, world], ends[1, world] = terminated, truncated
            if type(info) is not dict or info:
                infos[world] = _own_info(info)

        def build_step(faults: Mapping[int, SimulatorError]) -> Step:
            for world in faults:
                valid[world], rewards[world], ends[:, world] = False, 0.0, False
                infos.pop(world, None)
            legal = None if self._masks is None else self._read_masks(infos, valid, valid & ~ends.any(axis=0))
            outcome = stack(REWARD, rewards, self._all), ends
            return self._rows.build_step(valid, self._batch_info(infos), outcome, legal)

        return self._move_each(valid.nonzero()[0].tolist(), "step", move, build_step)

    def _read_masks(self, infos: dict[int, Info], moved: Array, acting: Array) -> Array:
        """Take the masks of the worlds in `acting` from their infos. Returns those of all worlds."""
        assert self._masks is not None
        assert self._legal_key is not None
        self._masks[moved] = True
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


def _own_info(info: Any) -> Info:
    if type(info) is not dict and not isinstance(info, Mapping):
        raise SimulatorError(f"info is {reprlib.repr(info)}, not a dict")
    return copy_info(info)
