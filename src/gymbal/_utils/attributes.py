"""Attributes by dotted name."""

from __future__ import annotations

from typing import Any

from gymbal.core.errors import UsageError


def resolve_attribute(root: object, name: str, create: bool = False) -> tuple[Any, str]:
    """The object that holds the dotted `name`, and the name's last part. With `create`, that may be new."""
    *path, last = name.split(".")
    holder = root
    for depth, part in enumerate([*path] if create else [*path, last]):
        if not hasattr(holder, part):
            raise UsageError(f"{type(holder).__name__} has no attribute {part!r}")
        if depth < len(path):
            holder = getattr(holder, part)
    return holder, last
