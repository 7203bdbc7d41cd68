"""One Env that loops over simulators of several agents."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gymbal.core.arguments import Seeds
from gymbal.core.errors import SimulatorError
from gymbal.core.info import batch_info, snapshot
from gymbal.core.records import Array, Info, Step
from gymbal.core.results import REWARD, flag, require_a_legal_action, stack
from gymbal.core.specs import join_specs
from gymbal.sources.game import Game
from gymbal.sources.loop import Loop


class Games(Loop):
    """`start` numbers the first world."""

    def __init__(self, games: Sequence[Game], start: int) -> None:
        super().__init__(join_specs([game.spec for game in games], start), games)
        spec, self._games = self.spec, games
        self._agents = len(spec.agents)
        self._latest = self.observations.zeros(spec.rows)
        self._is_over = np.ones(spec.num_envs, bool)
        self._owes = np.zeros(spec.rows, bool)
        self._masks = np.ones((spec.rows, spec.action_size), bool) if spec.masked else None
        self._paid = replace(REWARD, shape=(self._agents,))

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
        worlds = np.flatnonzero(where).tolist()
        each = seeds or [None] * len(where)
        self._for_each(worlds, "reset", lambda w: self._games[w].reset(each[w], snapshot(options)))
        return self._report(worlds)

    def _step(self, actions: list[Array], where: Array) -> Step:
        worlds, each, agents = (
            np.flatnonzero(where & ~self._is_over).tolist(),
            self._each_action(actions),
            self._agents,
        )
        self._for_each(worlds, "step", lambda w: self._games[w].step(each[w * agents : (w + 1) * agents]))
        return self._report(worlds)

    def _report(self, moved: list[int]) -> Step:
        rows, games = self.spec.rows, [self._games[world] for world in moved]
        reward, paid = np.zeros(rows, np.float32), np.zeros((self.spec.num_envs, self._agents), np.float32)
        flags, info = np.zeros((4, rows), bool), Info()
        if moved:
            paid[moved] = stack(self._paid, [game.paid for game in games], moved)
            self._is_over[moved] = [game.is_over for game in games]
            self._owes.reshape(paid.shape)[moved] = False
            if self._masks is not None:
                self._masks.reshape(len(paid), -1)[moved] = True
        turns = [
            (w, *turn)
            for w, game in zip(moved, games, strict=True)
            for turn in sorted(game.turns, key=_agent)
        ]
        if turns:
            worlds, agents, seen, masks, rewards, *marks, infos = zip(*turns, strict=True)
            at = np.array(worlds) * self._agents + agents
            for latest, leaf in zip(self._latest, self._stack(seen, worlds), strict=True):
                latest[at] = leaf
            reward[at] = stack(REWARD, rewards, worlds)
            flags[0, at], flags[1:, at] = True, marks
            self._owes[at] = ~(flags[2] | flags[3])[at]
            self._take_masks(masks, at, worlds)
            info = _batch(infos, at.tolist(), worlds, self._agents, rows)
        info["move_reward"], info["_move_reward"] = paid.ravel(), np.ones(rows, bool)
        valid, first, terminated, truncated = flags
        return Step(
            observation=self.observations.build_copy(self._latest),
            reward=reward,
            valid=valid,
            first=first,
            terminated=terminated,
            truncated=truncated,
            acting=self._owes.copy(),
            world_done=self._is_over.copy(),
            legal=None if self._masks is None else self._masks.copy(),
            info=info,
        )

    def _take_masks(self, masks: Sequence[Any], at: Array, worlds: Sequence[int]) -> None:
        given = [index for index, mask in enumerate(masks) if mask is not None]
        if given and self._masks is not None:
            where = [worlds[index] for index in given]
            legal = stack(flag("action_mask", self._masks.shape[1]), [masks[index] for index in given], where)
            require_a_legal_action(legal, where, "action_mask")
            self._masks[at[given]] = legal


def _agent(turn: tuple[Any, ...]) -> int:
    return int(turn[0])


def _batch(infos: Sequence[Any], at: list[int], worlds: Sequence[int], agents: int, rows: int) -> Info:
    for world, info in zip(worlds, infos, strict=True):
        if type(info) is not dict and not isinstance(info, Mapping):
            raise SimulatorError(f"info is {reprlib.repr(info)}, not a dict", world)
    try:
        return batch_info(infos, at, rows) if any(infos) else {}
    except SimulatorError as error:  # it names a row
        raise SimulatorError(error.problem, error.world // agents) from None
