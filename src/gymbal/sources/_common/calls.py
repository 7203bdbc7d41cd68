"""Calls into a simulator."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, TypeVar

from gymbal.core.errors import as_simulator_error

T = TypeVar("T")

_NO_CHANGE = nullcontext()


def outside_inference_mode() -> AbstractContextManager[object]:
    """Turns a caller's `torch.inference_mode()` into `torch.no_grad()`. Use it in a `with` at once.

    A tensor that a simulator made in inference mode could never again be changed in place outside it.
    """
    torch: Any = sys.modules.get("torch")
    if torch is None or not getattr(torch, "is_inference_mode_enabled", bool)():  # it may be half imported
        return _NO_CHANGE
    modes = ExitStack()
    modes.enter_context(torch.inference_mode(False))
    modes.enter_context(torch.no_grad())
    return modes


def guard(
    doing: str, do: Callable[..., T], *args: Any, world: int = 0, passes: tuple[type[Exception], ...] = ()
) -> T:
    """Returns `do(*args)`. An exception, unless it is one of `passes`, becomes a SimulatorError of `world`.

    A batched simulator does not say which world failed, so by default its first is named.
    """
    try:
        with outside_inference_mode():
            return do(*args)
    except passes:
        raise
    except Exception as error:
        raise as_simulator_error(error, world, doing) from error
