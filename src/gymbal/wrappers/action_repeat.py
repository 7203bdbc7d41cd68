"""Several steps for one action."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import Tree
from gymbal.batch.specs import require_every_row
from gymbal.core.arguments import check_int, check_where
from gymbal.core.device import require_host
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.info import MOVE_REWARD, merge_info
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper


class ActionRepeat(Wrapper):
    """Takes each action `n` times, and adds up the rewards. Info holds each entry's latest value.

    A world stops early when it ends, when an agent joins, or when an action has become illegal.
    Only a `Monitor` inside sees a success that comes and goes within one repeat.
    """

    def __init__(self, env: Env, n: int) -> None:
        super().__init__(env)
        require_host(env.spec, "ActionRepeat")
        self._n = check_int("n", n, 1)
        spec = env.spec
        if n > 1:
            require_every_row(spec, "ActionRepeat")
        if n > 1 and spec.turn_based:
            raise UsageError("ActionRepeat cannot take turns: to move again would be illegal")
        if n > 1 and (spec.masked or len(spec.agents) > 1) and not spec.can_pause:
            raise UsageError("ActionRepeat needs worlds that can pause, for a new agent or an illegal action")
        self.spec = replace(
            spec,
            reward_space=_sums(spec.reward_space, n),
            max_episode_steps=spec.max_episode_steps and -(-spec.max_episode_steps // n),
        )

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        going = check_where(where, self.spec.num_envs)
        step = self.env.step(actions, where=where)
        total = np.array([step.reward, step.raw_reward], np.float64)
        flags = np.array([step.valid, step.first, step.terminated, step.truncated])
        infos = [(step.info, step.valid)]
        for _ in range(self._n - 1):
            must_choose = step.first if step.legal is None else step.first | self._is_illegal(actions, step)
            going &= ~(step.world_done | must_choose.reshape(len(going), -1).any(axis=1))
            if not going.any():
                break
            step = self.env.step(actions, where=None if going.all() else going)
            total += (step.reward, step.raw_reward)
            flags |= (step.valid, step.first, step.terminated, step.truncated)
            infos.append((step.info, step.valid))
        reward, raw_reward = total.astype(np.float32)
        valid, first, terminated, truncated = flags
        parts = [(info, rows := np.flatnonzero(mask), rows) for info, mask in infos if info]
        info = merge_info(parts, self.spec.rows)
        if MOVE_REWARD in step.info and len(self.spec.agents) > 1:
            info[MOVE_REWARD] = sum(each[MOVE_REWARD] for each, _ in infos)
            info[f"_{MOVE_REWARD}"] = np.ones_like(valid)
        return replace(
            step,
            reward=reward,
            raw_reward=raw_reward,
            valid=valid,
            first=first,
            terminated=terminated,
            truncated=truncated,
            info=info,
        )

    def _is_illegal(self, actions: Tree, step: Any) -> Array:
        space: Any = self.spec.action_space
        is_chosen = np.asarray(actions)[:, None] == np.arange(space.start, space.start + space.n)
        return np.asarray((is_chosen & ~step.legal).any(axis=1))


def _sums(reward: Any, n: int) -> spaces.Box:
    """The space of a sum of 1 to `n` rewards."""
    low, high = float(reward.low), float(reward.high)
    return spaces.Box(min(low, n * low), max(high, n * high), ())
