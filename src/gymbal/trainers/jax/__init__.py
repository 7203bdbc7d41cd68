"""Learners that are written in JAX, and jitted together with their env."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from gymbal.arrays.backend import is_jax_device
from gymbal.core.env import Env, require_env
from gymbal.core.errors import import_extra
from gymbal.core.text import require_no_text

if TYPE_CHECKING:
    from gymbal.trainers.jax.callback import CallbackFunctions
    from gymbal.trainers.jax.pure import PureFunctions


def to_jax(env: Env, *, info: Mapping[str, ArrayLike] | None = None) -> PureFunctions | CallbackFunctions:
    """The functions `reset(seed)` and `step(state, actions)` of an Env, for `jax.jit` and `scan`.

    Both give `(state, transition)`, where the transitions are those of `AutoReset`. For a JAX simulator the
    functions are pure, so `vmap` works too, and `env` is left as it is. Any other Env is stepped by an
    ordered callback. `is_pure` tells which.

    Args:
        env: The simulators, with their wrappers.
        info: An example of one row's value for each entry of info that a callback is to pass on, such as
            `{"success": False}`. JAX must know their shapes beforehand. Pure functions give all entries.

    Returns:
        An object with `reset`, `step`, `spec` and `is_pure`. Its `read_back(state)` gives `env` the moments
        and totals that a run has gathered in `state`.
    """
    require_env(env, "to_jax")
    require_no_text(env.spec.observation_space, "to_jax")
    import_extra("jax", "jax")
    from gymbal.core.jax import ImpureError, layers_of
    from gymbal.trainers.jax.callback import CallbackFunctions
    from gymbal.trainers.jax.pure import PureFunctions

    reason = "the env is not all in JAX"
    if all(is_jax_device(layer.spec.device) for layer in layers_of(env).values()):
        try:
            return PureFunctions(env)
        except ImpureError as error:
            reason = str(error)
            warnings.warn(f"to_jax steps this env by a callback, which is slower: {reason}", stacklevel=2)
    return CallbackFunctions(env, info or {}, reason)
