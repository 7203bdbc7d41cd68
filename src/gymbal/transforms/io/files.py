"""The file of a pipeline: safetensors, with a JSON recipe in its metadata.

docs/reference/files.md has the format.
"""

from __future__ import annotations

import inspect
import json
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from array_api_compat import is_array_api_obj
from gymnasium import spaces

from gymbal._utils.files import MOST_NESTING, as_path, parse_json, read_tensors, require_version, write_whole
from gymbal.arrays.backend import to_host
from gymbal.core.errors import FormatError, UsageError
from gymbal.transforms.base import Transform
from gymbal.transforms.registry import KINDS, name_of
from gymbal.transforms.spaces import Spaces, box, require_small

FORMAT, VERSION = "gymbal.pipeline", 1

_SCALAR_TYPES: tuple[Any, ...] = (bool, int, float, *(np.dtype(code).type for code in "?bBhHiIlLqQefd"))

Built = TypeVar("Built", bound=Transform)


def save(stages: Sequence[Transform], inputs: Spaces | None, path: str | os.PathLike[str]) -> None:
    """Write the stages, and the spaces that they are bound to."""
    tensors: dict[str, Any] = {}
    recipe = {
        "spaces": inputs and [[key, _encode(_describe(space), tensors)] for key, space in inputs.items()],
        "transforms": [_encode_stage(stage, tensors) for stage in stages],
    }
    metadata = {"format": FORMAT, "format_version": str(VERSION), "recipe": json.dumps(recipe)}
    write_whole(as_path(path), safetensors.numpy.save(tensors, metadata))


def load(given: str | os.PathLike[str], build: Callable[[list[Transform], Spaces | None], Built]) -> Built:
    """The pipeline in a file. `build` makes it of its stages and its spaces."""
    path = as_path(given)
    tensors, metadata = read_tensors(path)
    if (found := metadata.get("format")) != FORMAT:
        is_snapshot = found == "gymbal.snapshot"
        hint = (
            ", but a snapshot: use Snapshot.load"
            if is_snapshot
            else "; if it holds statistics, use load_stats"
        )
        raise FormatError(f"{path} is not a gymbal pipeline{hint}")
    require_version(path, metadata, VERSION)
    try:
        (recipe,) = parse_json(metadata["recipe"], path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # whoever built it has been told
            stages = [_build_stage(each, tensors) for each in recipe["transforms"]]
        inputs = recipe["spaces"] and {
            key: _build_space(**_decode(form, tensors)) for key, form in recipe["spaces"]
        }
        states = [_decode(each["state"], tensors) for each in recipe["transforms"]]
        # Fixed coefficients decide the spaces that follow, while what is learned takes its shape from them.
        for stage, state in zip(stages, states, strict=True):
            if not stage.learns:
                stage.set_state(state)
        pipeline = build(stages, inputs)
        for stage, state in zip(stages, states, strict=True):
            if stage.learns:
                stage.set_state(state)
    except UsageError as error:
        raise FormatError(f"{path}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError, OverflowError) as error:
        raise FormatError(f"{path} has a damaged recipe ({type(error).__name__}: {error})") from error
    return pipeline


def _encode_stage(stage: Transform, tensors: dict[str, Any]) -> dict[str, Any]:
    kind = name_of(stage)
    try:
        inspect.signature(stage.__init__).bind(**stage.arguments)  # type: ignore[misc]
    except TypeError as error:
        raise UsageError(
            f"{kind} cannot be saved: its arguments must all be possible by name ({error})"
        ) from None
    try:
        arguments = {name: _encode(value, tensors) for name, value in stage.arguments.items()}
        state = _encode(stage.get_state(), tensors)
    except UsageError as error:
        raise UsageError(f"{kind} cannot be saved: {error}") from None
    if state is not None and type(stage).set_state is Transform.set_state:
        raise UsageError(f"{kind} cannot be saved: it has a `get_state`, so it needs a `set_state`")
    return {"type": kind, "arguments": arguments, "state": state}


def _build_stage(each: Mapping[str, Any], tensors: Mapping[str, Any]) -> Transform:
    if each["type"] not in KINDS:
        raise UsageError(
            f"the transform {each['type']!r} is not registered: import the module that defines it"
        )
    arguments = {name: _decode(value, tensors) for name, value in each["arguments"].items()}
    return KINDS[each["type"]](**arguments)


def _encode(value: Any, tensors: dict[str, Any], depth: int = 0) -> Any:
    """The value as JSON. Every object in it has one entry, whose name tells what it stands for."""
    if 2 * depth > MOST_NESTING - 8:
        raise UsageError("an argument nests too deeply")
    if isinstance(value, np.number | np.bool_):
        return {"scalar": _encode(np.array(value), tensors)["tensor"]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.dtype | type) and any(value == kind for kind in _SCALAR_TYPES):
        return {"dtype": np.dtype(value).name}
    if isinstance(value, list | tuple):
        parts = [_encode(part, tensors, depth + 1) for part in value]
        return parts if isinstance(value, list) else {"tuple": parts}
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {"dict": {name: _encode(part, tensors, depth + 1) for name, part in value.items()}}
    if (
        not isinstance(value, type)
        and is_array_api_obj(value)
        and (array := to_host(value)).dtype.kind in "biuf"
    ):
        tensors[name := str(len(tensors))] = np.asarray(array, order="C")
        return {"tensor": name}
    raise UsageError(f"a file holds numbers, strings, arrays, lists and dicts, not {type(value).__name__}")


def _decode(value: Any, tensors: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_decode(part, tensors) for part in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "dict":
        return {name: _decode(part, tensors) for name, part in content.items()}
    if kind == "scalar":
        return tensors[content][()]
    if kind == "tuple":
        return tuple(_decode(content, tensors))
    if kind == "dtype":
        return {np.dtype(each).name: np.dtype(each) for each in _SCALAR_TYPES}[content]
    return float(content) if kind == "float" else {"tensor": tensors}[kind][content]


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        return {"type": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Text):
        return {
            "type": "Text",
            "low": space.min_length,
            "high": space.max_length,
            "charset": space.characters,
        }
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": space.n if type(space.n) is int else tuple(map(int, space.shape))}
    is_one = isinstance(space, spaces.Discrete)
    counts, start = (
        np.asarray(part, space.dtype) for part in (space.n if is_one else space.nvec, space.start)
    )
    return {"type": "Discrete" if is_one else "MultiDiscrete", "n": counts, "start": start}


def _build_space(
    type: str, n: Any = None, start: Any = None, low: Any = None, high: Any = None, charset: str = ""
) -> Any:
    if type == "Text":
        return spaces.Text(high, min_length=low, charset=charset)
    if type == "Box":
        return box(low, high, low.shape, low.dtype)
    if type == "MultiBinary":
        require_small(tuple(np.ravel(n).tolist()))
        return spaces.MultiBinary(n)
    if type == "Discrete":
        return spaces.Discrete(int(n), start=int(start), dtype=n.dtype.type)
    return {"MultiDiscrete": spaces.MultiDiscrete}[type](n, n.dtype.type, start=start)
