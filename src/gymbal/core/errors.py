"""Every error that gymbal raises on purpose."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable
from traceback import format_exception
from types import ModuleType


class GymbalError(Exception):
    """The base of gymbal's errors."""


class UsageError(GymbalError):
    """A wrong call, which has moved no world."""


class ActionError(UsageError):
    """An action was refused. `world` is the world that it was for.

    `is_illegal` says that the action mask forbade it.
    """

    def __init__(self, message: str, world: int = 0, is_illegal: bool = False) -> None:
        super().__init__(message)
        self.world, self.is_illegal = world, is_illegal


class TransferError(UsageError):
    """A value cannot be sent to or from a worker."""


class SnapshotError(UsageError):
    """A state cannot be saved exactly, or a snapshot does not fit. Nothing has changed."""

    world: int | None = None
    """The world whose simulator is at fault, if one is."""

    def __str__(self) -> str:
        return super().__str__() if self.world is None else f"world {self.world}: {super().__str__()}"


class ControlError(UsageError):
    """A sensor or the policy has failed, or a chunk has run out. A Controller gives no command for it."""


class FormatError(GymbalError):
    """A file is not what it should be."""


class SimulatorError(GymbalError):
    """A simulator failed or gave bad data. Only a full reset or restore, or `close`, may follow.

    `world` is the world at fault, `problem` what went wrong, and `traceback` the simulator's own, as text.
    `seed` is that world's latest, if it had one, and `steps` are those that it has completed since.
    """

    seed: int | None = None
    steps: int | None = None
    _moment = ""

    def __init__(self, problem: str, world: int = 0, traceback: str | None = None) -> None:
        super().__init__(problem, world, traceback)
        self.problem = problem
        self.world = world
        self.traceback = traceback

    def __str__(self) -> str:
        headline = f"world {self.world}: {self.problem}"
        if self._moment:
            headline += f" ({self._moment})"
        return f"{headline}\n\n{self.traceback}" if self.traceback else headline


def as_simulator_error(error: Exception, world: int, doing: str) -> SimulatorError:
    """`error` as a SimulatorError of `world`. If it names a world itself, that counts from `world`."""
    if isinstance(error, SimulatorError):
        return SimulatorError(error.problem, world + error.world, error.traceback)
    problem = f"{doing} raised {type(error).__name__}: {error}"
    return SimulatorError(problem, world, "".join(format_exception(error)).rstrip())


def unknown(kind: str, name: str, known: Iterable[str], otherwise: str = "") -> UsageError:
    """The error for a mistyped name, with its close matches."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = [by_lower[match] for match in difflib.get_close_matches(name[:200].lower(), by_lower, n=4)]
    if close:
        return UsageError(f"unknown {kind} {name!r}; close matches: {', '.join(close)}")
    choices = f"the choices are: {', '.join(by_lower.values())}" if by_lower else "there are none"
    return UsageError(f"unknown {kind} {name!r}; {otherwise or choices}")


def require_known(kind: str, given: Iterable[object], known: Iterable[str]) -> None:
    choices = list(known)
    for name in given:
        if name not in choices:
            raise unknown(kind, str(name), choices)


def import_extra(module: str, extra: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise UsageError(
            f"this needs {package}: install gymbal's extra [{extra}], or `pip install {package}` ({error})"
        ) from error
