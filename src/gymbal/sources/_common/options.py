"""The record of a kind of simulator, and what passes between `make` and that kind's module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from gymbal.core.errors import UsageError

_KINDS_BY_OPTION = {
    "legal_key": "single Gymnasium and Gym",
    "critic": "PettingZoo",
    "hold_departed": "PettingZoo and compiled",
}


Maker: TypeAlias = Callable[[], Any]
"""Returns one copy of a simulator, of any known kind."""


@dataclass(frozen=True)
class Kind:
    """A kind of simulator: how to recognise one, and where its adapter is."""

    name: str
    """What errors and `gymbal sources` call it."""
    module: str
    """The module with `adapt(simulator, options)` and any `find(name, kwargs)`. It is imported late."""
    classes: tuple[str, ...] = ()
    """The simulators' base classes, each as `module:Class`. None of these modules is imported."""
    prefix: str | None = None
    """An id `prefix:name` goes to `find`."""
    _: KW_ONLY
    options: tuple[str, ...] = ()
    """Those of `legal_key`, `critic` and `hold_departed` that it takes. `make` refuses the others."""
    inside: tuple[str, ...] = ()
    """Classes of wrappers, as `module:Class`, which are of this kind too if their `unwrapped` is."""
    seeds_global_random: bool = False
    """Building a simulator seeds Python's `random`, so gymbal puts the caller's state back."""
    is_stateless: bool = False
    """A simulator is pure functions, so `adapt` makes a batch of `options.num_envs` worlds from one."""
    example: str | None = None
    """An id, for `gymbal sources`, which also says whether `package` is installed."""
    package: str | None = None
    """The name by which the simulator's package is imported."""
    extra: str | None = None
    """The extra of gymbal that installs `package`."""


@dataclass(frozen=True)
class BatchedFactory:
    """What a kind's `find` returns for a simulator that steps many worlds in one call."""

    make: Callable[[int], Any]
    """`make(n)` returns one simulator of `n` worlds. Each worker calls it once, for its share of them."""
    is_on_device: bool = False
    """Its arrays stay on a device, so `make` refuses workers before it starts any."""


@dataclass(frozen=True)
class Options:
    """The arguments of `make` that only some kinds take. A kind's `adapt` gets them."""

    legal_key: str | None = None
    """The entry of info that holds the action mask."""
    critic: bool = False
    """Add the simulator's global state to each agent's observation, under the key `"critic"`."""
    hold_departed: bool = False
    """Hold an agent's last step until its world is over."""
    check_values: bool = False
    """Check the values on a device too. NumPy's are always checked, so every kind takes it."""
    restarts: bool = False
    """`make` was given `on_error="restart"`."""
    num_envs: int = 1
    """The worlds to make of a simulator whose kind `is_stateless`."""

    def require_only(self, *accepted: str) -> None:
        """Raise UsageError if any option is set but these."""
        for name, kinds in _KINDS_BY_OPTION.items():
            if name not in accepted and getattr(self, name) not in (None, False):
                raise UsageError(f"{name} is for {kinds} simulators")
