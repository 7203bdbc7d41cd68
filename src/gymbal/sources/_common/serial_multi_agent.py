"""An Env that loops over simulators of one world and several agents."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info, batch_info
from gymbal.batch.results import stack_masks
from gymbal.batch.specs import join_specs
from gymbal.core.arguments import ResetOptions, Seeds, options_of
from gymbal.core.errors import SimulatorError
from gymbal.core.step import MOVE_REWARD, Step
from gymbal.core.world_state import WorldState
from gymbal.sources._common.game import Game
from gymbal.sources._common.serial_base import SerialBase, copy_info


class SerialMultiAgent(SerialBase[Game]):
    """A batch of `Game`s. `start` numbers the first.

    Few rows are valid at once, so it writes into Python's buffers, which is quicker than NumPy's calls.
    """

    def __init__(self, games: list[Game], start: int, remake: Callable[[int], Any] | None) -> None:
        super().__init__(join_specs([game.spec for game in games], start), games, remake)
        spec = self.spec
        self._agents, self._choices = len(spec.agents), spec.action_size if spec.masked else 0
        self._is_discrete = isinstance(spec.action_space, spaces.Discrete)
        self._acting_rows = bytearray(spec.rows)
        self._legal_rows = bytearray([True]) * (spec.rows * self._choices)
        self._row_arrays = {"acting": np.frombuffer(self._acting_rows, bool)}
        if self._choices:
            self._row_arrays["masks"] = np.frombuffer(self._legal_rows, bool).reshape(spec.rows, -1)

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        def reset(game: Game, world: int) -> None:
            game.reset(seeds[world] if seeds else None, copy_containers(options_of(options, world)))

        return self._play(where, "reset", reset)

    def _step(self, actions: list[Array], where: Array) -> Step:
        by_row, agents = self._actions_by_row(actions), self._agents
        return self._play(
            where & self._rows.live, "step", lambda game, world: game.step(by_row, world * agents)
        )

    def _get_state(self, episodes: bool) -> WorldState:
        # A batch with restarts must know whose episodes a crash cuts short.
        in_episode = np.array([game.in_episode() for game in self._adapters]).ravel()
        return super()._get_state(episodes) | {"in_episode": in_episode}

    def _play(self, where: Array, doing: str, do: Callable[[Game, int], None]) -> Step:
        """`do` the game of each world in `where`, and gather its turns into a Step."""
        rows, agents, choices = self.spec.rows, self._agents, self._choices
        valid, first, terminated, truncated = (bytearray(rows) for _ in range(4))
        rewards, move_rewards = array("f", bytes(4 * rows)), array("f", bytes(4 * rows))
        acting, legal, put = self._acting_rows, self._legal_rows, self._rows.put
        infos: dict[int, Info] = {}
        nobody, anything = bytes(agents), b"\1" * (agents * choices)

        def move(worlds: Iterator[int]) -> None:
            for world in worlds:
                self.running[0] = world
                game, start = self._adapters[world], world * agents
                acting[start : start + agents] = nobody
                legal[start * choices : (start + agents) * choices] = anything
                do(game, world)
                self._rows.live[world] = not game.is_over
                for agent, amount in game.move_rewards.items():
                    move_rewards[start + agent] = amount
                for agent, observation, mask, reward, is_first, terminates, truncates, info in game.turns:
                    put(row := start + agent, observation)
                    valid[row], first[row], rewards[row] = True, is_first, reward
                    terminated[row], truncated[row] = terminates, truncates
                    acting[row] = not (terminates or truncates)
                    if mask is not None:
                        legal[row * choices : (row + 1) * choices] = self._mask_bytes(mask)
                    if info:
                        infos[row] = copy_info(info)

        def build_step(faults: Mapping[int, SimulatorError]) -> Step:
            for world in faults:
                for row in range(world * agents, (world + 1) * agents):
                    valid[row] = first[row] = terminated[row] = truncated[row] = acting[row] = False
                    rewards[row] = move_rewards[row] = 0
                    infos.pop(row, None)
            info = self._batch_info(infos) if infos else {}
            info[MOVE_REWARD] = np.frombuffer(move_rewards, np.float32)
            info[f"_{MOVE_REWARD}"] = np.frombuffer(bytearray([True]) * rows, bool)
            return Step(
                observation=self._rows.observation(),
                reward=np.frombuffer(rewards, np.float32),
                valid=np.frombuffer(valid, bool),
                first=np.frombuffer(first, bool),
                terminated=np.frombuffer(terminated, bool),
                truncated=np.frombuffer(truncated, bool),
                crashed=np.zeros(rows, bool),
                acting=np.frombuffer(acting.copy(), bool),
                world_done=~self._rows.live,
                legal=np.frombuffer(legal.copy(), bool).reshape(rows, choices) if choices else None,
                info=info,
            )

        return self._move_each(where.nonzero()[0].tolist(), doing, move, build_step)

    def _mask_bytes(self, mask: Any) -> bytes:
        """A checked action mask, as one byte for each choice."""
        is_bytes = type(mask) is np.ndarray and mask.itemsize == 1 and mask.shape == (self._choices,)
        if is_bytes and self._is_discrete and 1 in (flags := mask.tobytes()) and not flags.strip(b"\0\1"):
            return bytes(flags)
        return stack_masks(self.spec.action_space, [mask], [0], "action_mask").tobytes()

    def _batch_info(self, infos: dict[int, Info]) -> Info:
        rows = sorted(infos)
        try:
            return batch_info([infos[row] for row in rows], rows, self.spec.rows)
        except SimulatorError as error:  # it names a row
            raise SimulatorError(error.problem, error.world // self._agents) from None
