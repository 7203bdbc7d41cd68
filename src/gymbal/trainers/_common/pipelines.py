"""What the pipelines around an Env do, as far as this process can see them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gymbal.core.env import Env
from gymbal.transforms.base import Transform
from gymbal.transforms.builtin.scaling import Scale
from gymbal.wrappers.chunked import Chunked
from gymbal.wrappers.transformed import Transformed

RAW_EPISODE = "raw_episode"
"""Where rewards are changed, this entry of a last step's info has the raw return `r` and the length `l`."""


def changes_rewards(env: Env) -> bool:
    return "reward" in changed_keys(env)


def changed_keys(env: Env) -> list[str]:
    return [key for stage in _stages(env) for key in stage._writes()]


def reward_gain(env: Env) -> float:
    """The factor from `move_reward`, which is raw, to reward.

    It is 0 under any transform but a Scale, since no other has a meaning for a part of a row's reward.
    """
    sample = {"reward": np.ones((), np.float32)}
    for stage in _stages(env):
        if "reward" in stage.keys:
            if not isinstance(stage, Scale):
                return 0
            sample = stage(sample)
    return float(sample["reward"])


def learns(env: Env) -> bool:
    training = (x for x in _layers(env) if isinstance(x, Transformed) and x._live._call.is_training)
    return any(stage._learns for layer in training for stage in layer.pipeline.transforms)


def _stages(env: Env) -> Iterator[Transform]:
    for layer in _layers(env):
        if isinstance(layer, Transformed | Chunked):
            yield from layer.pipeline.transforms


def _layers(env: object) -> Iterator[Env]:
    while isinstance(env, Env):
        yield env
        env = getattr(env, "env", None)
