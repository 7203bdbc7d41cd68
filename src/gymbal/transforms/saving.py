"""What a snapshot holds of a pipeline: its recipe, which must agree, and the state of each stage."""

from __future__ import annotations

import random
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from array_api_compat import is_torch_array

from gymbal.arrays.backend import as_numbers
from gymbal.state import get_state, prepare_state
from gymbal.transforms.arguments import are_equal, brief, defaults_of

if TYPE_CHECKING:
    from gymbal.transforms.base import Transform

_DATA = (int, float, np.ndarray, np.generic, np.random.Generator, np.random.RandomState, random.Random)
_SETTINGS = ("arguments", "spaces")


def recipe(stage: Transform) -> str:
    """The stage and its arguments as text, with a checksum for the numbers that are too many to print."""
    defaults, parts = defaults_of(type(stage).__init__), []
    for name, value in sorted((stage.arguments | {"keys": list(stage.keys)}).items()):
        if name not in defaults or not are_equal(value, defaults[name]):
            numbers = np.concatenate([[], *_numbers(value)])
            is_many = numbers.size > 1 or (numbers.size and isinstance(value, Mapping))
            text = (
                f"#{zlib.crc32(numbers.data):08x}"
                if is_many
                else brief(numbers[0] if numbers.size else value)
            )
            parts.append(f"{name}={text}")
    return f"{type(stage).__name__}({', '.join(parts)})"


def save_stage(stage: Transform) -> dict[str, Any]:
    """What a stage has learned, and its attributes of plain data, such as a counter or a generator."""
    attributes = {name: x for name, x in vars(stage).items() if _is_data(x) and name not in _SETTINGS}
    return {"learned": stage.get_state() if stage.learns else None, "attributes": attributes}


def restore_stage(stage: Transform, state: dict[str, Any]) -> None:
    if stage.learns:
        stage.set_state(state["learned"])
    # They are written in place, since a function from `prepare` may hold them.
    live, name = SimpleNamespace(**save_stage(stage)["attributes"]), type(stage).__name__
    prepare_state(live, get_state(SimpleNamespace(**state["attributes"]), name), name)()
    vars(stage).update(vars(live))


def _is_data(value: Any) -> bool:
    if isinstance(value, dict | list | deque):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, _DATA) or hasattr(value, "manual_seed") or is_torch_array(value)


def _numbers(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield from _numbers(value[name])
    elif not isinstance(value, type) and (numbers := as_numbers(value)) is not None:
        yield numbers.astype(float).ravel()
