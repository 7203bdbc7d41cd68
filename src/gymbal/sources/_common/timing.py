"""The rate and the limit of a simulator's steps, under the wrappers that repeat an action."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from statistics import fmean
from typing import Any

from gymbal.sources._common.introspection import is_a, metadata_of, own_attribute

ATARI_FPS = 60

# By name, since several libraries have each of these classes, and users paste them into their programs.
REPEAT_COUNTS = {
    "AtariEnv": ("_frameskip",),
    "AtariPreprocessing": ("frame_skip",),
    "MaxAndSkipObservation": ("_skip",),
    "MaxAndSkipEnv": ("_skip",),
    "MaxAndSkipWrapper": ("_skip",),
    "RepeatAction": ("num_repeats",),
    "ActionRepeatWrapper": ("repeat", "action_repeat", "_num_repeats"),
    "FrameSkipV1": ("num_frames",),
    "FrameSkipParallelV1": ("num_frames",),
    "frame_skip_gym": ("num_frames",),
    "frame_skip_aec": ("num_frames",),
    "frame_skip_par": ("num_frames",),
}
"""The classes that take several inner steps in one, and the attributes that may say how many."""


def steps_per_second(layers: Sequence[Any]) -> float | None:
    """The rate of the outermost layer's steps, or None if no layer states one."""
    rate: float | None = None
    inner: dict[str, float] = {}
    for layer in reversed(layers):
        stated = _stated_rates(layer)
        # A wrapper mostly passes on what the layer inside it states, although its own steps are longer.
        if own := [each for source, each in stated.items() if inner.get(source) != each]:
            rate = own[0]
        elif rate and (repeats := fmean(_repeats(layer))) != 1:
            rate /= repeats
        inner |= stated
    return rate


def step_limit(
    layers: Sequence[Any], limiter: type | tuple[()] = object, limit: float = math.inf
) -> int | None:
    """The most steps of the outermost layer in an episode.

    `limit` is the innermost layer's, and each layer of the class `limiter` may add a `_max_episode_steps`.
    """
    for layer in reversed(layers):
        limit /= min(_repeats(layer))
        if isinstance(layer, limiter) and _is_positive(own := own_attribute(layer, "_max_episode_steps")):
            limit = min(limit, own)
    return None if math.isinf(limit) else math.ceil(limit)


def _repeats(layer: Any) -> Sequence[int]:
    """How many inner steps a step of `layer` takes: one number, or the two ends of a random range."""
    for cls in type(layer).__mro__:
        for name in REPEAT_COUNTS.get(cls.__name__, ()):
            if count := own_attribute(layer, name):
                return count if isinstance(count, tuple) else [count]
    return [1]


def _stated_rates(layer: Any) -> dict[str, float]:
    """The rates that `layer` states or passes on, by their source. The most reliable comes first."""
    rates = {}
    # ALE's metadata says 30 whatever its frame skip, and Shimmy's holds dm_control's milliseconds.
    if any(cls.__name__ == "AtariEnv" for cls in type(layer).__mro__):
        rates["ale"] = ATARI_FPS / fmean(_repeats(layer))
    if callable(timestep := _peek(layer, "control_timestep")):
        rates["dm_control"] = 1 / timestep()
    # highway-env's metadata is of videos at double speed.
    if is_a(layer, "highway_env.envs.common.abstract:AbstractEnv"):
        rates["highway"] = layer.config["policy_frequency"]
    metadata = metadata_of(layer)
    rates["metadata"] = metadata.get("render_fps", metadata.get("video.frames_per_second"))
    rates["maniskill"] = _peek(layer, "control_freq")
    return {source: rate for source, rate in rates.items() if _is_positive(rate)}


def _peek(layer: Any, name: str) -> Any:
    """An optional attribute. A simulator that is built in its first reset may fail to give it yet."""
    try:
        return getattr(layer, name, None)
    except Exception:
        return None


def _is_positive(number: Any) -> bool:
    return isinstance(number, Real) and 0 < float(number) < math.inf
