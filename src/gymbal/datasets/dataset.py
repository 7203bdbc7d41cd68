"""What the formats share."""

from __future__ import annotations

import json
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal._utils.files import read_json, read_start, write_whole
from gymbal.core.errors import FormatError
from gymbal.transforms.samples import Sample


class Dataset(ABC):
    """A folder whose metadata have been read, and whose files are all there."""

    folder: Path
    stats_file: Path
    """Where its statistics belong."""
    columns: dict[str, str]
    """Each key of its samples, with the name under which it is stored."""
    unread: tuple[str, ...] = ()
    """The columns that are not numbers, such as videos."""
    total: int
    """Its episodes."""

    @abstractmethod
    def episodes(self, keys: Collection[str]) -> Iterator[tuple[int, Sample]]:
        """The number and the arrays of each episode."""


def has_byte_range(space: Any) -> bool:
    """Only such a space can be a picture's."""
    is_bytes = isinstance(space, spaces.Box) and space.dtype == np.uint8
    return is_bytes and bool((space.low == 0).all() and (space.high == 255).all())


def read_object(path: Path) -> dict[str, Any]:
    documents = read_json(path)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise FormatError(f"{path} must hold one JSON object")
    return documents[0]


def write_object(path: Path, document: dict[str, Any], follows_link: bool = True) -> None:
    write_whole(path, json.dumps(document, indent=1).encode() + b"\n", follows_link)


def whole_number(document: Any, name: str, path: Path, least: int = 0) -> int:
    value = document.get(name) if isinstance(document, dict) else None
    if type(value) not in (int, float) or not least <= value < 2**62 or value % 1:  # type: ignore[operator]
        raise FormatError(
            f"{path}: {name} must be a whole number of at least {least}, not {reprlib.repr(value)}"
        )
    return int(value)  # type: ignore[arg-type]


def require_file(path: Path) -> None:
    """It is there, and is no LFS pointer. Files of frames are read in parts, so they may have any size."""
    read_start(path, 2**63)


@contextmanager
def reading(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """A library's complaints, as the fault of the file."""
    complaints: tuple[type[Exception], ...] = (OSError, ValueError, *errors)
    try:
        yield
    except complaints as error:
        raise FormatError(f"{path} is truncated or damaged: {error}") from error
