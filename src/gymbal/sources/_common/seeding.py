"""Seeds for simulators that take only small ones, or that draw from the global generators."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gymbal.sources._common.introspection import layers_of, own_attribute

T = TypeVar("T")


def fit_seed(seed: int, bits: int = 32) -> int:
    """`seed` if it has at most `bits` bits, and else a hash of it that has. `RandomState` takes 32."""
    return seed if seed < 2**bits else int(np.random.SeedSequence(seed).generate_state(1)[0]) % 2**bits


def report_lost_seed(env: Any, why: str) -> None:
    message = f"the seed did not reach {type(env).__name__}: {why}. Give it a method `seed(seed)`"
    warnings.warn(message, stacklevel=3)


def make_lazy_generators(env: Any) -> None:
    """Have Gym's and Gymnasium's `np_random` made now. A restored world would make it from new entropy."""
    for layer in layers_of(env):
        if getattr(type(layer), "_np_random", False) is None and own_attribute(layer, "_np_random") is None:
            getattr(layer, "np_random", None)


class IsolatedGenerators:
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
        """Whether anything has drawn from them since `seed`."""
        return self._states != self._seeded


def _swap(states: tuple[Any, Any]) -> tuple[Any, Any]:
    before = _listed(np.random.get_state(legacy=False)), random.getstate()  # noqa: NPY002
    np.random.set_state(states[0])  # noqa: NPY002
    random.setstate(states[1])
    return before


def _listed(state: Any) -> Any:
    """The state with its key as a list, from which NumPy reads it back much more quickly."""
    state["state"]["key"] = state["state"]["key"].tolist()
    return state
