"""The bases of the adapters for simulators of one world."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from gymbal.core.errors import SnapshotError, UsageError
from gymbal.core.layers import WRAPPERS_OBJECTS
from gymbal.core.spec import Spec
from gymbal.sources._common.introspection import layers_of, name_of
from gymbal.sources._common.seeding import IsolatedGenerators, make_lazy_generators
from gymbal.sources._common.set_attr_log import SetAttrLog
from gymbal.state import Encoded, get_state, prepare_state, reseed
from gymbal.state.matching import Restored
from gymbal.state.saving import Common


class Adapter:
    """The base of `World` and `Game`: one simulator `env` in a batch, whose one world `spec` describes.

    A snapshot holds the adapter's attributes, and so those of `env` and of all that it holds.
    """

    unsaved: tuple[str, ...] = ("spec", "simulator_name", "set_attr_log")
    """The attributes that a snapshot leaves out, and a restore leaves alone."""

    def __init__(self, env: Any, spec: Spec) -> None:
        self.env = env
        """The simulator."""
        self.spec = spec
        """The Spec of its one world."""
        self.simulator_name = name_of(env)
        """The classes of its layers, and its id. A snapshot with another name is refused."""
        self.set_attr_log = SetAttrLog()
        """What `set_attr` has set, which a restore sets again."""

    @property
    def unwrapped(self) -> Any:
        """The layer of `env` on which `set_attr` creates a new attribute."""
        return self.env.unwrapped if hasattr(self.env, "unwrapped") else layers_of(self.env)[-1]

    def render(self) -> Any:
        """Return an H x W x 3 uint8 picture. By default, rendering is refused."""
        raise UsageError(f"{type(self.env).__name__} cannot be rendered")

    def close(self) -> None:
        """Call the simulator's `close`, if it has one."""
        if hasattr(self.env, "close"):
            self.env.close()

    def save_world(self, episodes: bool, common: Common | None = None) -> Encoded:
        """Return the state of the world, for a snapshot.

        Args:
            episodes: If false, what cannot be saved is left out instead of refused.
            common: What the worlds of one snapshot have in common. An override passes it on.
        """
        make_lazy_generators(self.env)
        if episodes:
            self.set_attr_log.require_known_code(self)
        is_isolated = any(isinstance(held, IsolatedGenerators) for held in vars(self).values())
        refuses_draws = not (is_isolated or self.saves_itself)
        attributes = get_state(
            self,
            "",
            skip=self.unsaved,
            episodes=episodes,
            given=WRAPPERS_OBJECTS.get(),
            common=common,
            refuses_draws=refuses_draws,
        )
        return {
            "name": self.simulator_name,
            "set_attr": self.set_attr_log.get_state(),
            "attributes": attributes,
        }

    @property
    def saves_itself(self) -> bool:
        """Whether the adapter, or a layer of the simulator, has its own `gymbal_get_state`."""
        return any(hasattr(type(layer), "gymbal_get_state") for layer in (self, *layers_of(self.env)))

    def prepare_restore(
        self, state: Encoded, is_branch: bool, restored: Restored | None = None
    ) -> Callable[[], None]:
        """Check what `save_world` gave, and return the function that writes it. The check changes nothing.

        Args:
            state: The saved world.
            is_branch: Whether the restore was given `worlds`, so that what worlds share stays as it is.
            restored: The objects that this restore has matched in other worlds. An override passes it on.
        """
        if state is None:
            raise SnapshotError(f"the saved world is of another kind of simulator than {self.simulator_name}")
        if state["name"] != self.simulator_name:
            raise SnapshotError(f"the snapshot is of {state['name']}, but this is {self.simulator_name}")
        set_again = self.set_attr_log.prepare_state(state["set_attr"], self.env, self.unwrapped)
        given = None if is_branch else WRAPPERS_OBJECTS.get()
        write_attributes = prepare_state(
            self,
            state["attributes"],
            "",
            skip=self.unsaved,
            given=given,
            is_branch=is_branch,
            restored=restored,
        )

        def write() -> None:
            set_again()
            write_attributes()
            self.after_restore()

        return write

    def after_restore(self) -> None:
        """Bring up to date what a snapshot does not hold, such as a renderer or a cache."""

    def reseed_world(self, seed: int) -> None:
        """Give the world a new random future, in the middle of its episode."""
        reseed(self, seed, skip=self.unsaved)
        for held in vars(self).values():
            if isinstance(held, IsolatedGenerators):
                held.seed(int(np.random.SeedSequence([seed, 1]).generate_state(1)[0]))


class World(Adapter, ABC):
    """An adapter for a simulator of one world and one agent.

    A subclass writes `reset` and `step`. It need not check or copy anything: the batch checks each action,
    and checks and copies each result. A snapshot holds the adapter's attributes, and so the simulator's.

    Args:
        env: The simulator.
        spec: Its spaces and limits, with `num_envs=1`.
    """

    @abstractmethod
    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        """Start an episode, and return `(observation, info)`. Without a seed, the random stream goes on."""

    @abstractmethod
    def step(self, action: Any) -> Any:
        """Take one action, and return `(observation, reward, terminated, truncated, info)`."""
