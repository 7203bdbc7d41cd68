"""Checks of the modules that ids name, and of the arguments that a simulator's methods take."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from gymbal.core.errors import UsageError


def import_registrar(module: str, source: str) -> None:
    """Import the module that an id names, which registers its simulators."""
    try:
        importlib.import_module(module)
    except (ImportError, TypeError) as error:
        raise UsageError(f"cannot import the module of {source!r}: {error}") from error


def takes(function: Callable[..., Any], name: str) -> bool:
    """Whether `function` accepts this keyword, if only among `**kwargs`."""
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def declares(function: Callable[..., Any], name: str) -> bool:
    """Whether `function` has a parameter of this name."""
    return name in inspect.signature(function).parameters


def require_no_options(options: dict[str, Any] | None) -> None:
    if options:
        raise UsageError(f"this simulator's reset takes no options, but got {list(options)}")
