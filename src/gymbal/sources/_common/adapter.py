"""The bases of the adapters for simulators of one world."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.sources._common.introspection import layers_of


class Adapter:
    """What stands for the simulator `env` in a batch. `spec` describes its one world."""

    def __init__(self, env: Any, spec: Spec) -> None:
        self.env, self.spec = env, spec

    @property
    def unwrapped(self) -> Any:
        """The layer of `env` on which `set_attr` creates a new attribute."""
        return self.env.unwrapped if hasattr(self.env, "unwrapped") else layers_of(self.env)[-1]

    def render(self) -> Any:
        """Returns an H x W x 3 uint8 picture."""
        raise UsageError(f"{type(self.env).__name__} cannot be rendered")

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class World(Adapter, ABC):
    """An adapter for a simulator of one world and one agent.

    It need not check or copy anything: the batch checks each action, and checks and copies each result.
    """

    @abstractmethod
    def reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        """Returns `(observation, info)`."""

    @abstractmethod
    def step(self, action: Any) -> Any:
        """Returns `(observation, reward, terminated, truncated, info)`."""
