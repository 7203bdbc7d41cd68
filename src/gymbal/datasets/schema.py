"""`Schema`: the keys of a dataset that is being written, which each episode must have."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal._utils.video import choose_fps
from gymbal.core.errors import UsageError
from gymbal.core.text import ANY_TEXT
from gymbal.datasets.episode import COUNTERS, Episode, dtype_of, plain_key
from gymbal.datasets.source import unbounded
from gymbal.transforms.base import check_keys
from gymbal.transforms.spaces import Space, Spaces, flatten_spaces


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
        spaces={plain_key(key): flat[key] for key in flat if key not in (*COUNTERS, "timestamp", "task")},
        nests=dict(nests or {}),
    )


class Schema:
    """The space of each key of a dataset."""

    def __init__(self, by_key: Spaces) -> None:
        self.spaces = by_key
        self._forms = {key: form_of(space) for key, space in by_key.items()}

    def conform(self, episode: Episode, declared: Spaces) -> Episode:
        """The episode in the dataset's dtypes. Only a float whose space was `declared` may lose precision."""
        if episode.columns.keys() != self._forms.keys():
            key = min(episode.columns.keys() ^ self._forms.keys())
            sides = ("dataset", "episode") if key in self._forms else ("episode", "dataset")
            raise UsageError(f"the {sides[0]} has the key {key}, but the {sides[1]} does not")
        for key, (shape, dtype) in self._forms.items():
            column = episode.columns[key]
            if column.shape[1:] != shape or dtype_of(column) != dtype:
                column = _convert(key, np.asarray(column[:]), shape, dtype, key in declared)
                last = {key: column[-1].copy()} if key in episode.last else {}
                episode = replace(episode, columns=episode.columns | {key: column}, last=episode.last | last)
        return episode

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


def _convert(key: str, given: Any, shape: tuple[int, ...], dtype: np.dtype[Any], may_round: bool) -> Any:
    # LeRobot cannot tell a number from a vector of one.
    if (given.shape[1:] or (1,)) != (shape or (1,)):
        raise UsageError(f"{key} has the shape {given.shape[1:]}, but in the dataset {shape}")
    if (given.dtype == object) == (dtype.kind == "O"):
        with np.errstate(invalid="ignore", over="ignore"):
            cast = given.astype(dtype)
        rounding = float(np.finfo(dtype).eps) if may_round and dtype.kind == "f" else 0
        if (
            np.allclose(cast, given, rounding, rounding, True)
            if rounding
            else np.array_equal(cast, given, True)
        ):
            return cast.reshape(len(cast), *shape)
    raise UsageError(f"{key} is {given.dtype}, with values that the dataset's {dtype} cannot hold exactly")
