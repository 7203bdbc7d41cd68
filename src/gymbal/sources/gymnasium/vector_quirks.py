"""What is known about particular Gymnasium vector envs and their wrappers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import (
    AsyncVectorEnv,
    AutoresetMode,
    SyncVectorEnv,
    VectorObservationWrapper,
    VectorWrapper,
)
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError
from gymbal.sources._common.introspection import is_a, wrappers_of
from gymbal.sources._common.vectorized import guard

IGNORES_MASK = (
    "this vector env ignores options['reset_mask'], and cannot restart one world alone: give gymbal.make "
    "the id of the single env, or use gymnasium.make_vec(..., vectorization_mode='sync')"
)
OTHER_MODE = "make the vector env with autoreset_mode NEXT_STEP or DISABLED"
_WITHOUT_MASK = (
    "gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv",
    "gymnasium.envs.functional_jax_env:FunctionalJaxVectorEnv",
)


def is_ale(core: Any) -> bool:
    return is_a(core, "ale_py.vector_env:AtariVectorEnv")


def mode_of(env: Any) -> AutoresetMode:
    # The attribute comes first: envs of one class may share a metadata dict, and overwrite each other's mode.
    declared = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(declared)
    except ValueError:
        raise UsageError(
            f"{type(env.unwrapped).__name__} does not say when it restarts a world: set "
            f"metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode, not {declared!r}"
        ) from None


def limit_of(core: Any) -> int | None:
    if not isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        limit = getattr(core, "max_episode_steps", None)
        return limit if isinstance(limit, int) else None
    if not all(guard("get_attr", core.call, "has_wrapper_attr", "_max_episode_steps")):
        return None
    return int(max(guard("get_attr", core.get_attr, "_max_episode_steps")))


def require_exact(env: Any, mode: AutoresetMode) -> None:
    """Refuse what is known to lose a step, an action or an observation."""
    core, needs_mask = env.unwrapped, env.num_envs > 1 and mode is not AutoresetMode.SAME_STEP
    name = type(core).__name__
    if is_a(core, "envpool.python.envpool:EnvPoolMixin"):
        raise UsageError("an EnvPool cannot be seeded inside a vector wrapper: pass the pool itself")
    if needs_mask and is_a(core, *_WITHOUT_MASK):
        raise UsageError(f"{name}: {IGNORES_MASK}")
    if is_ale(core) and core.batch_size != core.num_envs:
        raise UsageError(f"{name} steps only some worlds at a time: make it without batch_size")
    if isinstance(core, AsyncVectorEnv) and mode is AutoresetMode.NEXT_STEP and not core.shared_memory:
        raise UsageError(
            f"{name} with shared_memory=False drops the first action after a reset in NEXT_STEP: "
            "make it with shared_memory=True, or with autoreset_mode DISABLED"
        )
    for layer in wrappers_of(env, VectorWrapper):
        if needs_mask and isinstance(layer, NormalizeObservation):
            raise UsageError(
                "the vector wrapper NormalizeObservation cannot restart one world alone: "
                "take it off, and normalise in a gymbal pipeline"
            )
        if mode is AutoresetMode.SAME_STEP and type(layer).step is VectorObservationWrapper.step:
            raise UsageError(f"{type(layer).__name__} does not transform 'final_obs': {OTHER_MODE}")


@contextmanager
def keeping_wrapper_rows(env: Any, kept: Array) -> Iterator[None]:
    """These wrappers never see a reset mask, since the env inside removes it, and so clear every world."""
    saved = [
        (layer, name, value[kept])
        for layer in wrappers_of(env, VectorWrapper)
        if isinstance(layer, RecordEpisodeStatistics | NormalizeReward) and kept.any()
        for name, value in vars(layer).items()
        if isinstance(value, np.ndarray) and value.shape == kept.shape
    ]
    yield
    for layer, name, values in saved:
        getattr(layer, name)[kept] = values
