"""The Natives of Flatland: its Cython classes, and its generator of malfunctions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gymbal.state.native import Encoded, Native, Write

_DRAWN = ("_cached_rand", "_cached_broken")


def find_native(cls: type) -> Native | None:
    if cls.__name__ in ("TrainStateMachine", "StateTransitionSignals") and not cls.__dictoffset__:
        return _Compiled()
    return _Malfunctions() if any(base.__name__ == "ParamMalfunctionGen" for base in cls.__mro__) else None


class _Compiled(Native):
    """A Cython class whose `__getstate__` gives its fields by name. A restore makes a new instance."""

    is_immutable = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return list(obj.__getstate__())

    def parts(self, obj: Any) -> Sequence[Any]:
        return list(obj.__getstate__().values())

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        made = cls.__new__(cls)
        made.__setstate__(dict(zip(state, parts, strict=True)))
        return made


class _Malfunctions(Native):
    """A `ParamMalfunctionGen`. It keeps a million random numbers, which a restore draws again."""

    is_resource = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return _can_draw_again(obj)

    def attributes(self, obj: Any) -> Iterable[str]:
        return [name for name in vars(obj) if not (name in _DRAWN and _can_draw_again(obj))]

    def prepare_state(self, obj: Any, state: Encoded) -> Write | None:
        def draw_again() -> None:
            generator = np.random.RandomState()
            generator.set_state(obj._cached_random_state)
            obj.generate_rand_numbers(generator)
            obj._cached_broken = None

        return draw_again if state else None

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return object.__new__(cls) if live is None else live

    def reseed(self, obj: Any, seeds: np.random.SeedSequence) -> None:
        if hasattr(obj, "_cached_rand"):  # the next step draws new numbers from the env's generator
            obj._cached_rand, obj._cached_broken, obj._rand_idx = None, None, 0


def _can_draw_again(obj: Any) -> bool:
    return all(getattr(obj, name, None) is not None for name in ("_cached_rand", "_cached_random_state"))
