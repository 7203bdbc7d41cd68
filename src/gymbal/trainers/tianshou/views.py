"""What Tianshou calls an env: a row where agents act at once, and a whole world where they take turns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_any
from gymbal.arrays.tree import map_tree
from gymbal.batch.faults import CRASH_REASON
from gymbal.batch.layout import Layout
from gymbal.core.arguments import Seeds
from gymbal.core.autoreset import require_progress
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.info import overlay_info, split_info
from gymbal.core.step import MOVE_REWARD, Info, Step
from gymbal.trainers._common.dense_rows import Dead, DenseRows
from gymbal.trainers._common.indexing import split_nest, spread_actions
from gymbal.trainers._common.pipelines import reward_gain
from gymbal.trainers._common.refusals import declares_mask, require_all_legal
from gymbal.trainers._common.subsets import Subsets, whole_worlds
from gymbal.wrappers.convert import on_host

Outcome: TypeAlias = tuple[Array, Array, Array, Array, Array]
"""Observation, reward, terminated, truncated and info, each with an entry for each chosen env."""

_NO_PAUSE = "collect by n_step, not n_episode, and test on one world or with gymbal.evaluate"
_NO_SPLIT = "make n_episode a multiple of their number"
_NO_MASK = "declare it as `action_mask` in the simulator's observation space"


class View(ABC):
    """`width` envs make one world."""

    def __init__(self, env: Env, width: int, shows_mask: bool) -> None:
        self.env, self.spec, self.width = Subsets(env, _NO_PAUSE), env.spec, width
        self.count = env.spec.num_envs * width
        self.legal = np.ones((self.count, env.spec.action_size), bool) if shows_mask else None
        """Each env's latest mask."""
        self._actions = Layout("action", env.spec.action_space)

    @abstractmethod
    def reset(self, ids: Array, seeds: Seeds, options: dict[str, Any] | None) -> tuple[Array, Array]: ...

    @abstractmethod
    def step(self, actions: Any, ids: Array) -> Outcome: ...

    def where(self, ids: Array) -> Array:
        return whole_worlds(ids, self.spec.num_envs, self.width, _NO_SPLIT)

    def _observe(self, step: Step, ids: Array, rows: Array, **entries: list[str]) -> Array:
        """As in Tianshou's own vector envs, dicts come as an array of them: its Collector writes into a
        shallow copy of this, which would change a Batch that a hook has kept."""
        seen = map_tree(lambda leaf: leaf[rows], step.observation)
        if self.legal is not None:
            self.legal[ids] = True if step.legal is None else step.legal[rows]
            seen = {**entries, "obs": seen, "mask": self.legal[ids].tolist()}
        elif entries:
            seen = {**entries, "obs": seen}
        elif step.legal is not None:
            require_all_legal(step.legal, "to_tianshou", _NO_MASK)
        return np.array(split_nest(seen)) if isinstance(seen, dict) else np.asarray(seen)

    def _infos(self, info: Info, rows: Array) -> Array:
        infos: Array = np.array(split_info(info, self.spec.rows))[rows]
        return infos


class Rows(View):
    def __init__(self, env: Env, dead: Dead) -> None:
        self._abreast = DenseRows(env, "to_tianshou", dead)
        is_padded = env.spec.masked and env.spec.agent_action_spaces is not None
        super().__init__(self._abreast, len(env.spec.agents), declares_mask(env.spec) or is_padded)

    def reset(self, ids: Array, seeds: Seeds, options: dict[str, Any] | None) -> tuple[Array, Array]:
        step = self.env.reset(seed=seeds, where=self.where(ids), options=options)
        return self._observe(step, ids, ids), self._infos(step.info, ids)

    def step(self, actions: Any, ids: Array) -> Outcome:
        step = self.env.step(spread_actions(self._actions, actions, ids, self.count), where=self.where(ids))
        infos, (counted, returns, lengths) = self._infos(step.info, ids), self._abreast.episodes
        for info, row in zip(infos[counted[ids]], ids[counted[ids]], strict=True):
            info["episode"] = {"r": float(returns[row]), "l": int(lengths[row])}
        seen = self._observe(step, ids, ids)
        return seen, step.reward[ids], step.terminated[ids], step.truncated[ids], infos


class Turns(View):
    """The arrays of two axes are `[worlds, agents]`."""

    def __init__(self, env: Env) -> None:
        is_discrete = isinstance(env.spec.action_space, spaces.Discrete)
        super().__init__(on_host(env), 1, is_discrete)
        self._shape = env.spec.num_envs, len(env.spec.agents)
        self._gain = reward_gain(env)
        self._shown = np.zeros(env.spec.num_envs, int)
        """The row of each world's player to move."""
        self._moves = np.zeros(env.spec.num_envs, int)
        self._returns, self._owed, self._advanced = np.zeros((3, *self._shape))
        """Raw returns; what the deal paid, until the first move; what a row was shown ahead of its step."""

    def reset(self, ids: Array, seeds: Seeds, options: dict[str, Any] | None) -> tuple[Array, Array]:
        where, rounds, info = self.where(ids), 0, Info()
        while has_any(where):  # a game that is over before its first move is passed over
            require_progress(rounds := rounds + 1, where)
            step, seeds = self.env.reset(seed=seeds, where=where, options=options), None
            self._moves[where] = self._returns[where] = self._advanced[where] = 0
            self._owed[where] = self._pay(step, where)[where]
            info = overlay_info(info, step.info, where.repeat(self._shape[1]))
            where = where & step.world_done
        return self._show(step, info, ids)

    def step(self, actions: Any, ids: Array) -> Outcome:
        where = self.where(ids)
        step = self.env.step(
            spread_actions(self._actions, actions, self._shown[ids], self.spec.rows), where=where
        )
        reward, self._owed[ids] = (self._pay(step, where) + self._owed)[ids], 0
        self._moves[ids] += 1
        is_over = step.world_done[ids]
        # The game is cut short if any player is, and ends for good only if all of its last players do.
        truncated = is_over & step.truncated.reshape(self._shape)[ids].any(axis=1)
        terminated = is_over & ~(step.truncated & ~step.terminated).reshape(self._shape)[ids].any(axis=1)
        seen, infos = self._show(step, step.info, ids)
        for info, world in zip(infos[is_over], ids[is_over], strict=True):
            if CRASH_REASON not in info:
                info["episode"] = {"r": self._returns[world].copy(), "l": int(self._moves[world])}
        return seen, reward, terminated, truncated, infos

    def _pay(self, step: Step, where: Array) -> Array:
        """What this call paid. `move_reward` runs ahead of a row's steps, and they have the last word."""
        valid, reward = step.valid.reshape(self._shape), step.reward.reshape(self._shape)
        self._returns += step.raw_reward.reshape(self._shape)
        paid = np.zeros(self._shape)
        if MOVE_REWARD in step.info:
            paid[where] = self._gain * np.reshape(step.info[MOVE_REWARD], self._shape)[where]
        due = reward - self._advanced
        rounding = 1e-5 * (abs(reward) + abs(paid))
        if has_any(differs := valid & (abs(due - paid) > rounding)):
            paid[differs], self._gain = due[differs], 0  # something changes the rewards on their way
        self._advanced = np.where(valid, 0, self._advanced + paid)
        return paid

    def _show(self, step: Step, info: Info, ids: Array) -> tuple[Array, Array]:
        agents = self._shape[1]
        acting, is_over = step.acting.reshape(self._shape)[ids], step.world_done[ids]
        if has_any(wrong := ~is_over & (acting.sum(axis=1) != 1)):
            raise UsageError(
                f"world {ids[wrong][0]} has {acting[wrong][0].sum()} players to move, but to_tianshou shows "
                "one at a time: let them move in turn, or use to_rllib"
            )
        # After the game, PettingZoo's games show the player who would be next.
        wait = (np.arange(agents) - self._shown[ids, None] - 1) % agents
        after = np.where(step.valid.reshape(self._shape)[ids], wait, agents).argmin(axis=1)
        players = np.where(is_over, after, acting.argmax(axis=1))
        self._shown[ids] = rows = ids * agents + players
        names = [self.spec.agents[player] for player in players]
        own = {name: column for name, column in info.items() if name not in (MOVE_REWARD, f"_{MOVE_REWARD}")}
        return self._observe(step, ids, rows, agent_id=names), self._infos(own, rows)
