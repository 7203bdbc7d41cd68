"""An adapter's snapshot: that of its Env, with one more layer for the adapter's own state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from gymbal.arrays.backend import Array
from gymbal.arrays.branching import choose_worlds
from gymbal.arrays.masks import has_all
from gymbal.core.arguments import Seed
from gymbal.core.env import Env
from gymbal.core.restoring import Worlds, plan_restore, require_snapshot
from gymbal.core.snapshot import Layer, Snapshot
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState
from gymbal.state import decode, encode
from gymbal.trainers._common.guard import Guard


class Restored(NamedTuple):
    """What an adapter takes up after a restore."""

    step: Step
    where: Array
    """`[num_envs]` bool: the worlds that were replaced."""
    by_world: WorldState
    """Its state for each world or row, in arrays of its own. A world that starts anew has zeros or None."""
    shared: dict[str, Any] | None
    """The rest of its state, or None if `worlds` was given."""


@dataclass(frozen=True)
class Snapshots:
    """The `snapshot` and `restore` of the adapter `name`."""

    env: Env
    guard: Guard
    name: str

    def take(self, episodes: bool, by_world: WorldState, **shared: Any) -> Snapshot:
        if episodes:
            self.guard.check()
        own = {key: entries.copy() for key, entries in by_world.items()} if episodes else {}
        layer = Layer(self.name, own, encode(shared, self.name))
        return self.env.snapshot(episodes=episodes).with_layer(layer)

    def restore(self, saved: Snapshot, worlds: Worlds, seed: Seed, by_world: WorldState) -> Restored:
        """`by_world` is the adapter's present state, which stays in the worlds that are left alone."""
        require_snapshot(saved)
        inner, layer = saved.pop_layer(self.name)
        request = plan_restore(inner, self.env.spec.num_envs, worlds, seed)
        index, shared = request.index, decode(layer.shared)
        chosen = {key: index.take(x) if index else x for key, x in layer.by_world.items()}
        by_world = choose_worlds(request.where, chosen, by_world)
        with self.guard.call(resets_all=has_all(request.where)):
            step = self.env.restore(inner, worlds=worlds, seed=seed)
        return Restored(step, request.where, by_world, None if index else shared)
