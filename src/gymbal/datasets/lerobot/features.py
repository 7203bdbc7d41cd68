"""The features in LeRobot's `info.json`, and the templates of its paths."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from gymbal.core.errors import FormatError
from gymbal.datasets.episode import ACTIONS
from gymbal.datasets.source import OBJECTS, SPACE_ERRORS, Feature
from gymbal.datasets.space_json import build_space
from gymbal.transforms.spaces import Space, root_of

_NUMERIC = re.compile(r"bool|double|(u?int|float)\d*")
_FIELD = re.compile(r"\{(\w+)(?::(0\d{1,2})?d)?\}")


def parse_features(entries: object, path: Path) -> dict[str, Feature | None]:
    """The feature of each key, or None for one of a kind that gymbal does not read."""
    if not isinstance(entries, dict) or not all(isinstance(each, dict) for each in entries.values()):
        raise FormatError(f"{path}: features must be an object with an object for each column")
    features: dict[str, Feature | None] = {}
    for name, entry in entries.items():
        if (feature := _parse(name, entry, path)) and "space" in entry:
            feature = replace(feature, space=_parse_space(feature, entry["space"], path))
        features[str(entry.get("key", name))] = feature
    if not any(feature and feature.in_episodes for feature in features.values()):
        raise FormatError(f"{path} lists no numeric feature")
    return features


def camera_facts(entry: dict[str, Any]) -> dict[str, Any]:
    """A camera's settings. Versions differ in where they keep them, and in the prefix of their names."""
    parts = [part for name in ("video_info", "info") if isinstance(part := entry.get(name), dict)]
    return {name.removeprefix("video."): value for part in parts for name, value in part.items()}


def depth_dtype(entry: dict[str, Any]) -> str | None:
    """The dtype of a depth camera's pictures, or None for any other camera."""
    facts = camera_facts(entry)
    return ("float32" if facts.get("depth_unit") == "m" else "uint16") if facts.get("is_depth_map") else None


def require_inside(name: str, template: str, path: Path) -> None:
    """Refuse a path that leaves the folder. Links are followed: a hub's download consists of them."""
    parts = PureWindowsPath(template)  # it knows both kinds of slash
    if parts.anchor or ".." in parts.parts or "\0" in template:
        raise FormatError(f"{path}: {name} {template!r:.200} leads outside the dataset's folder")


def check_template(info: dict[str, Any], name: str, fields: Collection[str], path: Path) -> str:
    """A template of paths that is safe for `str.format`, which can reach into objects or pad a gigabyte."""
    template = info.get(name)
    rest = _FIELD.sub(lambda found: "" if found[1] in fields else found[0], str(template))
    if not isinstance(template, str) or "{" in rest or "}" in rest or "{video_key:" in template:
        raise FormatError(f"{path}: {name} must be a path with {list(fields)}, not {template!r:.200}")
    return template


def _parse(name: str, entry: dict[str, Any], path: Path) -> Feature | None:
    dtype, shape = entry.get("dtype"), entry.get("shape")
    if not isinstance(dtype, str) or not re.fullmatch(r"[a-z][a-z\d_]*", dtype):
        raise FormatError(f"{path}: {name} has the dtype {reprlib.repr(dtype)}")
    is_shape = isinstance(shape, list) and all(type(side) is int and side > 0 for side in shape)
    sides: list[int] = entry["shape"] if is_shape else []
    if dtype in ("image", "video"):
        return _parse_camera(name, entry, tuple(sides)) if len(sides) in (2, 3) else None
    if dtype == "string" and shape in ([], [1]):
        return Feature.text(name)
    if not _NUMERIC.fullmatch(dtype):
        return None
    if not is_shape:
        raise FormatError(f"{path}: {name} has the shape {reprlib.repr(shape)}")
    if dtype not in np.sctypeDict:
        raise FormatError(f"{path}: {name} has the dtype {dtype!r}")
    # LeRobot cannot tell a number from a vector of one. Record notes which, and any name it changed.
    is_scalar = entry.get("scalar", root_of(name) not in ("observation", *ACTIONS))
    dtype = "float32" if dtype == "float" else dtype  # as in Arrow
    return Feature(name, () if shape == [1] and is_scalar else tuple(sides), np.dtype(dtype))


def _parse_space(feature: Feature, entry: Any, path: Path) -> Space:
    try:
        space = build_space(entry)
    except SPACE_ERRORS as error:
        raise FormatError(f"{path}: the space of {feature.name} cannot be read: {error!r:.200}") from error
    return space if feature.kind == "text" or space.shape == feature.shape else None


def _parse_camera(name: str, entry: dict[str, Any], shape: tuple[int, ...]) -> Feature:
    if len(shape) == 2:
        shape = (*shape, 1)
    elif shape[0] in (1, 3) and (shape[2] > 4 or str(entry.get("names")).startswith("['channel")):
        shape = (*shape[1:], shape[0])
    if entry.get("colour_axis") == 0:  # Record's note of how the simulator gave it
        shape = (shape[2], *shape[:2])
    dtype = np.dtype(depth_dtype(entry) or "uint8")
    if entry["dtype"] == "video":
        return Feature(name, shape, dtype, "video", np.dtype(np.float64), in_episodes=False)
    return Feature(name, shape, dtype, "picture", OBJECTS, in_episodes="colour_axis" in entry)
