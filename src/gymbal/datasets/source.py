"""`Source`, the base class of the formats' readers, and `Feature`, its description of one key."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError, UsageError
from gymbal.datasets import parquet
from gymbal.datasets.open_files import OpenFiles
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Space, box

TASK = "task"
OBJECTS, INTEGERS = np.dtype(object), np.dtype(np.int64)

SPACE_ERRORS = KeyError, TypeError, ValueError, AttributeError, OverflowError, AssertionError, UsageError
"""The errors that a bad entry for a space leads to."""


@dataclass(frozen=True)
class Feature:
    """One key of a dataset."""

    name: str
    """The name under which it is stored."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    kind: Literal["numbers", "picture", "video", "text"] = "numbers"
    encoded: np.dtype[Any] | None = None
    """The dtype of a frame before it is decoded: object for its bytes, or that of its place in a file."""
    in_episodes: bool = True
    """Whether `read_episodes` gives it unasked."""
    in_dataset: bool = True
    """Whether a `Dataset` gives it unasked."""
    space: Space = None
    """Its space, if the dataset has one."""

    @classmethod
    def text(cls, name: str, encoded: np.dtype[Any] = OBJECTS) -> Feature:
        return cls(name, (), OBJECTS, "text", encoded, in_episodes=False)

    @property
    def is_camera(self) -> bool:
        return self.kind in ("picture", "video")

    def describe(self) -> str:
        return "text" if self.kind == "text" else f"{self.dtype}{list(self.shape)}"


class Source(ABC):
    """A dataset on disk whose metadata have been read. An episode is known by its position in `numbers`."""

    path: Path
    stats_file: Path
    """The file in which its statistics belong."""
    features: dict[str, Feature]
    numbers: Array
    """The stored number of each episode, in rising order."""
    lengths: Array
    """The number of frames in each episode. The last observation is no frame."""
    unread: tuple[str, ...] = ()
    """The columns of a kind that gymbal does not read."""
    version: object = None
    fps: float | None = None
    gives_final: bool = False
    """Whether an episode has its last observation unless the caller says otherwise."""

    def __init__(self, path: Path, files: OpenFiles) -> None:
        self.path, self.files = path, files

    @abstractmethod
    def read(self, position: int, keys: Collection[str], first: int = 0) -> Iterator[Sample]:
        """An episode's frames from `first` on, in pieces `[time, ...]`, not yet decoded."""

    @abstractmethod
    def decode(self, position: int, key: str, encoded: Array) -> Array:
        """The frames `[time, ...]` of a key whose feature is `encoded`."""

    @abstractmethod
    def has_final(self, position: int) -> bool:
        """Whether an episode's last observation is kept."""

    @abstractmethod
    def read_final(self, position: int, keys: Collection[str]) -> Sample:
        """An episode's last observation, decoded, as arrays `[1, ...]`. Other keys are left out."""

    @abstractmethod
    def list_tasks(self) -> Mapping[int, str]:
        """The text of each task, by its number."""

    @abstractmethod
    def read_seed(self, position: int) -> int | None:
        """The seed from which an episode began, if that is known."""

    def list_splits(self) -> Mapping[str, Sequence[int]]:
        """The stored numbers of the episodes in each named split."""
        return {}

    def prepare(self, positions: Array) -> None:  # noqa: B027
        """Check that the files of the episodes that will be read are there."""

    def neighbours(self, position: int) -> Sequence[int]:
        """The episodes that cost little more to read together, in this order, than this one does alone."""
        return [position]

    def count_video_frames(self, position: int, key: str) -> int:
        """The number of pictures that a camera has in an episode. Only a video can have too few or many."""
        return int(self.lengths[position])


def read_in_pieces(
    features: Mapping[str, Feature], first: int, length: int, read: Callable[[str, int, int], Array]
) -> Iterator[Sample]:
    """An episode's pieces, by `read(key, start, stop)`. A key that is read later gets its frames' numbers."""
    later = [key for key, feature in features.items() if feature.encoded == INTEGERS]
    width = 1 + sum(math.prod(feature.shape) for key, feature in features.items() if key not in later)
    rows = max(parquet.BATCH // width, 1)
    for start in range(first, length, rows):
        stop = min(start + rows, length)
        yield {key: np.arange(start, stop) if key in later else read(key, start, stop) for key in features}


def as_fps(value: object) -> float | None:
    """A stored frame rate, or None if it is missing or of no use."""
    return value if isinstance(value, int | float) and 0 < value < 2**32 else None


def common_fps(sources: Iterable[Source]) -> float | None:
    """The frame rate of those datasets that have one, which must agree."""
    if len(rates := {source.fps: source.path for source in sources if source.fps}) > 1:
        listed = " and ".join(f"{fps:g} in {path}" for fps, path in rates.items())
        raise UsageError(f"the datasets differ in fps, and so in what a step is: {listed}")
    return next(iter(rates), None)


def unbounded(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Space:
    """The space of all arrays of this shape and dtype."""
    if dtype.kind in "iu":
        return box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    return box(0, 1, shape, dtype) if dtype.kind == "b" else box(-np.inf, np.inf, shape, dtype)


def require_length(where: object, found: int, listed: int) -> None:
    if found != listed:
        raise FormatError(f"{where} has {found} frames, but the metadata say {listed}")
