"""One Env that loops over one-world simulators."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.batch.base import Advance
from gymbal.batch.packed_info import to_sheet
from gymbal.batch.results import REWARD, flag, require_a_legal_action, stack
from gymbal.batch.specs import join_specs
from gymbal.core.arguments import Seeds
from gymbal.core.errors import SimulatorError, as_simulator_error
from gymbal.core.info import batch_info
from gymbal.core.step import FLAGS, Info, Step, one_row_each
from gymbal.sources._common.serial_base import Adapter, SerialBase, pick

_STEP = ("observation", "reward", "terminated", "truncated", "info")
_RESET = ("observation", "info")
_BOOLS = {bool, np.bool_}
_TERMINATED, _TRUNCATED = flag("terminated"), flag("truncated")


class World(Adapter, Protocol):
    """An adapter for a simulator of one world and one agent. It checks nothing: the batch does, at once."""

    step: Callable[[Any], Any]
    """action -> (observation, reward, terminated, truncated, info)"""

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        """-> (observation, info)"""


class Serial(SerialBase):
    """`legal_key` names the entry of info that holds the action mask. `start` numbers the first world."""

    lockstep = True

    def __init__(
        self, worlds: list[World], legal_key: str | None, start: int, remake: Callable[[int], Any] | None
    ) -> None:
        spec = join_specs([world.spec for world in worlds], start)
        super().__init__(replace(spec, masked=legal_key is not None), worlds, remake)
        self._worlds = worlds
        self._steps = [world.step for world in worlds]
        self._all = range(len(worlds))
        self._latest = self.observations.zeros(len(worlds))
        self._live = np.zeros(len(worlds), bool)
        self._calm = np.array([[name in ("valid", "acting")] * len(worlds) for name in FLAGS])
        self._legal_key = legal_key
        self._masks = np.ones((len(worlds), spec.action_size), bool) if self.spec.masked else None

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        def reset(world: int) -> Any:
            return self._worlds[world].reset(seeds[world] if seeds else None, copy_containers(options))

        return self._move_each(np.flatnonzero(where).tolist(), "reset", reset, self._read_resets)

    def _step(self, actions: list[Array], where: Array) -> Step:
        worlds, steps, each = (
            (where & self._live).nonzero()[0].tolist(),
            self._steps,
            self._each_action(actions),
        )
        return self._move_each(worlds, "step", lambda world: steps[world](each[world]), self._read_steps)

    def _renew(self, world: int) -> None:
        super()._renew(world)
        self._steps[world] = self._worlds[world].step

    def _retire(self, world: int) -> None:
        self._live[world] = False

    def _read_resets(self, worlds: list[int], results: list[Any]) -> Step:
        info, begun = self._take_starts(worlds, results) if worlds else {}, self._mask_of(worlds)
        self._live |= begun
        return self._report(begun, begun.copy(), np.zeros(len(begun), np.float32), self._no_flags(), info)

    def _read_steps(self, worlds: list[int], results: list[Any]) -> Step:
        moving = self._mask_of(worlds)
        reward, flags = np.zeros(len(moving), np.float32), self._no_flags()
        info: Info = {}
        if worlds:
            seen, reward[moving], ends, infos = self._take_steps(worlds, results)
            info = self._batch(infos, worlds)
            if ends is not None:
                flags[:, moving] = ends
            for latest, leaf in zip(self._latest, seen, strict=True):
                latest[moving] = leaf
            self._live &= ~(flags[0] | flags[1])
        return self._report(moving, np.zeros(len(moving), bool), reward, flags, info)

    def _advance(self, actions: list[Array]) -> Advance:
        running, worlds, each = self.running, self._all, self._each_action(actions)
        try:
            # Looping into `running[0]` is the cheapest way to note whose turn it is. A strict zip would
            # run off the end of the array, which NumPy signals with a costly IndexError.
            results = [
                step(action) for running[0], step, action in zip(worlds, self._steps, each, strict=False)
            ]
        except Exception as error:
            raise as_simulator_error(error, running[0], "step") from error
        running[0] = -1
        final, reward, ends, infos = self._take_steps(worlds, results)
        info = (to_sheet(infos) or self._batch(infos, self._all)) if any(infos) else {}
        flags, reset_info = self._calm.copy(), {}
        self._latest = [leaf.copy() for leaf in final]
        if ends is not None:
            flags[:2] = ends
            flags[2:4] = done = flags[0] | flags[1]
            if ended := done.nonzero()[0].tolist():
                starts = self._for_each(ended, "reset", lambda world: self._worlds[world].reset(None, None))
                reset_info = self._take_starts(ended, starts)
        return self._latest, final, reward, flags, self._masks, info, reset_info

    def _take_steps(
        self, worlds: Sequence[int], results: list[Any]
    ) -> tuple[list[Array], Array, Array | None, Sequence[Info]]:
        """The observations, rewards, `_ends` and infos of `worlds`."""
        seen, rewards, terminations, truncations, infos = _columns(results, _STEP, worlds)
        ends = _ends(terminations, truncations, worlds)
        dicts = self._take_infos(infos, worlds, ends)
        return self._stack(seen, worlds), stack(REWARD, rewards, worlds), ends, dicts

    def _take_starts(self, worlds: list[int], results: list[Any]) -> Info:
        seen, infos = _columns(results, _RESET, worlds)
        for latest, leaf in zip(self._latest, self._stack(seen, worlds), strict=True):
            for index, world in enumerate(worlds):  # for a few worlds it beats indexing by a list
                latest[world] = leaf[index]
        return self._batch(self._take_infos(infos, worlds, None), worlds)

    def _take_infos(self, infos: Sequence[Any], worlds: Sequence[int], ends: Array | None) -> Sequence[Info]:
        if set(map(type, infos)) != {dict}:
            for world, info in zip(worlds, infos, strict=True):
                if not isinstance(info, Mapping):
                    raise SimulatorError(f"info is {reprlib.repr(info)}, not a dict", world)
            infos = list(map(dict, infos))
        if self._masks is not None:
            going = range(len(worlds)) if ends is None else np.flatnonzero(~(ends[0] | ends[1])).tolist()
            self._masks[list(worlds)] = True
            if acting := [worlds[index] for index in going]:
                key = f"info[{self._legal_key!r}]"
                leaf = replace(flag(key, self._masks.shape[1]), path=(self._legal_key,))
                masks = stack(leaf, pick(leaf, [infos[index] for index in going], acting), acting)
                require_a_legal_action(masks, acting, key)
                self._masks[acting] = masks
        return infos

    def _batch(self, infos: Sequence[Info], worlds: Sequence[int]) -> Info:
        return batch_info(infos, worlds, len(self._all)) if any(infos) else {}

    def _mask_of(self, worlds: list[int]) -> Array:
        mask = np.full(len(self._all), len(worlds) == len(self._all))
        if len(worlds) < len(mask):
            mask[worlds] = True
        return mask

    def _no_flags(self) -> Array:
        return np.zeros((2, len(self._all)), bool)

    def _report(self, valid: Array, first: Array, reward: Array, flags: Array, info: Info) -> Step:
        observation = self.observations.build_copy(self._latest)
        legal = None if self._masks is None else self._masks.copy()
        return one_row_each(observation, reward, valid, first, flags, self._live, legal=legal, info=info)


def _columns(results: list[Any], names: tuple[str, ...], worlds: Sequence[int]) -> list[tuple[Any, ...]]:
    if set(map(type, results)) != {tuple} or set(map(len, results)) != {len(names)}:
        for world, result in zip(worlds, results, strict=True):
            if not isinstance(result, tuple | list) or len(result) != len(names):
                raise SimulatorError(f"it returned {reprlib.repr(result)}, not ({', '.join(names)})", world)
    return list(zip(*results, strict=True))


def _ends(terminations: tuple[Any, ...], truncations: tuple[Any, ...], worlds: Sequence[int]) -> Array | None:
    """The two flags as `[2, worlds]`, or None if it is plain that none is set."""
    flags = terminations + truncations
    if set(map(type, flags)) <= _BOOLS:
        return np.array(flags, bool).reshape(2, -1) if any(flags) else None
    return np.array([stack(_TERMINATED, terminations, worlds), stack(_TRUNCATED, truncations, worlds)])
