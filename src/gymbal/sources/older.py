"""What the sources for dm_env, old Gym and DI-engine share."""

from __future__ import annotations

import importlib
import inspect
import random
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from gymbal.core.errors import UsageError, unknown

T = TypeVar("T")

_INNER = ("env", "_env", "_environment")
"""Where the wrappers of Gym, dm_control, DI-engine and Acme keep what they wrap."""
_ABSENT = object()


class Layered:
    """An adapter's attributes, found in whichever wrapper of `env` has them."""

    env: Any

    def layers(self) -> list[Any]:
        """The outermost comes first. They are looked up each time, since DI-engine builds them late."""
        layers = [self.env]
        for layer in layers:
            held = (_own(layer, name) for name in _INNER)
            inner = next((x for x in held if hasattr(x, "step") and hasattr(x, "reset")), None)
            if inner is not None and not any(inner is seen for seen in layers):
                layers.append(inner)
        return layers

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


class OwnGlobals:
    """One world's states of `np.random` and `random`, which replace the caller's while it runs."""

    def __init__(self) -> None:
        self.seed(None)

    def seed(self, seed: int | None) -> None:
        numpy = _listed(np.random.RandomState(seed).get_state(legacy=False))
        self._states = self._seeded = numpy, random.Random(seed).getstate()

    def run(self, function: Callable[..., T], *args: Any) -> T:
        theirs = _swap(self._states)
        try:
            return function(*args)
        finally:
            self._states = _swap(theirs)

    def were_used(self) -> bool:
        """Something has drawn from them since `seed`."""
        return self._states != self._seeded


def _swap(states: tuple[Any, Any]) -> tuple[Any, Any]:
    before = _listed(np.random.get_state(legacy=False)), random.getstate()  # noqa: NPY002
    np.random.set_state(states[0])  # noqa: NPY002
    random.setstate(states[1])
    return before


def _listed(state: Any) -> Any:
    """NumPy reads a state back number by number, which is much quicker from a list."""
    state["state"]["key"] = state["state"]["key"].tolist()
    return state


def import_registrar(module: str, source: str) -> None:
    """Import the module that an id names, which registers its simulators."""
    try:
        importlib.import_module(module)
    except (ImportError, TypeError) as error:
        raise UsageError(f"cannot import the module of {source!r}: {error}") from error


def takes(function: Callable[..., Any], name: str) -> bool:
    """It accepts this keyword, if only among `**kwargs`."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def names(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


def require_known(kind: str, given: Iterable[str], known: Iterable[str]) -> None:
    choices = list(known)
    for name in given:
        if name not in choices:
            raise unknown(kind, str(name), choices)


def require_no_options(options: dict[str, Any] | None) -> None:
    if options:
        raise UsageError(f"this simulator's reset takes no options, but got {list(options)}")
