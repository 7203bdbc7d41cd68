"""The providers of worlds for DI-engine's envs and managers, and the lease by which each holds its own."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from ding.envs import BaseEnvTimestep

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.core.arguments import check_int
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.trainers._common.choices import from_zero
from gymbal.trainers._common.dense_rows import Dead
from gymbal.trainers._common.guard import Guard
from gymbal.trainers.ding.batch import DingBatch, Folder
from gymbal.trainers.ding.data import old_space

_FACTORY = "give to_ding a function, such as `lambda num_envs: gymbal.make(source, num_envs)`"
_MADE: WeakValueDictionary[int, Env] = WeakValueDictionary()
"""The Envs that factories have returned, by id."""


class SharedEnv:
    """A provider that lends out the worlds of one live Env, and closes it when the last comes back."""

    def __init__(self, env: Env, dead: Dead) -> None:
        self._batch, self._process = DingBatch(env, dead), os.getpid()
        self.spec: Spec | None = env.spec

    def take(self, count: int, may_idle: bool) -> tuple[DingBatch, Array]:
        if os.getpid() != self._process:
            raise UsageError(f"a live Env cannot serve another process: {_FACTORY}")
        free = np.flatnonzero(~self._batch.is_lent)
        if len(free) < count:
            raise UsageError(
                f"{count} more worlds are needed, but {len(free)} of this Env's {len(self._batch.is_lent)} "
                f"are free: make it with collector_env_num + evaluator_env_num worlds, or {_FACTORY}"
            )
        self._batch.is_lent[free[:count]] = True
        return self._batch, free[:count]

    def close_unless_lent(self) -> None:
        if not self._batch.is_lent.any():
            self._batch.close()


class EnvFactory:
    """A provider that makes a new Env for each lease."""

    def __init__(self, function: Callable[..., Env], dead: Dead) -> None:
        self._function, self._dead = function, dead
        self.spec: Spec | None = None
        """The spec of its latest Env."""

    def take(self, count: int, may_idle: bool) -> tuple[DingBatch, Array]:
        """A new batch. It may be larger if `may_idle`: a config's collector and evaluator differ in size."""
        batch = self.make(count)
        if batch.spec.num_envs < count or (batch.spec.num_envs > count and not may_idle):
            batch.close()
            raise UsageError(
                f"the factory made {batch.spec.num_envs} worlds, where DI-engine needs {count}: "
                f"{_FACTORY}. A batch that you pass as it is gives an env manager"
            )
        return batch, np.arange(count)

    def make(self, count: int) -> DingBatch:
        env = _call(self._function, count)
        require_env(env, "to_ding")
        if id(env.unwrapped) in _MADE:
            raise UsageError(
                "a factory must make a new Env at each call: pass a live one to to_ding as it is"
            )
        _MADE[id(env.unwrapped)] = env.unwrapped
        try:
            batch = DingBatch(env, self._dead)
        except UsageError:
            env.close()
            raise
        self.spec = env.spec
        return batch


def _call(function: Callable[..., Env], count: int) -> Env:
    parameters = inspect.signature(function).parameters
    named = parameters.get("num_envs")
    if named and named.kind is not named.POSITIONAL_ONLY:
        return function(num_envs=count)
    needs_one = any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters.values())
    return function(count) if needs_one else function()


class WorldLease:
    """The hold of one env or manager on `count` worlds, from when they are first needed.

    Seeds and folders outlast a `close`. Its worlds and rows are numbered from 0. `is_registered` says that
    DI-engine itself built the env.
    """

    def __init__(self, provider: SharedEnv | EnvFactory, count: int, is_registered: bool = False) -> None:
        self.provider, self.count, self._is_registered = provider, count, is_registered
        self._held: tuple[DingBatch, Array] | None = None
        self._folders: dict[int, Folder] = {}
        self._next_seeds: dict[int, int] = {}
        self._streams: dict[int, np.random.Generator] = {}
        """For the worlds with a dynamic seed, the seeds of later simulators."""

    @property
    def is_running(self) -> bool:
        return self._held is not None

    @property
    def spec(self) -> Spec:
        # DI-engine's managers ask an extra env for the spaces, and never close it.
        if self.provider.spec is None and self._is_registered and isinstance(self.provider, EnvFactory):
            self.provider.make(self.count).close()
        return self.provider.spec or self.start()[0].spec

    @property
    def guard(self) -> Guard:
        return self._running()[0].guard

    @cached_property
    def spaces(self) -> tuple[Any, Any, Any]:
        """The spaces of the observation, the action and the reward."""
        spec = self.spec
        return (
            old_space(spec.observation_space),
            old_space(from_zero(spec.action_space), True),
            old_space(spec.reward_space),
        )

    def start(self) -> tuple[DingBatch, Array]:
        if self._held is None:
            self._held = self.provider.take(self.count, self._is_registered)
        return self._held

    def seed(self, world: int, seed: int, is_dynamic: bool) -> None:
        self._next_seeds[world] = check_int("seed", seed, 0)
        self._streams.pop(world, None)
        if is_dynamic:
            self._streams[world] = np.random.default_rng([seed, 1])

    def record_videos(self, folders: dict[int, Folder]) -> None:
        self._folders |= folders

    def reset(self, ids: Array, options: dict[str, Any] | None) -> list[Any]:
        batch, numbers = self.start()
        spec = batch.spec
        chosen = set((ids // len(spec.agents)).tolist()) & self._next_seeds.keys()
        if chosen - self._streams.keys() and spec.num_envs > 1 and not spec.can_reseed:
            raise UsageError(
                "dynamic_seed=False seeds each world at each of its resets, but these worlds cannot be "
                "seeded one by one: use one world, as with evaluator_env_num=1"
            )
        if self._folders:
            batch.record_videos({int(numbers[world]): folder for world, folder in self._folders.items()})
        seeds = {int(numbers[world]): self._next_seeds[world] for world in chosen}
        observations = batch.reset(self._rows(ids), seeds, options)
        for world in chosen & self._streams.keys():
            del self._next_seeds[world]
        return observations

    def can_restart_at_once(self, ids: Array) -> bool:
        """Whether `ids` are all rows of the batch, and their resets need no seed and no new video."""
        return len(ids) == self._running()[0].spec.rows and not (self._next_seeds or self._folders)

    def step(
        self, ids: Array, actions: list[Any], restart: bool = False
    ) -> tuple[list[BaseEnvTimestep], list[Any]]:
        batch, _ = self._running()
        return batch.step(self._rows(ids), actions, restart)

    def infos(self) -> list[Info]:
        batch, _ = self._running()
        return [batch.infos[row] for row in self._rows(np.arange(self.count * len(batch.spec.agents)))]

    def render(self, world: int) -> Array:
        batch, numbers = self._running()
        return batch.render(int(numbers[world]))

    def close(self) -> None:
        if self._held is not None:
            (batch, numbers), self._held = self._held, None
            batch.is_lent[numbers] = False
            for world, stream in self._streams.items():
                self._next_seeds.setdefault(world, int(stream.integers(2**31)))
            if not batch.is_lent.any():
                batch.close()
        elif isinstance(self.provider, SharedEnv) and not self._is_registered:
            self.provider.close_unless_lent()

    def _running(self) -> tuple[DingBatch, Array]:
        if self._held is None:
            raise UsageError("this env is not running: call reset() first")
        return self._held

    def _rows(self, ids: Array) -> Array:
        batch, numbers = self._running()
        agents = len(batch.spec.agents)
        rows: Array = numbers[ids // agents] * agents + ids % agents
        return rows
