"""The arguments that the commands share."""

from __future__ import annotations

import importlib
import json
import re
from typing import Annotated, Any

import typer

from gymbal.core.errors import UsageError
from gymbal.engines.backends.ray import attach

_MOST_EPISODES = 10**7


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text, show_default=False)


def option(metavar: str, text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **settings)


Source = Annotated[
    str,
    argument("SOURCE", "An id, such as CartPole-v1, or FILE.py:NAME or module:NAME for a function or class."),
]
Kwargs = Annotated[
    str | None, option("JSON", "Arguments for the simulator: an object, or a list with one for each world.")
]
Ray = Annotated[str | None, option("ADDRESS", "Put the workers on this running Ray cluster.", "--ray")]
AsJson = Annotated[bool, typer.Option("--json", help="Print only one JSON object.")]
Import = Annotated[str | None, option("MODULE", "A module that registers your own transforms.", "--import")]
Episodes = Annotated[
    str | None,
    option("LIST", "Only these, such as 0-9,12, or a split's name.", "--episodes", "--episode"),
]


def parse_episodes(text: str | None) -> list[int] | str | None:
    """The numbers in a text such as `0-9,12`. One that begins with a letter is the name of a split."""
    if text is None or text[:1].isalpha():
        return text
    numbers: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", part)
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not 0 < len(span) <= _MOST_EPISODES - len(numbers):
            raise UsageError(
                f"--episodes takes up to {_MOST_EPISODES:,} numbers, such as 0-9,12, not {text!r}"
            )
        numbers += span
    return numbers


def import_transforms(module: str | None) -> None:
    if module is not None:
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as error:
            raise UsageError(f"cannot import {module!r}: {error}") from error


def choose_engine(ray: str | None) -> str:
    if ray is None:
        return "process"
    attach(ray)
    return "ray"


def parse_kwargs(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"""--kwargs must be JSON, such as '{{"g": 9.81}}': {error}""") from error
