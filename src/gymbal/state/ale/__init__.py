"""Snapshots of ALE's emulator, in any simulator that holds one."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from ale_py import ALEInterface, ALEState

from gymbal.core.errors import SnapshotError
from gymbal.state.ale.log import LoggedALE
from gymbal.state.native import Encoded, Native, Write


def find_native(cls: type) -> Native | None:
    if issubclass(cls, ALEInterface):
        return _EmulatorNative()
    return _StateNative() if issubclass(cls, ALEState) else None


class _EmulatorNative(Native):
    """The Native of an `ALEInterface`, which a `LoggedALE` replaces once its simulator is built."""

    def note_built(self, obj: Any) -> Any:
        return None if isinstance(obj, LoggedALE) else LoggedALE(obj)

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return _logged(obj).get_log()

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        for name, value in _logged(obj).settings.items():
            if (saved := state["settings"][name]) != value:
                raise SnapshotError(f"is an ALE emulator whose {name} is {value}, but it was {saved}")
        return partial(obj.replay, state)

    def reseed(self, obj: Any, seeds: np.random.SeedSequence) -> None:
        if isinstance(obj, LoggedALE):
            obj.reseed(int(seeds.generate_state(1)[0]))


class _StateNative(Native):
    """The Native of an `ALEState` that a simulator keeps, such as a start for its episodes."""

    is_immutable = True

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return np.frombuffer(obj.serialize(), np.uint8)

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return ALEState(state.tobytes())


def _logged(ale: Any) -> LoggedALE:
    if not isinstance(ale, LoggedALE):
        raise SnapshotError("is an ALE emulator that was not there when its simulator was built")
    return ale
