"""A look into a simulator: its wrappers, their attributes and their classes."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any

_INNER = ("env", "_env", "_environment", "aec_env")
"""Where the wrappers of Gym, dm_control, DI-engine, Acme, ManiSkill and PettingZoo keep what they wrap."""
_ABSENT = object()


def layers_of(env: Any) -> list[Any]:
    """`env` and all that it wraps, the outermost first, whatever their classes."""
    layers = [env]
    for layer in layers:
        held = (_own(layer, name) for name in _INNER)
        inner = next((x for x in held if hasattr(x, "step") and hasattr(x, "reset")), None)
        if inner is not None and not any(inner is seen for seen in layers):
            layers.append(inner)
    return layers


def wrappers_of(env: Any, wrapper: Any) -> Iterator[Any]:
    """The outer layers, as far as they are of the class `wrapper`."""
    while isinstance(env, wrapper):
        yield env
        env = env.env


def is_a(simulator: object, *classes: str) -> bool:
    """Each is `module:Class`. Only a module that is loaded can have instances, so none is imported."""
    places = (each.partition(":") for each in classes)
    return any(isinstance(simulator, getattr(sys.modules.get(at), name, ())) for at, _, name in places)


class Layered:
    """An adapter's attributes, found in whichever wrapper of `env` has them."""

    env: Any

    def layers(self) -> list[Any]:
        """They are looked up each time, since DI-engine builds them late."""
        return layers_of(self.env)

    def has_attr(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in self.layers())

    def get_attr(self, name: str) -> Any:
        return next(getattr(layer, name) for layer in self.layers() if hasattr(layer, name))

    def set_attr(self, name: str, value: Any) -> None:
        # Wrappers forward reads but not writes: a value set on one would never reach the simulator.
        layers = self.layers()
        setattr(next((layer for layer in layers if _takes_writes(layer, name)), layers[-1]), name, value)

    def close(self) -> None:
        self.env.close()


def _own(layer: Any, name: str) -> Any:
    """An attribute that is not forwarded from further in, or None. It may be in a slot."""
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return None


def _takes_writes(layer: Any, name: str) -> bool:
    found = inspect.getattr_static(layer, name, _ABSENT)
    return found is not _ABSENT and not (isinstance(found, property) and found.fset is None)
