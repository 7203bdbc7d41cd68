"""A world's random generator: NumPy's PCG64 as five words, and its draws in plain Python."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array

GENERATOR = ("_state_high", "_state_low", "_increment_high", "_increment_low", "_spare")
"""The names of the words. NumPy draws 32 bits by halving 64, and `_spare` is `HAS_SPARE | the other half`."""
HAS_SPARE = 2**32
METHODS = ("uniform", "normal", "integers", "standard_normal", "shuffle")
"""The methods of a world that draw."""
_ODD = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def seeded_words(seed: int) -> Array:
    """The generator that Gymnasium makes from this seed: uint64 `[5]`."""
    return _words_of(np.random.PCG64(seed))


def hashed_words(seeds: Array) -> Array:
    """A generator for each of these uint64 seeds: `[count, 5]`. It is far quicker than NumPy's seeding."""
    mixed = seeds + _ODD[0]
    for shift, factor in ((30, _ODD[1]), (27, _ODD[2])):  # SplitMix64
        mixed = (mixed ^ mixed >> np.uint64(shift)) * factor
    mixed ^= mixed >> np.uint64(31)
    words = np.zeros((len(GENERATOR), len(seeds)), np.uint64)
    np.multiply(mixed, _ODD[:, None], out=words[: len(_ODD)])
    words[GENERATOR.index("_increment_low")] = mixed | np.uint64(1)
    return words.transpose()


def unseeded_words(count: int) -> Array:
    """Generators from the system's entropy: uint64 `[count, 5]`."""
    words = np.random.default_rng().integers(2**64, size=(count, len(GENERATOR)), dtype=np.uint64)
    words[:, GENERATOR.index("_increment_low")] |= np.uint64(1)  # an increment is odd
    words[:, GENERATOR.index("_spare")] = 0
    return words


def normal(world: Any, mean: Any = 0.0, deviation: Any = 1.0) -> Any:
    """A normal number by Box and Muller's method, which is not NumPy's."""
    if not deviation >= 0:
        raise ValueError("normal needs deviation >= 0")
    radius = math.sqrt(-2.0 * math.log(1.0 - world.uniform()))
    return mean + deviation * radius * math.cos(2.0 * math.pi * world.uniform())


class PlainGenerator:
    """The draws of a world that is not compiled. NumPy makes them, from a view of the world's words."""

    def __init__(self, words: Array) -> None:
        self._words = words

    normal = normal

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return self._draw("uniform", float(low), float(high), size)

    def integers(self, low: Any, high: Any = None, size: Any = None) -> Any:
        drawn = self._draw("integers", low, high, size)
        return int(drawn) if size is None else drawn

    def standard_normal(self, size: Any = None) -> Any:
        return self._draw("standard_normal", size)

    def shuffle(self, values: Any) -> None:
        self._draw("shuffle", values)

    def _draw(self, method: str, *arguments: Any) -> Any:
        state_high, state_low, increment_high, increment_low, spare = self._words.tolist()
        bits = np.random.PCG64(0)
        bits.state = {
            "bit_generator": "PCG64",
            "state": {"state": state_high << 64 | state_low, "inc": increment_high << 64 | increment_low},
            "has_uint32": spare // HAS_SPARE,
            "uinteger": spare % HAS_SPARE,
        }
        drawn = getattr(np.random.Generator(bits), method)(*arguments)
        self._words[...] = _words_of(bits)
        return drawn


def _words_of(bits: np.random.PCG64) -> Array:
    whole = bits.state
    state, spare = whole["state"], HAS_SPARE | whole["uinteger"] if whole["has_uint32"] else 0
    return np.array([*divmod(state["state"], 2**64), *divmod(state["inc"], 2**64), spare], np.uint64)
