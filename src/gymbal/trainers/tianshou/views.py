"""An Env as Tianshou's envs: one for each row where agents act at once, and for each game of turns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info, split_info
from gymbal.arrays.masks import has_any
from gymbal.arrays.tree import map_tree
from gymbal.batch.layout import Layout
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.pending_reward import PendingReward
from gymbal.core.step import MOVE_REWARD, Step
from gymbal.trainers._common.dense_rows import Dead, DenseRows
from gymbal.trainers._common.guard import Guard
from gymbal.trainers._common.indexing import split_tree, spread_actions
from gymbal.trainers._common.refusals import declares_mask, require_all_legal
from gymbal.trainers._common.skipping import SkipEmptyEpisodes
from gymbal.trainers._common.subsets import Subsets, whole_worlds
from gymbal.trainers.tianshou.info import InfoFilter
from gymbal.wrappers.convert import on_host

Outcome: TypeAlias = tuple[Array, Array, Array, Array, Array]
"""Observation, reward, terminated, truncated and info, each with an entry for each chosen env."""

_NO_PAUSE = "collect by n_step, not n_episode, and test on one world or with gymbal.evaluate"
_NO_SPLIT = "make n_episode a multiple of their number"
_NO_MASK = "declare it as `action_mask` in the simulator's observation space"


class View(ABC):
    """An Env as numbered envs of Tianshou's, of which `width` make one world."""

    def __init__(self, env: Env, width: int, shows_mask: bool) -> None:
        self.env, self.spec, self.width = Subsets(env, _NO_PAUSE), env.spec, width
        self.count = env.spec.num_envs * width
        self.legal = np.ones((self.count, env.spec.action_size), bool) if shows_mask else None
        """Each env's latest mask."""
        self.infos: list[Info] = [{} for _ in range(self.count)]
        """Each env's latest info, with the entries that Tianshou cannot store."""
        self._actions = Layout("action", env.spec.action_space)
        self._guard, self._filter = Guard(env), InfoFilter()

    def reset(self, ids: Array, seeds: Seeds, options: ResetOptions) -> tuple[Array, Array]:
        with self._guard.call(resets_all=len(ids) == self.count):
            return self._reset(ids, seeds, options)

    def step(self, actions: Any, ids: Array) -> Outcome:
        with self._guard.call():
            return self._step(actions, ids)

    def where(self, ids: Array) -> Array:
        return whole_worlds(ids, self.spec.num_envs, self.width, "the choice of envs", _NO_SPLIT)

    @abstractmethod
    def _reset(self, ids: Array, seeds: Seeds, options: ResetOptions) -> tuple[Array, Array]: ...

    @abstractmethod
    def _step(self, actions: Any, ids: Array) -> Outcome: ...

    def _observe(self, step: Step, ids: Array, rows: Array, **entries: list[str]) -> Array:
        """The observations of these envs, which are those of `rows`.

        As in Tianshou's own vector envs, dicts come as an array of them: its Collector writes into a shallow
        copy of this, which would change a Batch that a hook has kept.
        """
        obs = map_tree(lambda leaf: leaf[rows], step.observation)
        if self.legal is not None:
            self.legal[ids] = True if step.legal is None else step.legal[rows]
            obs = {**entries, "obs": obs, "mask": self.legal[ids].tolist()}
        elif entries:
            obs = {**entries, "obs": obs}
        elif step.legal is not None:
            require_all_legal(step.legal, "to_tianshou", _NO_MASK)
        return np.array(split_tree(obs)) if isinstance(obs, dict) else np.asarray(obs)

    def _infos(self, info: Info, ids: Array, rows: Array, is_reset: bool) -> Array:
        by_row = split_info(info, self.spec.rows)
        for number, row in zip(ids.tolist(), rows.tolist(), strict=True):
            self.infos[number] = by_row[row]
        return np.array(self._filter([by_row[row] for row in rows], is_reset))


class Rows(View):
    """An env for each row, where the agents act at once."""

    def __init__(self, env: Env, dead: Dead) -> None:
        self._dense = DenseRows(env, "to_tianshou", dead)
        is_padded = env.spec.masked and env.spec.agent_action_spaces is not None
        super().__init__(self._dense, len(env.spec.agents), declares_mask(env.spec) or is_padded)

    def _reset(self, ids: Array, seeds: Seeds, options: ResetOptions) -> tuple[Array, Array]:
        step = self.env.reset(seed=seeds, where=self.where(ids), options=options)
        return self._observe(step, ids, ids), self._infos(step.info, ids, ids, is_reset=True)

    def _step(self, actions: Any, ids: Array) -> Outcome:
        step = self.env.step(spread_actions(self._actions, actions, ids, self.count), where=self.where(ids))
        infos = self._infos(step.info, ids, ids, is_reset=False)
        counted, returns, lengths = self._dense.episodes
        for info, row in zip(infos[counted[ids]], ids[counted[ids]], strict=True):
            info["episode"] = {"r": float(returns[row]), "l": int(lengths[row])}
        obs = self._observe(step, ids, ids)
        return obs, step.reward[ids], step.terminated[ids], step.truncated[ids], infos


class Turns(View):
    """An env for each turn-based game, which shows the mover. Arrays of two axes are `[worlds, agents]`."""

    def __init__(self, env: Env) -> None:
        shows_mask = env.spec.masked or isinstance(env.spec.action_space, spaces.Discrete)
        super().__init__(SkipEmptyEpisodes(on_host(env)), 1, shows_mask)
        self._shape = env.spec.num_envs, len(env.spec.agents)
        self._gain, self._pending = env.spec.reward_gain, PendingReward(env.spec.rows)
        self._mover_rows = np.zeros(env.spec.num_envs, int)
        """The row of each world's player to move."""
        self._moves = np.zeros(env.spec.num_envs, int)
        self._returns = np.zeros(self._shape)
        self._shown_early = np.zeros(self._shape)
        """The reward that each player has been shown ahead of its own next step."""

    def _reset(self, ids: Array, seeds: Seeds, options: ResetOptions) -> tuple[Array, Array]:
        where = self.where(ids)
        step = self.env.reset(seed=seeds, where=where, options=options)
        self._moves[where] = self._returns[where] = self._shown_early[where] = 0
        self._rewards(step, where, is_reset=True)
        return self._show_mover(step, ids, is_reset=True)

    def _step(self, actions: Any, ids: Array) -> Outcome:
        where = self.where(ids)
        spread = spread_actions(self._actions, actions, self._mover_rows[ids], self.spec.rows)
        step = self.env.step(spread, where=where)
        reward = self._rewards(step, where, is_reset=False)[ids]
        self._moves[ids] += 1
        is_over = step.world_done[ids]
        # The game is cut short if any player is, and ends for good only if all of its last players do.
        truncated = is_over & step.truncated.reshape(self._shape)[ids].any(axis=1)
        terminated = is_over & ~(step.truncated & ~step.terminated).reshape(self._shape)[ids].any(axis=1)
        obs, infos = self._show_mover(step, ids, is_reset=False)
        for info, world in zip(infos[is_over], ids[is_over], strict=True):
            if not step.crashed.reshape(self._shape)[world].any():
                info["episode"] = {"r": self._returns[world].copy(), "l": int(self._moves[world])}
        return obs, reward, terminated, truncated, infos

    def _rewards(self, step: Step, where: Array, is_reset: bool) -> Array:
        """This call's reward for each player: `move_reward`, corrected at the player's own steps."""
        valid, reward = step.valid.reshape(self._shape), step.reward.reshape(self._shape)
        self._returns += step.raw_reward.reshape(self._shape)
        move_reward = np.zeros(self._shape)
        if step.move_reward is not None:
            move_reward[where] = self._gain * np.reshape(step.move_reward, self._shape)[where]
        due = reward - self._shown_early
        rounding = 1e-5 * (abs(reward) + abs(move_reward))
        if has_any(differs := valid & (abs(due - move_reward) > rounding)):
            move_reward[differs], self._gain = due[differs], 0  # something changes the rewards on their way
        self._shown_early = np.where(valid, 0, self._shown_early + move_reward)
        # To Tianshou, the deal is the first step of all players, and each move a step of all.
        rows, flat = where.repeat(self._shape[1]), move_reward.ravel()
        of_all = replace(step, reward=flat, raw_reward=flat, valid=rows, first=rows & is_reset)
        return np.reshape(self._pending.settle(of_all)[0], self._shape)

    def _show_mover(self, step: Step, ids: Array, is_reset: bool) -> tuple[Array, Array]:
        agents = self._shape[1]
        acting, is_over = step.acting.reshape(self._shape)[ids], step.world_done[ids]
        if has_any(wrong := ~is_over & (acting.sum(axis=1) != 1)):
            raise UsageError(
                f"world {ids[wrong][0]} has {acting[wrong][0].sum()} players to move, but to_tianshou shows "
                "one at a time: let them move in turn, or use to_rllib"
            )
        # After the game, PettingZoo's games show the player who would be next.
        wait = (np.arange(agents) - self._mover_rows[ids, None] - 1) % agents
        after = np.where(step.valid.reshape(self._shape)[ids], wait, agents).argmin(axis=1)
        players = np.where(is_over, after, acting.argmax(axis=1))
        self._mover_rows[ids] = rows = ids * agents + players
        names = [self.spec.agents[player] for player in players]
        own = {
            name: column for name, column in step.info.items() if name not in (MOVE_REWARD, f"_{MOVE_REWARD}")
        }
        return self._observe(step, ids, rows, agent_id=names), self._infos(own, ids, rows, is_reset)
