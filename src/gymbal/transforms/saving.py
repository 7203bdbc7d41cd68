"""What a snapshot holds of a pipeline: its recipe, which must agree, and the state of each stage."""

from __future__ import annotations

import random
import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gymbal.arrays.backend import as_numbers
from gymbal.arrays.tracing import forget_traces
from gymbal.state import Encoded, Native, decode, encode
from gymbal.state.native import Write
from gymbal.transforms.arguments import are_equal, brief, defaults_of

if TYPE_CHECKING:
    from gymbal.transforms.base import Transform

_SIMPLE = (int, float, np.generic, np.random.Generator, np.random.RandomState, random.Random)
_SETTINGS = frozenset(
    ["arguments", "keys", "extra_keys", "out_keys", "spaces", "_call_arguments", "_cleared_keys", "_plan"]
)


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


class StageState(Native):
    """How a transform is saved: what it has learned, and its own attributes."""

    def get_state(self, obj: Transform, episodes: bool) -> Encoded:
        return encode(obj.get_state(), "what it has learned") if obj.learns else None

    def prepare_state(self, obj: Transform, state: Encoded) -> Write:
        learned = decode(state) if obj.learns else None

        def write() -> None:
            if obj.learns:
                forget_traces([obj])
                obj.set_state(learned)

        return write

    def attributes(self, obj: Transform) -> list[str]:
        if vars(type(obj)).get("has_fixed_attributes"):
            return []
        # The `get_state` of one that learns stands for all but the simplest.
        own = (name for name, x in vars(obj).items() if not obj.learns or isinstance(x, _SIMPLE))
        return [name for name in own if name not in _SETTINGS]


class PipelineState(Native):
    """How a pipeline is saved: as its stages."""

    def attributes(self, obj: Transform) -> list[str]:
        return ["transforms"]


def _numbers(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield from _numbers(value[name])
    elif not isinstance(value, type) and (numbers := as_numbers(value)) is not None:
        yield numbers.astype(float).ravel()
