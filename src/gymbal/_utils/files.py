"""Readers of the files that users bring, within stated limits, and an atomic writer."""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import safetensors

from gymbal.core.errors import FormatError, UsageError

MOST_JSON_BYTES = 2**28
MOST_TENSOR_BYTES = 2**30
MOST_NESTING = 32

_BLANK = re.compile(r"\s*")


def as_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise UsageError(f"a path is needed, not {given!r}")
    return Path(os.path.expanduser(given))


def read_start(path: Path, limit: int) -> bytes:
    """The first bytes of a file, which is refused if it is not worth reading on."""
    try:
        if not path.is_file():
            raise FormatError(f"{path} is not a file" if path.exists() else f"there is no file {path}")
        if (size := path.stat().st_size) > limit:
            raise FormatError(f"{path} has {size:,} bytes, which is past the limit of {limit // 2**20:,} MiB")
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error
    if b"version https://git-lfs" in start:
        raise FormatError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    if not start:
        raise FormatError(f"{path} is empty")
    if start.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")) and not holds_tensors(start):
        raise FormatError(f"{path} is a pickle or an archive, and gymbal never unpickles a file")
    return start


def holds_tensors(start: bytes) -> bool:
    """Whether a file that starts so is safetensors, which has the length of its header in 8 bytes."""
    return start[4:9] == b"\0\0\0\0{"


def is_hdf5(path: Path) -> bool:
    """Whether a path names an HDF5 file, by its suffix or else by its first bytes."""
    if path.suffix in (".h5", ".hdf5"):
        return True
    return os.path.isfile(path) and path.stat().st_size > 0 and read_start(path, 2**63)[:4] == b"\x89HDF"


def read_tensors(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The arrays and the metadata of a safetensors file."""
    read_start(path, MOST_TENSOR_BYTES)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError, AttributeError, ValueError, OSError) as error:
        raise FormatError(f"{path} is truncated, damaged or not safetensors: {error}") from error


def require_version(path: Path, metadata: dict[str, str], version: int) -> None:
    """Refuse a safetensors file of gymbal's whose format has another version."""
    if (found := metadata.get("format_version")) != str(version):
        raise FormatError(
            f"{path} has format version {found}, but this gymbal reads up to {version}: install a newer one"
        )


def read_json(path: Path) -> list[Any]:
    """The documents in a file of JSON or JSON lines."""
    read_start(path, MOST_JSON_BYTES)
    try:
        return parse_json(path.read_text("utf-8-sig"), path)
    except UnicodeDecodeError as error:
        raise FormatError(f"{path} is not UTF-8 text: {error}") from error


def parse_json(text: str, path: Path | str) -> list[Any]:
    """The documents in a text of JSON or JSON lines. `path` names it in an error."""
    documents, decoder, at = [], json.JSONDecoder(), 0
    too_deep = FormatError(f"{path} nests past the limit of {MOST_NESTING} levels")
    try:
        while (at := _BLANK.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            document, at = decoder.raw_decode(text, at)
            documents.append(document)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise FormatError(f"{path} is truncated or not JSON: {error}") from error
    level = [documents]
    for _ in range(MOST_NESTING + 1):
        parts = (each.values() if isinstance(each, dict) else each for each in level)
        level = [part for each in parts for part in each if type(part) in (list, dict)]
    if level:
        raise too_deep
    return documents


def require_writable(path: Path, what: str) -> None:
    """Refuse a path at once, so that a long run does not end in a bad one. Its folder is made."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not os.path.lexists(path)
        path.open("ab").close()
        if is_new:
            path.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {what}: {error}") from error


def write_whole(path: Path, data: bytes, follows_link: bool = True) -> None:
    """Write a file so that, whatever happens, it is the old one or the new one.

    Without `follows_link`, a link is replaced. In a hub's cache, its target is other revisions' file too.
    """
    if len(data) > MOST_TENSOR_BYTES:
        raise UsageError(f"{path} would pass the limit of {MOST_TENSOR_BYTES // 2**20:,} MiB")
    target = Path(os.path.realpath(path)) if follows_link else path
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        if os.path.lexists(target) and not target.is_file():
            raise UsageError(f"cannot write {path}: it is not a file")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
