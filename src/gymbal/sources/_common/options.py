"""What passes between `make` and the file of each kind of simulator."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from gymbal.core.errors import UsageError

_TAKERS = {"legal_key": "single Gymnasium and Gym", "critic": "PettingZoo", "hold_departed": "PettingZoo"}


Maker: TypeAlias = Callable[[], Any]
"""Returns one copy of a simulator, of any known kind."""


@dataclass(frozen=True)
class BatchedFactory:
    """A natively batched simulator. `make(n)` returns one of `n` worlds, and each shard has one."""

    make: Callable[[int], Any]


@dataclass(frozen=True)
class Options:
    """The arguments of `make` that only some kinds take."""

    legal_key: str | None = None
    critic: bool = False
    hold_departed: bool = False
    check_values: bool = False
    """NumPy values are always checked, so every kind takes it."""
    restarts: bool = False
    """The batch `tolerates_faults`."""

    def require_only(self, *taken: str) -> None:
        for name, taker in _TAKERS.items():
            if name not in taken and getattr(self, name) not in (None, False):
                raise UsageError(f"{name} is for {taker} simulators")
