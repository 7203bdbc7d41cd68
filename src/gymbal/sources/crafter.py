"""Crafter's envs and ids. They need no Gym."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.core.errors import UsageError, require_known, unknown
from gymbal.core.spec import Spec
from gymbal.sources._common.adapter import World
from gymbal.sources._common.introspection import layers_of
from gymbal.sources._common.options import Maker, Options
from gymbal.sources._common.signatures import require_no_options

_HAS_REWARD = {"CrafterReward-v1": True, "CrafterNoReward-v1": False}


def find(name: str, kwargs: Mapping[str, Any]) -> Maker:
    if name not in _HAS_REWARD:
        raise unknown("id", f"crafter:{name}", [f"crafter:{each}" for each in _HAS_REWARD])
    return partial(_make, name, kwargs)


def adapt(simulator: Any, options: Options) -> World:
    return _CrafterWorld(simulator)


def _make(name: str, kwargs: Mapping[str, Any]) -> Any:
    try:
        import crafter
    except ImportError as error:
        raise UsageError(f"cannot make crafter:{name}: {error}. Install it: pip install crafter") from error
    require_known(f"argument of {name}", kwargs, list(inspect.signature(crafter.Env).parameters))
    seed = int(np.random.default_rng().integers(2**31))  # Crafter would draw it from `np.random`
    return crafter.Env(**{"reward": _HAS_REWARD[name], "seed": seed, **kwargs})


class _OrderedSet(dict[Any, None]):
    """A set that keeps the order of its items."""

    def add(self, item: Any) -> None:
        self[item] = None

    def remove(self, item: Any) -> None:
        del self[item]


class _CrafterWorld(World):
    """The adapter of one env, which may be inside Crafter's `Recorder`."""

    def __init__(self, env: Any) -> None:
        spec = Spec(
            num_envs=1,
            observation_space=spaces.Box(0, 255, env.observation_space.shape, np.uint8),
            action_space=spaces.Discrete(env.action_space.n),
            max_episode_steps=layers_of(env)[-1]._length or None,
        )
        super().__init__(env, spec)
        self._picture: Any = None

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        require_no_options(options)
        core = self.unwrapped
        if seed is not None:
            core._seed, core._episode = seed, 0
        self._picture = self.env.reset()
        # Crafter picks the creature that vanishes from a set, whose order depends on addresses in memory.
        world = core._world
        chunks: dict[Any, _OrderedSet] = defaultdict(_OrderedSet)
        for each in world.objects:
            chunks[world.chunk_key(each.pos)].add(each)
        world._chunks = chunks
        return self._picture, {}

    def step(self, action: Any) -> Any:
        self._picture, reward, _, info = self.env.step(action)
        core = self.unwrapped
        is_dead, limit = info["discount"] == 0, core._length
        return self._picture, reward, is_dead, bool(limit and core._step >= limit), info

    def render(self) -> Any:
        """The latest observation. At night, Crafter's own `render` would use up the game's random numbers."""
        return self._picture
