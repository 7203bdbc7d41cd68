"""Snapshots of a Gymnasium vector env, whose worlds are saved and restored together."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from gymbal.arrays.backend import Array
from gymbal.core.errors import SnapshotError, UsageError
from gymbal.core.layers import WRAPPERS_OBJECTS
from gymbal.core.spec import Spec
from gymbal.core.world_state import WorldState
from gymbal.sources._common.adapter import Adapter
from gymbal.sources._common.attributes import answer
from gymbal.sources._common.introspection import wrappers_of
from gymbal.sources._common.seeding import make_lazy_generators
from gymbal.sources.gymnasium.vector_quirks import answer_async, is_ale
from gymbal.state import Encoded, decode, encode, get_state, note_built, prepare_state, reseed

_OPAQUE = (
    "{} keeps its worlds where gymbal cannot save them: give gymbal.make the single env and `workers`, "
    "or pass episodes=False"
)


class VectorState:
    """The state of the vector env `env`. It also does `set_attr`, since a snapshot holds what that set."""

    def __init__(self, env: Any, spec: Spec) -> None:
        self._env, self._core, self._count = env, env.unwrapped, spec.num_envs
        self.is_opaque = isinstance(self._core, AsyncVectorEnv) or is_ale(self._core)
        """Its worlds are in other processes or in C++. Only its wrappers are saved, and no episodes."""
        singles = self._core.envs if isinstance(self._core, SyncVectorEnv) else ()
        self.worlds = [Adapter(each, spec) for each in singles]
        self._originals: dict[str, list[Any]] = {}
        """What each name of an AsyncVectorEnv's worlds held before it was first set."""
        for simulator in () if self.is_opaque else singles or [env]:
            note_built(simulator)

    def answer(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        """Do `get_attr`, `set_attr` or `call`."""
        if self.worlds:
            return answer(method, args, self.worlds, where)
        if not isinstance(self._core, AsyncVectorEnv):
            raise UsageError(
                f"{type(self._core).__name__} has no simulator for each world, so {method} cannot "
                "reach one: use the vector env itself"
            )
        if not where.any():
            return []
        before = {}
        if method == "set_attr" and args[0] not in self._originals:
            with suppress(UsageError):  # for an unknown name, `set_attr` has the better message
                before[args[0]] = self._read(args[0])
        results = answer_async(self._core, method, args, where)
        self._originals |= before
        return results

    def get(self, episodes: bool) -> WorldState:
        if episodes and self.is_opaque:
            raise SnapshotError(_OPAQUE.format(type(self._core).__name__))
        for simulator in [self._env, *(world.env for world in self.worlds)]:
            make_lazy_generators(simulator)
        given = WRAPPERS_OBJECTS.get()
        parts = [
            get_state(x, type(x).__name__, skip=skip, episodes=episodes, given=given, refuses_draws=True)
            for x, skip in self._parts()
        ]
        group = secrets.token_hex(8) if parts else None
        return {
            "vector": [parts, *[None] * (self._count - 1)] if parts else [[]] * self._count,
            "group": [[group, world, self._count] for world in range(self._count)],
            "set_attr": [world.set_attr_log.get_state() for world in self.worlds] or self._read_all(),
        }

    def prepare(self, state: WorldState, where: Array) -> list[Callable[[], None]]:
        """Check what `get` gave, and return the functions that write it."""
        parts, group = self._parts(), state["group"][0][0]
        is_whole = where.all() and state["group"] == [[group, w, self._count] for w in range(self._count)]
        if parts and not is_whole:
            raise SnapshotError(
                f"the {self._count} worlds of this {type(self._env).__name__} share their state, so they "
                "are restored only together and in their order: to branch, give gymbal.make the single env"
            )
        writes = [
            world.set_attr_log.prepare_state(saved, world.env, world.unwrapped)
            for world, saved in zip(self.worlds, state["set_attr"], strict=False)
        ]
        if isinstance(self._core, AsyncVectorEnv):
            writes.append(lambda: self._write_all(state["set_attr"], where))
        given = None if "batch.is_branch" in state else WRAPPERS_OBJECTS.get()
        return writes + [
            prepare_state(part, saved, type(part).__name__, skip=skip, given=given)
            for (part, skip), saved in zip(parts, state["vector"][0], strict=True)
        ]

    def reseed(self, seeds: list[int]) -> None:
        for index, (part, skip) in enumerate(self._parts()):
            reseed(part, int(np.random.SeedSequence([index, *seeds]).generate_state(1)[0]), skip=skip)

    def _parts(self) -> list[tuple[Any, tuple[str, ...]]]:
        """The objects that are saved, each with the attributes that are not."""
        if self.is_opaque:
            return [(layer, ("env", "step")) for layer in wrappers_of(self._env, VectorWrapper)]
        return [(self._env, ())]

    def _read(self, name: str) -> list[Any]:
        return answer_async(self._core, "get_attr", (name,), np.ones(self._count, bool))

    def _read_all(self) -> list[dict[str, Encoded]]:
        """The present values of the names that were set in an AsyncVectorEnv, for each world."""
        worlds: list[dict[str, Encoded]] = [{} for _ in range(self._count)]
        for name in self._originals:
            for saved, value in zip(worlds, self._read(name), strict=True):
                with suppress(SnapshotError):
                    saved[name] = encode(value, name)
        return worlds

    def _write_all(self, worlds: list[dict[str, Encoded]], where: Array) -> None:
        for world in np.flatnonzero(where).tolist():
            values = {name: originals[world] for name, originals in self._originals.items()}
            values |= {name: decode(saved) for name, saved in worlds[world].items()}
            for name, value in values.items():
                self.answer("set_attr", (name, value, False), np.arange(self._count) == world)
