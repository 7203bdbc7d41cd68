"""A shard's side of an engine."""

from __future__ import annotations

from typing import Any

from gymbal.core.arguments import Seeds
from gymbal.core.checked import Checked
from gymbal.core.records import Array, Step, Transition
from gymbal.engines.board import Board
from gymbal.engines.packing import Packed, pack_info


class Host:
    """Does an engine's requests. Arrays go by the shard's part of the board, and info is returned."""

    def __init__(self, shard: Checked, board: Board) -> None:
        self._shard = shard
        self._board = board

    def reset(self, seeds: Seeds, options: dict[str, Any] | None) -> Packed | None:
        return self._post_step(self._shard.reset(seed=seeds, where=self._board.where, options=options))

    def step(self) -> Packed | None:
        return self._post_step(self._shard.move(self._actions(), self._board.where.copy()))

    def advance(self) -> tuple[Packed | None, Packed | None] | None:
        now = self._shard.advance(self._actions())
        self._post(now)
        leaves = self._shard.observations.flatten(now.final_observation)
        for target, leaf in zip(self._board.final_observation, leaves, strict=True):
            target[...] = leaf
        self._board.flags[3] = now.world_done
        return (pack_info(now.info), pack_info(now.reset_info)) if now.info or now.reset_info else None

    def render(self, world: int) -> Array:
        return self._shard.render(world)

    def ask(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        return getattr(self._shard, method)(*args, where=where) or []

    def _actions(self) -> list[Array]:
        return [array.copy() for array in self._board.actions]  # a simulator may keep its action

    def _post_step(self, step: Step) -> Packed | None:
        self._post(step)
        board = self._board
        board.raw_reward[...] = step.raw_reward
        board.flags[3, :: len(self._shard.spec.agents)] = step.world_done
        board.flags[4] = step.valid
        board.flags[5] = step.acting
        return pack_info(step.info)

    def _post(self, result: Step | Transition) -> None:
        board = self._board
        leaves = self._shard.observations.flatten(result.observation)
        for target, leaf in zip(board.observation, leaves, strict=True):
            target[...] = leaf
        board.reward[...] = result.reward
        board.flags[0] = result.terminated
        board.flags[1] = result.truncated
        board.flags[2] = result.first
        if board.legal is not None:
            board.legal[...] = result.legal
