"""ManiSkill's envs. Their physics cannot be saved exactly, so only what outlives an episode is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gymbal.core.errors import SnapshotError
from gymbal.state import decode, encode
from gymbal.state.native import Encoded, Native, Write

_PLAIN = (
    bool,
    int,
    float,
    str,
    np.generic,
    np.ndarray,
    torch.Tensor,
    np.random.RandomState,
    np.random.Generator,
)
_OF_THE_SCENE = ("render_mode", "_reconfig_counter", "_batched_main_rng", "_batched_episode_rng")


def find_native(cls: type) -> Native | None:
    is_env = any(base.__module__ == "mani_skill.envs.sapien_env" for base in cls.__mro__)
    return _Env() if is_env else None


class _Env(Native):
    """A `BaseEnv`: its numbers, and the generators from which each world's next episodes come."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if episodes:
            raise SnapshotError("is a ManiSkill env, whose `scene` has a solver that cannot be saved exactly")
        return encode(getattr(obj._batched_main_rng, "rngs", None), "_batched_main_rng")

    def attributes(self, obj: Any) -> Iterable[str]:
        return [name for name, x in vars(obj).items() if name not in _OF_THE_SCENE and _is_plain(x)]

    def prepare_state(self, obj: Any, state: Encoded) -> Write | None:
        if (generators := decode(state)) is None:
            return None
        if len(generators) != obj.num_envs:
            raise SnapshotError(f"had {len(generators)} worlds, but has {obj.num_envs} now")
        return lambda: setattr(obj._batched_main_rng, "rngs", generators)

    def reseed(self, obj: Any, seeds: np.random.SeedSequence) -> None:
        if obj._batched_main_rng is not None:
            obj._batched_main_rng.rngs = list(map(np.random.RandomState, seeds.generate_state(obj.num_envs)))


def _is_plain(value: Any) -> bool:
    """Whether it is made of numbers and generators. An empty container may be waiting for actors."""
    if type(value) in (list, tuple, dict):
        return bool(value) and all(map(_is_plain, value.values() if type(value) is dict else value))
    return isinstance(value, _PLAIN)
