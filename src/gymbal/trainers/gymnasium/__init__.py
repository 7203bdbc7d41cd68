"""An Env as Gymnasium's vector env, or as its plain one."""

from __future__ import annotations

from typing import Any, Literal, overload

import gymnasium
from gymnasium.vector import AutoresetMode, VectorEnv

from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, unknown
from gymbal.trainers._common.dense_rows import Dead
from gymbal.trainers._common.refusals import require_one_world
from gymbal.trainers.gymnasium.single import GymbalEnv
from gymbal.trainers.gymnasium.vector import GymbalVectorEnv

Autoreset = Literal["next_step", "same_step", "disabled"] | AutoresetMode


@overload
def to_gymnasium(
    env: Env, autoreset: Autoreset = ..., *, single: Literal[False] = ..., dead: Dead = ...
) -> VectorEnv[Any, Any, Any]: ...
@overload
def to_gymnasium(
    env: Env, autoreset: Autoreset = ..., *, single: Literal[True], dead: Dead = ...
) -> gymnasium.Env[Any, Any]: ...
def to_gymnasium(
    env: Env, autoreset: Autoreset = "next_step", *, single: bool = False, dead: Dead = "refuse"
) -> Any:
    """A `VectorEnv` with one sub-environment for each row, which steps as `SyncVectorEnv` does.

    A mask is `info["action_mask"]`. Under a reward transform, an episode's raw return and its length are
    `r` and `l` in `info["raw_episode"]`.

    Args:
        env: The batch. Closing the result closes it.
        autoreset: When a finished world restarts: "next_step", "same_step" or "disabled".
        single: Give a plain `gymnasium.Env`, which never restarts by itself. It takes a batch of one row.
        dead: "pad" fills the row of an absent agent with zeros, which is otherwise refused.

    >>> import gymbal
    >>> envs = to_gymnasium(gymbal.make("CartPole-v1", 4))
    >>> observations, info = envs.reset(seed=0)
    >>> observations, rewards, terminated, truncated, info = envs.step([0, 1, 0, 1])
    >>> rewards.tolist()
    [1.0, 1.0, 1.0, 1.0]
    >>> envs.close()
    """
    require_env(env, "to_gymnasium")
    mode = _find_mode(autoreset)
    if not single:
        return GymbalVectorEnv(env, mode, "to_gymnasium", dead)
    require_one_world(env.spec, "to_gymnasium(single=True)")
    if len(env.spec.agents) > 1:
        raise UsageError(
            f"to_gymnasium(single=True) takes one agent, not {len(env.spec.agents)}: "
            "seat one with gymbal.Versus(env, opponent), or use to_pettingzoo"
        )
    if mode is AutoresetMode.SAME_STEP:
        raise UsageError("a single env never restarts by itself: leave out autoreset, or single")
    return GymbalEnv(GymbalVectorEnv(env, AutoresetMode.DISABLED, "to_gymnasium", dead))


def _find_mode(given: object) -> AutoresetMode:
    for mode in AutoresetMode:
        if given in (mode, mode.value, mode.name.lower()):
            return mode
    raise unknown("autoreset mode", str(given), [mode.name.lower() for mode in AutoresetMode])
