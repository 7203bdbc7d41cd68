"""One world as a PettingZoo env."""

from __future__ import annotations

from typing import Any

from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, import_extra


def to_pettingzoo(env: Env, *, parallel: bool | None = None) -> Any:
    """An `AECEnv` if the one world of `env` is turn-based, and otherwise a `ParallelEnv`.

    Each agent has its own spaces, without padding. A declared mask is `action_mask` in the observation, and
    any other is in info. Under a reward transform, an episode's raw return and its length are `r` and `l` in
    `raw_episode` of the agent's last info.

    Args:
        env: A batch of one world. Closing the result closes it.
        parallel: True asks for a `ParallelEnv`, and False for an `AECEnv`.
    """
    require_env(env, "to_pettingzoo")
    if not isinstance(parallel, bool | None):
        raise UsageError(f"parallel must be True, False or None, not {parallel!r}")
    import_extra("pettingzoo", "pettingzoo")
    from gymbal.trainers.pettingzoo.games import GymbalAECEnv, GymbalParallelEnv

    is_parallel = not env.spec.turn_based if parallel is None else parallel
    return GymbalParallelEnv(env) if is_parallel else GymbalAECEnv(env)
