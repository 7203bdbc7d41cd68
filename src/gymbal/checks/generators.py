"""Random generators: the global ones, and those that a simulator holds."""

from __future__ import annotations

import inspect
import pickle
import random
import sys
from itertools import islice
from typing import Any

import numpy as np

_MOST_OBJECTS, _MOST_ENTRIES = 2000, 64
_UNDRAWN = 624
"""A Mersenne Twister's place in its state, straight after seeding."""


class GlobalGenerators:
    """The global generators while a simulator is checked, with a record of those that it touches."""

    def __init__(self) -> None:
        self._callers = {name: state_of(generator) for name, generator in _globals().items()}
        self._pinned: dict[str, bytes] = {}
        self.used: dict[str, str] = {}
        """The generators that have moved, each with the call in which it first did."""

    def pin(self, seed: int = 91_573) -> None:
        """Seed them all, so that even a simulator that draws from them repeats itself."""
        for name, generator in _globals().items():
            if name not in self._callers:  # the simulator has loaded torch
                self._callers[name] = state_of(generator)
            # Unlike the method, NumPy's function also takes a bit generator that the caller has put in.
            seeder = np.random if isinstance(generator, np.random.RandomState) else generator
            (getattr(seeder, "manual_seed", None) or seeder.seed)(seed)
        self._pinned = self.digests()

    def digests(self) -> dict[str, bytes]:
        return {name: digest(generator) for name, generator in _globals().items()}

    def moved(self) -> list[str]:
        return [name for name, now in self.digests().items() if self._pinned.get(name, now) != now]

    def watch(self, doing: str) -> None:
        for name in self.moved():
            self.used.setdefault(name, doing)

    def restore(self) -> None:
        """Give each the state that the caller left it in."""
        for name, generator in _globals().items():
            if name in self._callers:
                set_state(generator, self._callers[name])


def held_by(simulator: object) -> dict[str, Any]:
    """A simulator's generators, by their paths, such as `env.np_random` or `rngs[0]`."""
    found, queue, visited = {}, [("", simulator)], {id(simulator), *map(id, _globals().values())}
    for path, holder in islice(queue, _MOST_OBJECTS):
        if is_generator(holder):
            found[path.lstrip(".")] = holder
            continue
        for name, part in parts_of(holder):
            if id(part) not in visited and not isinstance(part, int | float | str):
                visited.add(id(part))
                queue.append((path + name, part))
    return found


def is_generator(value: object) -> bool:
    of_torch = getattr(sys.modules.get("torch"), "Generator", ())
    is_one = isinstance(value, (np.random.Generator, np.random.RandomState, random.Random, of_torch))
    return is_one and not isinstance(value, random.SystemRandom)


def digest(generator: Any) -> bytes:
    """A generator's state as bytes, for comparing."""
    state = state_of(generator)
    return bytes(state.numpy()) if hasattr(state, "numpy") else pickle.dumps(state)


def was_drawn_from(generator: Any) -> bool:
    """Whether a generator has moved since it was seeded."""
    if isinstance(generator, np.random.Generator):
        bits: Any = generator.bit_generator
        return digest(generator) != digest(np.random.Generator(type(bits)(bits.seed_seq)))
    if isinstance(generator, np.random.RandomState):
        return bool(state_of(generator)["state"].get("pos", _UNDRAWN) != _UNDRAWN)
    if isinstance(generator, random.Random):
        return bool(generator.getstate()[1][-1] != _UNDRAWN)
    fresh = type(generator)(generator.device).manual_seed(generator.initial_seed())  # torch's
    return digest(generator) != digest(fresh)


def _globals() -> dict[str, Any]:
    found = {"Python's random": random, "NumPy's np.random": np.random.mtrand._rand}
    if torch := sys.modules.get("torch"):
        found["torch's default generator"] = torch.default_generator
        for index, generator in enumerate(torch.cuda.default_generators):  # none until CUDA is in use
            found[f"torch's generator of cuda:{index}"] = generator
    return found


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return (getattr(generator, "get_state", None) or generator.getstate)()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (getattr(generator, "set_state", None) or generator.setstate)(state)


def parts_of(holder: Any) -> list[tuple[str, Any]]:
    """An object's attributes or a container's first entries, each with its path, such as `.env` or `[0]`."""
    if isinstance(holder, dict):
        return [(f"[{key!r}]", part) for key, part in islice(holder.items(), _MOST_ENTRIES)]
    if isinstance(holder, list | tuple):
        return [(f"[{index}]", part) for index, part in enumerate(holder[:_MOST_ENTRIES])]
    if inspect.ismodule(holder) or inspect.isclass(holder):
        return []
    try:
        own = object.__getattribute__(holder, "__dict__")  # a proxy must not be asked
    except AttributeError:
        return []
    return [(f".{name}", part) for name, part in own.items()]
