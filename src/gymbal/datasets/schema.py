"""`Schema`: the keys of a dataset that is being written, which each episode must have."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal._utils.video import choose_fps
from gymbal.core.errors import UsageError
from gymbal.core.text import ANY_TEXT
from gymbal.datasets.episode import BOOKKEEPING, Episode, Sliced, plain_key
from gymbal.datasets.source import unbounded
from gymbal.transforms.base import check_keys
from gymbal.transforms.spaces import Space, Spaces, flatten_spaces

_BLOCK_BYTES = 2**23


@dataclass(frozen=True)
class Settings:
    """What the user has said about a dataset. `DatasetWriter` describes each."""

    fps: Fraction | None
    video: bool | Sequence[str]
    robot_type: str | None
    agents: Sequence[str]
    names: Mapping[str, Any]
    spaces: Spaces
    """By dotted key."""
    nests: Spaces
    """The same spaces as they were given, in their Dicts and Tuples."""


def check_settings(
    fps: float | None,
    video: bool | Sequence[str],
    nests: Mapping[str, Space] | None,
    names: Mapping[str, Any] | None,
    robot_type: str | None,
    agents: Sequence[object],
) -> Settings:
    try:
        labels, robot_type = json.loads(json.dumps([dict(names or {}), robot_type]))
    except (TypeError, ValueError) as error:
        raise UsageError(f"names must be a dict of lists of text, and robot_type text: {error}") from error
    flat = flatten_spaces({} if nests is None else nests)
    return Settings(
        fps=None if fps is None else choose_fps(fps, None),
        video=check_keys(video, "video") if isinstance(video, Collection) and len(video) else bool(video),
        robot_type=robot_type,
        agents=list(map(str, agents)),
        names={plain_key(key): each for key, each in labels.items()},
        spaces={plain_key(key): flat[key] for key in flat if key not in (*BOOKKEEPING, "task")},
        nests=dict(nests or {}),
    )


class Schema:
    """The space of each key of a dataset."""

    def __init__(self, by_key: Spaces) -> None:
        self.spaces = by_key
        self._forms = {key: form_of(space) for key, space in by_key.items()}
        self.frame_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._forms.values())
        self.block_frames = max(_BLOCK_BYTES // self.frame_bytes, 1)
        """The number of frames to read at once."""

    def conform(self, episode: Episode, declared: Spaces) -> None:
        """Give an episode the dataset's dtypes. Only a float whose space was `declared` may be rounded."""
        if episode.columns.keys() != self._forms.keys():
            key = min(episode.columns.keys() ^ self._forms.keys())
            sides = ("dataset", "episode") if key in self._forms else ("episode", "dataset")
            raise UsageError(f"the {sides[0]} has the key {key}, but the {sides[1]} does not")
        for key, (shape, dtype) in self._forms.items():
            column = episode.columns[key]
            if column.shape[1:] != shape or column.dtype != dtype:
                episode.columns[key] = column = _convert(key, column, shape, dtype, key in declared)
                if key in episode.last:
                    episode.last[key] = column[episode.length :].copy()[0]

    def require_spaces(self, declared: Spaces) -> None:
        """Refuse spaces that differ from those that the dataset has stored."""
        for key, space in declared.items():
            ours = self.spaces.get(key, space)
            if ours != space and not is_default(ours) and not is_default(space):
                raise UsageError(f"{key} has the space {space}, but in the dataset {ours}")


def form_of(space: Space) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The shape and the dtype of one frame. Text is a Python string in an array of objects."""
    return ((), np.dtype(object)) if isinstance(space, spaces.Text) else (space.shape, space.dtype)


def default_space(shape: Sequence[int], dtype: np.dtype[Any]) -> Space:
    """The space of a key for which none is known: all that its dtype holds."""
    if dtype.kind == "O":
        return ANY_TEXT
    return unbounded(tuple(shape), dtype)


def is_default(space: Space) -> bool:
    return bool(space == default_space(*form_of(space)))


def _convert(key: str, column: Any, shape: tuple[int, ...], dtype: np.dtype[Any], may_round: bool) -> Any:
    found = column.shape[1:]
    if column.dtype == dtype == np.uint8 and len(shape) == 3 and shape[2] == 3 and found == (3, *shape[:2]):
        # The first release stored such a camera with its colours last, and kept no note of it.
        return Sliced(column, lambda pictures: np.moveaxis(pictures, 1, -1))
    if (found or (1,)) != (shape or (1,)):  # LeRobot cannot tell a number from a vector of one
        raise UsageError(f"{key} has the shape {found}, but in the dataset {shape}")
    if (column.dtype == object) == (dtype.kind == "O"):
        given = column[:]
        with np.errstate(invalid="ignore", over="ignore"):
            cast = given.astype(dtype)
            if may_round and dtype.kind == "f":
                rounding = float(np.finfo(dtype).eps)
                fits = np.allclose(cast, given, rounding, rounding, equal_nan=True)
            else:  # NumPy compares an integer with a float as floats, so the way back counts too
                fits = all(
                    np.array_equal(x, given, dtype.kind != "O") for x in (cast, cast.astype(given.dtype))
                )
        if fits:
            return cast.reshape(len(cast), *shape)
    raise UsageError(f"{key} is {column.dtype}, with values that the dataset's {dtype} cannot hold exactly")
