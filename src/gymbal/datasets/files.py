"""The checks of files, and the JSON files, that the formats' readers and writers share."""

from __future__ import annotations

import json
import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gymbal._utils.files import read_json, read_start, write_whole
from gymbal.core.errors import FormatError


def read_object(path: Path) -> dict[str, Any]:
    documents = read_json(path)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise FormatError(f"{path} must hold one JSON object")
    return documents[0]


def write_object(path: Path, document: dict[str, Any], follows_link: bool = True) -> None:
    write_whole(path, json.dumps(document, indent=1).encode() + b"\n", follows_link)


def whole_number(document: object, name: str, path: Path, least: int = 0) -> int:
    value = document.get(name) if isinstance(document, dict) else None
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not least <= value < 2**62
        or value % 1
    ):
        raise FormatError(
            f"{path}: {name} must be a whole number of at least {least}, not {reprlib.repr(value)}"
        )
    return int(value)


def require_file(path: Path) -> None:
    """Refuse a missing file or an LFS pointer. Files of frames are read in parts, so any size will do."""
    read_start(path, 2**63)


class Stamps:
    """The size and modification time of each file of frames, as first seen. An append changes neither."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, int]] = {}

    def require(self, path: str | Path) -> None:
        """Refuse a file that is missing or has changed. It is quick enough for 100,000 files."""
        try:
            status = os.stat(path)
        except OSError:
            require_file(Path(path))  # it says what is wrong
            return
        if status.st_size < 1024:  # it may be an LFS pointer
            require_file(Path(path))
        stamp = status.st_size, status.st_mtime_ns
        if self._stamps.setdefault(str(path), stamp) != stamp:
            raise FormatError(f"{path} has changed since the dataset was opened: open the dataset again")


@contextmanager
def reading(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Raise a library's errors as a FormatError that names the file."""
    complaints: tuple[type[Exception], ...] = (OSError, ValueError, *errors)
    try:
        yield
    except complaints as error:
        raise FormatError(f"{path} is truncated or damaged: {error}") from error
