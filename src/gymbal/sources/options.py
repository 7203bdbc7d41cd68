"""The arguments of `make` that only some kinds of simulator take."""

from __future__ import annotations

from dataclasses import dataclass

from gymbal.core.errors import UsageError

_TAKERS = {"legal_key": "Gymnasium", "critic": "PettingZoo", "hold_departed": "PettingZoo"}


@dataclass(frozen=True)
class Options:
    legal_key: str | None = None
    critic: bool = False
    hold_departed: bool = False

    def require_only(self, *taken: str) -> None:
        for name, taker in _TAKERS.items():
            if name not in taken and getattr(self, name) not in (None, False):
                raise UsageError(f"{name} is for {taker} simulators")
