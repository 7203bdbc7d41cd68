"""For simulators that draw from the global generators."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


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
