"""From dotted keys back to nested spaces."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from gymbal.core.errors import UsageError
from gymbal.transforms.spaces import Spaces, under


def nest_spaces(key: str, flat: Spaces, model: Any = None) -> Any:
    """The space of all that `flat` has under `key`.

    What is left of the space `model` keeps its names and its order, and a Tuple stays one while its
    parts count from 0.
    """
    names = under(key, flat)
    if names == [key]:
        return flat[key]
    if key in names:
        raise UsageError(f"{key} cannot be both one array and a nest, as in {names}")
    is_tuple = isinstance(model, spaces.Tuple)
    known: dict[Any, Any] = {}
    if isinstance(model, spaces.Dict | spaces.Tuple):
        known = dict(enumerate(model)) if isinstance(model, spaces.Tuple) else model.spaces
    groups: dict[Any, Spaces] = {part: {} for part in known}
    for name in names:
        # The name of a known part may itself hold dots.
        holders = [part for part in known if under(f"{key}.{part}", [name])]
        part = max(holders, key=lambda each: len(str(each)), default=name[len(key) + 1 :].partition(".")[0])
        groups.setdefault(part, {})[name] = flat[name]
    parts = {part: nest_spaces(f"{key}.{part}", own, known.get(part)) for part, own in groups.items() if own}
    if is_tuple and list(parts) == list(range(len(parts))):
        return spaces.Tuple(parts.values())
    return spaces.Dict([(str(part) if is_tuple else part, space) for part, space in parts.items()])
