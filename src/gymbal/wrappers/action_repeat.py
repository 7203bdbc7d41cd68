"""Several steps for one action."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from gymbal.core.arguments import check_int, check_where
from gymbal.core.env import Env, Wrapper
from gymbal.core.errors import UsageError
from gymbal.core.info import merge_info
from gymbal.core.records import Nest, Step


class ActionRepeat(Wrapper):
    """Takes each action `n` times, and adds up the rewards. Info holds each entry's latest value.

    A world stops early when it ends, or when a row begins to act that has not chosen an action.
    Only a `Monitor` inside sees a success that comes and goes within one repeat.
    """

    def __init__(self, env: Env, n: int) -> None:
        super().__init__(env)
        self._n = check_int("n", n, 1)
        spec = env.spec
        if n > 1 and (spec.masked or spec.turn_based):
            raise UsageError(
                "ActionRepeat cannot take turns or action masks: a repeated action may be illegal"
            )
        if n > 1 and len(spec.agents) > 1 and not spec.can_pause:
            raise UsageError("ActionRepeat needs worlds that can pause for an agent who joins late")
        self.spec = replace(
            spec, max_episode_steps=spec.max_episode_steps and -(-spec.max_episode_steps // n)
        )

    def step(self, actions: Nest, *, where: ArrayLike | None = None) -> Step:
        going = check_where(where, self.spec.num_envs)
        step = self.env.step(actions, where=where)
        total = np.array([step.reward, step.raw_reward], np.float64)
        flags = np.array([step.valid, step.first, step.terminated, step.truncated])
        infos = [(step.info, step.valid)]
        for _ in range(self._n - 1):
            going &= ~(step.world_done | step.first.reshape(len(going), -1).any(axis=1))
            if not going.any():
                break
            step = self.env.step(actions, where=None if going.all() else going)
            total += (step.reward, step.raw_reward)
            flags |= (step.valid, step.first, step.terminated, step.truncated)
            infos.append((step.info, step.valid))
        reward, raw_reward = total.astype(np.float32)
        valid, first, terminated, truncated = flags
        parts = [(info, rows := np.flatnonzero(mask), rows) for info, mask in infos if info]
        return replace(
            step,
            reward=reward,
            raw_reward=raw_reward,
            valid=valid,
            first=first,
            terminated=terminated,
            truncated=truncated,
            info=merge_info(parts, self.spec.rows),
        )
