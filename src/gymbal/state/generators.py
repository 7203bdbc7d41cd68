"""The Natives of NumPy's and Python's random generators."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.random import SeedSequence

from gymbal.core.errors import SnapshotError
from gymbal.state.native import Encoded, Native, Write

_LARGEST_POOL = 1024
"""NumPy's has 4 words. The time to fill one grows with the square of its size."""


class Sequences(Native):
    """Seed sequences, which count the children that they have spawned."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        entropy = np.array(obj.entropy, object).tolist()
        entropy = [*map(int, entropy)] if isinstance(entropy, list) else int(entropy)
        return [entropy, [*map(int, obj.spawn_key)], obj.pool_size, obj.n_children_spawned]

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return SeedSequence(0) if live is None else live

    def prepare_state(self, obj: Any, state: Encoded) -> Write | None:
        if self.get_state(obj, True) == state:
            return None
        entropy, key, size, children = state
        if size > _LARGEST_POOL:
            raise SnapshotError(f"is a SeedSequence with a pool of over {_LARGEST_POOL} words")
        arguments = {"spawn_key": tuple(key), "pool_size": size, "n_children_spawned": children}
        entropy = np.array(entropy, object).tolist()
        SeedSequence(entropy, **arguments)  # as a check
        return lambda: obj.__init__(entropy, **arguments)

    def reseed(self, obj: Any, seeds: SeedSequence) -> None:
        obj.__init__(seeds.entropy, spawn_key=(*seeds.spawn_key, 0))


class BitGenerators(Native):
    """The bit generators inside `Generator` and `RandomState`."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        return obj.state

    def parts(self, obj: Any) -> Sequence[Any]:
        return [obj.seed_seq] if type(obj.seed_seq) is SeedSequence else []

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        if live is not None and (not parts or live.seed_seq is parts[0]):
            return live
        return cls(parts[0] if parts else 0)

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        # NumPy would read its words at any position.
        is_within = 0 <= state["state"].get("pos", 0) <= 624 and state.get("buffer_pos", 0) >= 0
        if state["bit_generator"] != type(obj).__name__ or not is_within:
            raise SnapshotError("has the state of another generator")
        _spare(obj.__class__).state = state  # as a check
        return lambda: setattr(obj, "state", state)

    def reseed(self, obj: Any, seeds: SeedSequence) -> None:
        obj.state = type(obj)(seeds).state


class Generators(Native):
    """`np.random.Generator`, whose whole state is its bit generator's."""

    def parts(self, obj: Any) -> Sequence[Any]:
        return [obj.bit_generator]

    def attributes(self, obj: Any) -> Iterable[str]:
        return getattr(obj, "__dict__", ())

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        if live is not None and self.parts(live)[0] is parts[0]:
            return live
        base: Any = np.random.Generator if issubclass(cls, np.random.Generator) else np.random.RandomState
        made = base.__new__(cls)
        base.__init__(made, parts[0])
        return made


class RandomStates(Generators):
    """`np.random.RandomState`, which also keeps the second of each pair of normal draws."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        state = obj.get_state(legacy=False)
        return {"has_gauss": state["has_gauss"], "gauss": state["gauss"]}

    def parts(self, obj: Any) -> Sequence[Any]:
        return [obj._bit_generator]

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        normal = {"has_gauss": bool(state["has_gauss"]), "gauss": float(state["gauss"])}
        return lambda: obj.set_state(obj._bit_generator.state | normal)

    def reseed(self, obj: Any, seeds: SeedSequence) -> None:
        obj.set_state(obj._bit_generator.state | {"has_gauss": 0, "gauss": 0.0})


class Randoms(Native):
    """`random.Random`."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        if isinstance(obj, random.SystemRandom):
            raise SnapshotError("is a SystemRandom, whose draws cannot be repeated")
        return np.array(random.Random.getstate(obj)[1], np.uint32)

    def attributes(self, obj: Any) -> Iterable[str]:
        return [*vars(obj)]

    def make(self, cls: Any, live: Any, state: Encoded, parts: list[Any]) -> Any:
        return random.Random.__new__(cls) if live is None else live

    def prepare_state(self, obj: Any, state: Encoded) -> Write:
        words = tuple(state.tolist())
        random.Random(0).setstate((3, words, None))  # as a check
        return lambda: random.Random.setstate(obj, (3, words, obj.gauss_next))

    def reseed(self, obj: Any, seeds: SeedSequence) -> None:
        obj.seed(int(seeds.generate_state(1, np.uint64)[0]))


@cache
def _spare(cls: type) -> Any:
    """A bit generator that nothing draws from."""
    return cls(0)


_BITS = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)

NATIVES: dict[type, Native] = {
    SeedSequence: Sequences(),
    **dict.fromkeys(_BITS, BitGenerators()),
    np.random.Generator: Generators(),
    np.random.RandomState: RandomStates(),
    random.Random: Randoms(),
}
