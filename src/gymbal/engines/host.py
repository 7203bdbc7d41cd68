"""A shard's side of an engine."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_any
from gymbal.batch.base import BatchEnv
from gymbal.batch.layout import Layout
from gymbal.batch.packed_info import Sheet
from gymbal.core.arguments import Seeds
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.engines.buffers import StepBuffers
from gymbal.engines.info_codec import Packed, pack_info


class Host:
    """Does an engine's requests. Arrays go by the shard's part of the board, and info is returned."""

    def __init__(self, shard: BatchEnv, board: StepBuffers, spec: Spec) -> None:
        """`spec` is the whole batch's, by which the board is laid out."""
        self._shard = shard
        self.agents = len(spec.agents)
        # Equal Dict spaces may list their keys in different orders, so take the arrays in the shard's.
        seen, actions = Layout("observation", spec.observation_space), Layout("action", spec.action_space)
        self._board = replace(
            board,
            actions=shard.check_actions.layout.flatten(actions.build(board.actions)),
            observation=shard.observations.flatten(seen.build(board.observation)),
            final_observation=shard.observations.flatten(seen.build(board.final_observation)),
        )
        self._second = self._board.second()
        self._is_new = True
        """No world of the shard has been reset, so it is not asked to do nothing."""

    def reset(self, seeds: Seeds, options: dict[str, Any] | None) -> Packed | None:
        self._is_new = self._is_new and not has_any(self._board.where)
        if self._is_new:
            return self._rest()
        return self._post_step(
            self._shard.reset(seed=seeds, where=self._board.where, options=options), self._board
        )

    def step(self) -> Packed | None:
        if self._is_new:
            return self._rest()
        return self._post_step(
            self._shard.step_validated(self._actions(), self._board.where.copy()), self._board
        )

    def step_and_reset(self) -> tuple[Packed | None, Packed | None]:
        info, self._is_new = self.step(), False
        done = self._board.flags[3, :: self.agents]
        return info, self._post_step(self._shard.reset(where=done), self._second)

    def advance(self) -> tuple[Packed | Sheet | None, Packed | None] | None:
        board = self._board
        seen, final, board.reward[...], board.flags[...], legal, info, reset_info = self._shard.advance(
            self._actions()
        )
        _post(board.observation + board.final_observation, seen + final, board.legal, legal)
        if not (info or reset_info):
            return None
        return info if isinstance(info, tuple) else pack_info(info), pack_info(reset_info)

    def render(self, world: int) -> Array:
        return self._shard.render(world)

    def ask(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        return self._shard._rpc(method, args, where)

    def rebuild(self, where: Array) -> Array:
        return self._shard.rebuild(where)

    def _rest(self) -> Packed | None:
        self._board.blank()
        return None

    def _actions(self) -> list[Array]:
        return [array.copy() for array in self._board.actions]  # a simulator may keep its action

    def _post_step(self, step: Step, board: StepBuffers) -> Packed | None:
        _post(board.observation, self._shard.observations.flatten(step.observation), board.legal, step.legal)
        board.reward[...] = step.reward
        board.raw_reward[...] = step.raw_reward
        world_done = step.world_done.repeat(self.agents)
        flags = board.flags
        flags[0], flags[1], flags[2] = step.terminated, step.truncated, step.first
        flags[3], flags[4], flags[5] = world_done, step.valid, step.acting
        return pack_info(step.info)


def _post(targets: list[Array], leaves: list[Array], masks: Array | None, legal: Array | None) -> None:
    for target, leaf in zip(targets, leaves, strict=True):
        target[...] = leaf
    if masks is not None:
        masks[...] = legal
