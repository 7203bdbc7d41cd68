"""An Env for Stable-Baselines3 and sb3-contrib."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gymbal.core.env import Env
from gymbal.core.errors import import_extra
from gymbal.trainers._common.dense_rows import Dead

if TYPE_CHECKING:
    from gymbal.trainers.sb3.vec_env import GymbalVecEnv


def to_sb3(env: Env, *, dead: Dead = "refuse") -> GymbalVecEnv:
    """A Stable-Baselines3 VecEnv, with one of its envs for each row. Closing it closes `env`.

    It stands in for `make_vec_env`: a finished world restarts in the same step, whose info has
    `terminal_observation`, `TimeLimit.truncated` and, in raw rewards, `episode`. MaskablePPO gets `legal`
    through `action_masks`. The agents of a world share one policy.

    Args:
        env: The batch. Its agents must all act at every step. For a turn-based game, use `gymbal.Versus`.
        dead: With "pad", the row of an agent who is not there shows zeros until its world ends.
            By default that is refused.
    """
    import_extra("stable_baselines3", "sb3", "stable-baselines3")
    from gymbal.trainers.sb3.vec_env import GymbalVecEnv

    return GymbalVecEnv(env, dead)
