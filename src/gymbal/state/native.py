"""`Native`: the way to save a class whose state is not in its attributes."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gymbal.core.errors import SnapshotError

Encoded: TypeAlias = Any
"""A tree of JSON values and NumPy arrays. It shares no memory with a live object, and is never changed."""

Write: TypeAlias = Callable[[], None]
"""The second half of a restore, which changes the live objects once everything has been checked."""

MODULES = {
    "ale_py": "ale",
    "dm_control": "dm_control",
    "flatland": "flatland",
    "gym": "gymnasium",
    "gymnasium": "gymnasium",
    "jax": "jax",
    "jaxlib": "jax",
    "mani_skill": "mani_skill",
    "mjlab": "mjlab",
    "mujoco": "mujoco",
    "pandas": "pandas",
    "pygame": "pygame",
    "pyspiel": "pyspiel",
    "torch": "torch",
}
"""For a top-level package, the module of `gymbal.state` whose `find_native(cls)` gives a Native or None."""


class Native:
    """How the instances of one class are saved. A subclass overrides only what it needs.

    A method refuses with `SnapshotError("is a ..., which ...")`. The caller puts the attribute's path first.
    """

    is_immutable = False
    """A restore always makes a new instance, as it does of a tuple."""
    is_data = False
    """A restore replaces an instance that differs, since it cannot be written or may share memory unseen."""
    is_resource = False
    """An instance is written into whoever else holds it, as MuJoCo's model is. So is one without `make`."""
    is_drawing = False
    """An instance is left out, unless the simulator's code reads from one."""

    def get_state(self, obj: Any, episodes: bool) -> Encoded:
        """A copy of what `obj` holds outside `attributes` and `parts`."""
        return None

    def prepare_state(self, obj: Any, state: Encoded) -> Write | None:
        """Check that `state` fits `obj`, and return the function that writes it.

        Those functions run after all attributes are written, and an object's runs after those of its parts.
        """
        return None

    def attributes(self, obj: Any) -> Iterable[str]:
        """The names in `vars(obj)` that are saved as any object's are. A restore leaves the rest alone."""
        return ()

    def parts(self, obj: Any) -> Sequence[Any]:
        """The objects that `make` needs, such as the array that `obj` is a view of."""
        return ()

    def make(self, cls: type, live: Any, state: Encoded, parts: list[Any]) -> Any:
        """The object to restore into. `live` is the instance that is in its place now, or None."""
        if live is None:
            raise SnapshotError(f"was a {cls.__name__}, but is none now, and gymbal cannot make one")
        return live

    def arrays(self, obj: Any) -> Mapping[str, NDArray[Any]]:
        """The memory of `obj` by name, so that an attribute that is a view of it is restored as one."""
        return {}

    def reseed(self, obj: Any, seeds: np.random.SeedSequence) -> None:
        """Give the generator inside `obj` a new stream."""
        return

    def note_built(self, obj: Any) -> Any:
        """Take note of `obj` in a simulator that has just been built. It may return a stand-in for `obj`."""
        return None


class LeftOut(Native):
    """The Native of what is no state, such as a window. A restore keeps whatever is in its place."""


LEFT_OUT = LeftOut()


def find_native(cls: type) -> Native | None:
    """The Native that the package of `cls`, or of one of its bases, has for it."""
    if isinstance(own := getattr(cls, "_native", None), Native):  # gymbal's layers above this one name theirs
        return own
    for package in dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__):
        if package in MODULES:
            module = importlib.import_module(f"gymbal.state.{MODULES[package]}")
            native: Native | None = module.find_native(cls)
            if native is not None:
                return native
    return None
