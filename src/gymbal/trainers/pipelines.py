"""What the pipelines around an Env do, as far as this process can see them."""

from __future__ import annotations

from collections.abc import Iterator

from gymbal.core.env import Env
from gymbal.wrappers.transformed import Transformed


def changes_rewards(env: Env) -> bool:
    return "reward" in changed_keys(env)


def changed_keys(env: Env) -> list[str]:
    return [key for layer in _layers(env) for stage in layer.pipeline.transforms for key in stage._writes()]


def learns(env: Env) -> bool:
    training = (layer for layer in _layers(env) if layer._live._call.is_training)
    return any(stage._learns for layer in training for stage in layer.pipeline.transforms)


def _layers(env: object) -> Iterator[Transformed]:
    while isinstance(env, Env):
        if isinstance(env, Transformed):
            yield env
        env = getattr(env, "env", None)
