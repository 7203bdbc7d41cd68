"""Text in observations. Such a leaf is a NumPy array of `[rows]` strings, of dtype object, on the host."""

from __future__ import annotations

import string
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.core.errors import UsageError

TEXT = np.dtype(object)
"""The dtype of a leaf of text. NumPy's own strings have a fixed width, and would cut a longer one short."""

ANY_TEXT = spaces.Text(4096, min_length=0, charset=frozenset(string.printable))
"""The space of strings for which a simulator declares no `Text`. Its limits are not enforced."""

TEXT_ADVICE = "turn it into integers with T.Tokenize, or drop it with T.Select"


def is_text(space: Any) -> bool:
    """Whether a space holds single strings, as `Text` and MiniGrid's `MissionSpace` do."""
    return isinstance(space, spaces.Text) or (space.shape is None and getattr(space.dtype, "kind", "") == "U")


def holds_text(array: Any) -> bool:
    """Whether a leaf of an observation is one of text."""
    return type(array) is np.ndarray and array.dtype.hasobject


def require_no_text(space: Any, user: str, key: str = "observation") -> None:
    """Raise UsageError if a space has text, which `user` cannot take."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, part in _parts(space).items():
            require_no_text(part, user, f"{key}.{name}")
    elif is_text(space):
        raise UsageError(f"{key} is text, which {user} cannot take: {TEXT_ADVICE}")


def with_plain_text(space: Any) -> Any:
    """`space`, with `ANY_TEXT` for each space of strings in it that is no `Text`."""
    if isinstance(space, spaces.Box | spaces.Text) or not isinstance(space, spaces.Space):
        return space
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return ANY_TEXT if is_text(space) else space
    given = _parts(space)
    parts = {name: with_plain_text(part) for name, part in given.items()}
    if all(parts[name] is part for name, part in given.items()):
        return space
    return (
        spaces.Dict(list(parts.items())) if isinstance(space, spaces.Dict) else spaces.Tuple(parts.values())
    )


def _parts(space: Any) -> dict[Any, Any]:
    return space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(space))
