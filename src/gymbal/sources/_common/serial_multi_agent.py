"""One Env that loops over simulators of several agents."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.batch.results import flag, stack
from gymbal.batch.specs import join_specs
from gymbal.core.arguments import Seeds
from gymbal.core.errors import SimulatorError
from gymbal.core.info import batch_info
from gymbal.core.step import MOVE_REWARD, Info, Step
from gymbal.sources._common.game import Game
from gymbal.sources._common.serial_base import SerialBase


class SerialMultiAgent(SerialBase):
    """`start` numbers the first world. Few rows are valid at once, so Python's buffers beat NumPy's calls."""

    def __init__(self, games: list[Game], start: int, remake: Callable[[int], Any] | None) -> None:
        super().__init__(join_specs([game.spec for game in games], start), games, remake)
        spec, self._games = self.spec, games
        self._agents = len(spec.agents)
        self._latest = self.observations.zeros(spec.rows)
        self._is_over, self._owes = bytearray([True]) * spec.num_envs, bytearray(spec.rows)
        self._mask = flag("action_mask", spec.action_size if spec.masked else 0)
        self._legal_rows = bytearray([True]) * (spec.rows * self._mask.shape[0])

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        worlds, each = where.nonzero()[0].tolist(), seeds or [None] * len(where)
        return self._move_each(
            worlds, "reset", lambda w: self._games[w].reset(each[w], copy_containers(options)), self._report
        )

    def _step(self, actions: list[Array], where: Array) -> Step:
        worlds = [world for world, is_chosen in enumerate(where.tolist()) if is_chosen > self._is_over[world]]
        each, agents = self._each_action(actions), self._agents
        return self._move_each(worlds, "step", lambda w: self._games[w].step(each, w * agents), self._report)

    def _retire(self, world: int) -> None:
        self._is_over[world] = True

    def _report(self, moved: list[int], _: list[None]) -> Step:
        rows, agents, choices = self.spec.rows, self._agents, self._mask.shape[0]
        flags, rewards, owes, legal = (
            bytearray(4 * rows),
            array("f", bytes(8 * rows)),
            self._owes,
            self._legal_rows,
        )
        idle, free = bytes(agents), b"\1" * (agents * choices)
        at, worlds, seen, infos = [], [], [], []
        for world in moved:
            game, start = self._games[world], world * agents
            self._is_over[world] = game.is_over
            owes[start : start + agents] = idle
            legal[start * choices : (start + agents) * choices] = free
            for agent, amount in game.paid.items():
                rewards[rows + start + agent] = amount
            for agent, observation, mask, reward, first, terminated, truncated, info in game.turns:
                row = start + agent
                at.append(row)
                worlds.append(world)
                seen.append(observation)
                infos.append(info)
                flags[row::rows] = True, first, terminated, truncated
                rewards[row], owes[row] = reward, not (terminated or truncated)
                if mask is not None:
                    legal[row * choices : (row + 1) * choices] = self._as_bytes(mask, world)
        if at:
            for latest, leaf in zip(self._latest, self._stack(seen, worlds), strict=True):
                latest[at] = leaf
        marks, amounts = np.frombuffer(flags, bool), np.frombuffer(rewards, np.float32)
        info = _batch(infos, at, agents, rows) if any(infos) else {}
        info[MOVE_REWARD], info[f"_{MOVE_REWARD}"] = amounts[rows:], _bools(b"\1" * rows)
        return Step(
            observation=self.observations.build_copy(self._latest),
            reward=amounts[:rows],
            valid=marks[:rows],
            first=marks[rows : 2 * rows],
            terminated=marks[2 * rows : 3 * rows],
            truncated=marks[3 * rows :],
            acting=_bools(owes),
            world_done=_bools(self._is_over),
            legal=_bools(legal).reshape(rows, choices) if self.spec.masked else None,
            info=info,
        )

    def _as_bytes(self, mask: Any, world: int) -> bytes:
        is_bytes = type(mask) is np.ndarray and mask.itemsize == 1 and mask.shape == self._mask.shape
        if not is_bytes or (flags := mask.tobytes()).strip(b"\0\1"):
            flags = stack(self._mask, [mask], [world]).tobytes()
        if 1 not in flags:
            raise SimulatorError("action_mask allows no action, though the episode goes on", world)
        return bytes(flags)


def _bools(flags: bytes | bytearray) -> Array:
    return np.frombuffer(bytearray(flags), bool)


def _batch(infos: Sequence[Any], at: list[int], agents: int, rows: int) -> Info:
    order = sorted(range(len(at)), key=at.__getitem__)
    try:
        return batch_info([infos[index] for index in order], sorted(at), rows)
    except SimulatorError as error:  # it names a row
        raise SimulatorError(error.problem, error.world // agents) from None
