"""The spaces and rotations of the raw actions, as metadata of an exported graph. A Controller needs them."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiDiscrete

from gymbal.core.errors import FormatError, UsageError
from gymbal.export.runtime import Model
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.rotation_dims import RotationDims
from gymbal.transforms.spaces import Space, Spaces, bounds, under

_NAME = "gymbal.commands"


def write_commands(proto: Any, pipeline: Pipeline) -> None:
    """Add the metadata to an ONNX model."""
    spaces = pipeline.spaces or {}
    document: dict[str, Any] = {"spaces": {key: _describe(spaces[key]) for key in under("action", spaces)}}
    with suppress(UsageError):  # the graph is right without them
        document["rotations"] = [asdict(dims) for dims in pipeline.rotations()]
    proto.metadata_props.add(key=_NAME, value=json.dumps(document, default=lambda x: x.tolist()))


def read_commands(model: Model) -> tuple[Spaces, list[RotationDims] | None]:
    """What `write_commands` wrote, or nothing. The rotations are None if they could not be found."""
    for entry in model.proto.metadata_props:
        if entry.key == _NAME:
            try:
                document = json.loads(entry.value)
                spaces = {key: _build(**each) for key, each in document["spaces"].items()}
                found = document.get("rotations")
                return spaces, found and [RotationDims(**each) for each in found]
            except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
                raise FormatError(f"{model.name} has damaged metadata {_NAME}: {error}") from error
    return {}, []


def _describe(space: Space) -> dict[str, Any]:
    low, high = bounds(space)
    return {"is_box": isinstance(space, Box), "low": low, "high": high, "dtype": space.dtype.name}


def _build(is_box: bool, low: Any, high: Any, dtype: Any) -> Space:
    low, high = np.array(low, dtype), np.array(high, dtype)
    return Box(low, high, low.shape, dtype) if is_box else MultiDiscrete(high - low + 1, dtype, start=low)
