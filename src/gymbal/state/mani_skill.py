"""ManiSkill's envs. Their physics cannot be saved exactly, so only what outlives an episode is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from gymbal.core.errors import SnapshotError
from gymbal.state import decode, encode
from gymbal.state.native import Encoded, Native, Write

_PLAIN = (bool, int, float, str, np.generic, np.ndarray, np.random.RandomState, np.random.Generator)
_OF_THE_SCENE = ("render_mode", "_reconfig_counter", "_batched_main_rng", "_batched_episode_rng")


def find_native(cls: type) -> Native | None:
    is_env = any(base.__module__ == "mani_skill.envs.sapien_env" for base in cls.__mro__)
    return _Env() if is_env else None


class _Env(Native):
    """A `BaseEnv`: its numbers, and the generators from which each world's next episodes come."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if episodes:
            raise SnapshotError("is a ManiSkill env, whose `scene` has a solver that cannot be saved exactly")
        return encode(obj._batched_main_rng.rngs, "_batched_main_rng")

    def attributes(self, obj: Any) -> Iterable[str]:
        return [name for name, x in vars(obj).items() if name not in _OF_THE_SCENE and isinstance(x, _PLAIN)]

    def prepare_state(self, obj: Any, state: Encoded) -> Write | None:
        generators = decode(state)
        if len(generators) != obj.num_envs:
            raise SnapshotError(f"had {len(generators)} worlds, but has {obj.num_envs} now")
        return lambda: setattr(obj._batched_main_rng, "rngs", generators)

    def reseed(self, obj: Any, seeds: np.random.SeedSequence) -> None:
        obj._batched_main_rng.rngs = list(map(np.random.RandomState, seeds.generate_state(obj.num_envs)))
