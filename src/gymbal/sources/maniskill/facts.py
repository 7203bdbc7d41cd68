"""The Spec and the pictures of a ManiSkill env, under any wrappers."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_numpy
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.sources._common.introspection import layers_of
from gymbal.sources._common.timing import step_limit, steps_per_second


def describe(env: Any, **facts: Any) -> Spec:
    return Spec(
        num_envs=env.unwrapped.num_envs,
        observation_space=_row_space(env, "observation_space"),
        action_space=_row_space(env, "action_space"),
        max_episode_steps=step_limit(layers_of(env)),
        render_fps=steps_per_second(layers_of(env)),
        **facts,
    )


def _row_space(env: Any, name: str) -> Any:
    """The space of one row. Gymnasium's wrappers change only the batched one."""
    base = env.unwrapped
    for layer in layers_of(env):
        if layer is base or f"single_{name}" in vars(layer):
            break
        if (space := vars(layer).get(f"_{name}")) is not None:
            # The actions of a lone world have no batch axis.
            return space if name == "action_space" and base.num_envs == 1 else _first_row(space)
    return getattr(layer, f"single_{name}")


def _first_row(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _first_row(part)) for name, part in space.items()])
    if not (isinstance(space, spaces.Box) and space.shape):
        raise UsageError(f"a wrapper's {space} has no batch axis: give it a single_ space too")
    return spaces.Box(np.asarray(space.low[0]), np.asarray(space.high[0]), dtype=space.dtype.type)


def refuse_env_idx(options: dict[str, Any] | None) -> None:
    if options and "env_idx" in options:
        raise UsageError("choose the worlds of a reset by `where`, not by the option env_idx")


def frames(env: Any) -> Array:
    base = env.unwrapped
    if base.render_mode == "human":
        raise UsageError("cannot render a simulator whose render_mode is 'human': use call('render')")
    if hasattr(base, "backend") and base.backend.render_device is None:
        raise UsageError("cannot render a simulator whose render_backend is 'none'")
    return np.asarray(to_numpy(base.render_rgb_array() if base.render_mode is None else env.render()))
