"""Statistics from the live normalisers of SB3 and Gymnasium."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium.wrappers.vector
import numpy as np

from gymbal.arrays.coefficients import VARIANCE_FLOOR
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Transform
from gymbal.transforms.builtin.running import Learned, NormalizeReward, RunningNormalize
from gymbal.transforms.spaces import Spaces, flatten_spaces


def from_sb3(env: Any) -> tuple[list[Transform], Spaces]:
    """The stages and the spaces of each `VecNormalize` in `env`, the innermost first."""
    from stable_baselines3.common.vec_env import VecNormalize

    found = [layer for layer in _layers(env, "venv") if isinstance(layer, VecNormalize)]
    if not found or found[-1].__dict__.get("venv") is None:
        raise UsageError(f"{type(env).__name__} has no VecNormalize around a live env")
    if sum(layer.norm_obs for layer in found) > 1:
        raise UsageError("the env has two VecNormalize wrappers for observations: pass the inner one")
    spaces, stages = {"observation": found[-1].venv.observation_space}, list[Transform]()
    for layer in reversed(found):
        if layer.norm_obs:
            rms, spaces = layer.obs_rms, {"observation": layer.venv.observation_space}
            named = rms.items() if isinstance(rms, dict) else ()
            moments = {f"observation.{name}": each for name, each in named} or {"observation": rms}
            stage = RunningNormalize(list(moments), layer.clip_obs).bind(spaces)
            stages.append(_with_moments(stage, moments, layer.epsilon))
        if layer.norm_reward:
            rewards = NormalizeReward(layer.gamma, layer.clip_reward)
            stages.append(_with_moments(rewards, {"reward": layer.ret_rms}, layer.epsilon))
    return stages, flatten_spaces(spaces)


def from_gymnasium(env: Any) -> tuple[list[Transform], Spaces | None]:
    """The stages and the spaces of Gymnasium's normalisers in `env`, the innermost first."""
    single, vector = gymnasium.wrappers, gymnasium.wrappers.vector
    spaces, stages = None, list[Transform]()
    for layer in reversed(list(_layers(env, "env"))):
        if isinstance(layer, single.NormalizeObservation | vector.NormalizeObservation):
            if spaces is not None:
                raise UsageError("the env has two NormalizeObservation wrappers: pass the inner one")
            inner: Any = layer.env
            is_vector = isinstance(inner, gymnasium.vector.VectorEnv)
            spaces = {"observation": inner.single_observation_space if is_vector else inner.observation_space}
            stage = RunningNormalize("observation", None).bind(spaces)
            stages.append(_with_moments(stage, {"observation": layer.obs_rms}, layer.epsilon))
        elif isinstance(layer, single.NormalizeReward | vector.NormalizeReward):
            stages.append(
                _with_moments(NormalizeReward(layer.gamma, None), {"reward": layer.return_rms}, layer.epsilon)
            )
    if not stages:
        raise UsageError(f"{type(env).__name__} has no NormalizeObservation or NormalizeReward")
    return stages, spaces


def _layers(env: Any, inner: str) -> Iterator[Any]:
    """`env` and each wrapper inside it, which the attribute `inner` links."""
    while env is not None:
        yield env
        env = getattr(env, "__dict__", {}).get(inner)


def _with_moments(stage: Learned, moments: dict[str, Any], epsilon: float) -> Learned:
    """The stage, with another library's moments. An epsilon other than ours goes into the variance."""
    tables = {}
    for key, each in moments.items():
        mean, variance = (np.ravel(part).astype(float) for part in (each.mean, each.var))
        squares = np.maximum(variance + (epsilon - VARIANCE_FLOOR), 0) * each.count
        tables[key] = np.array([np.full_like(mean, each.count), mean, squares])
    stage.set_state(tables)
    return stage
