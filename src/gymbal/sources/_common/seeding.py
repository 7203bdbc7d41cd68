"""Seeds for simulators that take only small ones, or that draw from the global generators."""

from __future__ import annotations

import random
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gymbal.sources._common.introspection import layers_of, own_attribute

T = TypeVar("T")

_JUST_SEEDED = 624
"""A Mersenne Twister's position before its first draw."""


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

    def __init__(self, seed: int | None = None) -> None:
        self.seed(seed)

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


class GlobalDraws:
    """The global generators that a batch's simulators were seen to draw from, which no snapshot can hold."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def watch(self, function: Callable[..., None], *args: Any) -> None:
        """Call `function`, and note its draws. Those of an import or of another thread do not count."""
        modules, others = len(sys.modules), _time_of_other_threads()
        generator = getattr(sys.modules.get("torch"), "default_generator", None)
        before, torch_before = _positions(), generator and generator.get_state()
        function(*args)
        after = _positions()
        was_alone = threading.active_count() == 1 or _time_of_other_threads() - others < 4e-6
        if was_alone and len(sys.modules) == modules:
            self.names |= {name for name, x in after.items() if x != before[name] and x[-1] != _JUST_SEEDED}
            if generator and not (now := generator.get_state()).equal(torch_before):
                just_seeded = type(generator)().manual_seed(generator.initial_seed()).get_state()
                self.names |= set() if now.equal(just_seeded) else {"torch"}


def _positions() -> dict[str, tuple[int, int]]:
    """A word of the state of each global generator, and its position in that."""
    numpy: Any = np.random.get_state(legacy=False)["state"]  # noqa: NPY002
    python = random.getstate()[1]
    found = {"random": (python[1], python[-1])}
    return found | {"np.random": (int(numpy["key"][1]), numpy["pos"])} if "pos" in numpy else found


def _time_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


def _swap(states: tuple[Any, Any]) -> tuple[Any, Any]:
    before = _listed(np.random.get_state(legacy=False)), random.getstate()  # noqa: NPY002
    np.random.set_state(states[0])  # noqa: NPY002
    random.setstate(states[1])
    return before


def _listed(state: Any) -> Any:
    """The state with its key as a list, from which NumPy reads it back much more quickly."""
    state["state"]["key"] = state["state"]["key"].tolist()
    return state
