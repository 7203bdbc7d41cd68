"""An Env for DI-engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gymbal.core.env import Env, require_env
from gymbal.core.errors import import_extra
from gymbal.trainers._common.dense_rows import Dead, check_dead
from gymbal.trainers._common.refusals import check_name


def to_ding(env: Env | Callable[..., Env], *, name: str | None = None, dead: Dead = "refuse") -> Any:
    """DI-engine's BaseEnv for one row, and its env manager for more, with an env for each row.

    Args:
        env: A batch, or a factory, `env()` or `env(num_envs)`, which gives a BaseEnv of one world. A factory
            is called only when the simulator is needed, and again by a `reset` after `close`.
        name: Also register a type of env and a type of env manager, for a config to name. Each env or manager
            that DI-engine builds then calls the factory, or takes worlds of its own out of the batch, which
            so needs `collector_env_num + evaluator_env_num` of them.
        dead: With "pad", the row of an agent who has left shows zeros until its world ends. By default that
            is refused.
    """
    if isinstance(env, Env) or not callable(env):
        require_env(env, "to_ding")
    check_dead(dead)
    check_name(name)
    import_extra("ding.envs", "ding", "DI-engine")
    from gymbal.trainers.ding.envs import DingEnv, DingManager, register
    from gymbal.trainers.ding.providers import EnvFactory, SharedEnv, WorldLease

    provider = SharedEnv(env, dead) if isinstance(env, Env) else EnvFactory(env, dead)
    if name is not None:
        register(name, provider)
    if isinstance(env, Env) and env.spec.rows > 1:
        return DingManager(WorldLease(provider, env.spec.num_envs))
    return DingEnv(WorldLease(provider, 1))
