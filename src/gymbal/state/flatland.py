"""Flatland's generator of malfunctions, whose million numbers are drawn again and not saved."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from gymbal.state.native import Encoded, Native, Write

_DRAWN = ("_cached_rand", "_cached_broken")


def find_native(cls: type) -> Native | None:
    return _Malfunctions() if any(base.__name__ == "ParamMalfunctionGen" for base in cls.__mro__) else None


class _Malfunctions(Native):
    """A `ParamMalfunctionGen`. Before 4.3 it keeps no numbers, and then all of its attributes are saved."""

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
