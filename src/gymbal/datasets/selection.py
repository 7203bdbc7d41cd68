"""`Selection`: some episodes and keys of one or several datasets, read as one."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import TypeAlias

import numpy as np

from gymbal._utils.files import as_path, is_hdf5
from gymbal.arrays.backend import Array
from gymbal.core.errors import FormatError, UsageError, unknown
from gymbal.datasets.demos import Demos
from gymbal.datasets.lerobot.reader import LeRobot
from gymbal.datasets.minari.reader import Minari
from gymbal.datasets.open_files import OpenFiles
from gymbal.datasets.source import Feature, Source, common_fps
from gymbal.transforms.base import Keys, check_keys
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import all_under, under

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Episodes: TypeAlias = Iterable[int] | slice | str | None


def open_source(path: object, files: OpenFiles, tolerance: float | None = None) -> Source:
    """The reader for a dataset's layout."""
    folder = as_path(path).absolute()
    if not os.path.exists(folder):
        raise FormatError(f"there is no folder or file {folder}")
    if not os.path.isdir(folder):
        if is_hdf5(folder):
            return Demos(folder, files)
        raise FormatError(f"{folder} is not a dataset's folder, nor an HDF5 file")
    if os.path.lexists(folder / "meta" / "info.json"):
        return LeRobot(folder, files, tolerance)
    if os.path.lexists(folder / "meta_data" / "info.json"):
        raise FormatError(f"{folder} has meta_data/, as in version v1 of LeRobot: gymbal reads v2 and later")
    for data in (folder / "data", folder):
        if os.path.lexists(data / "metadata.json"):
            return Minari(data, files)
    raise FormatError(
        f"{folder} has neither LeRobot's meta/info.json nor Minari's data/metadata.json. "
        "For HDF5 files, give a file or a list of them"
    )


class Selection:
    """The chosen episodes, numbered from 0 by `index`. `choose_keys` must be called before any is read."""

    def __init__(
        self, paths: Paths, episodes: Episodes = None, allow_nan: bool = False, tolerance: float | None = None
    ) -> None:
        if tolerance is not None and not (isinstance(tolerance, Real) and tolerance > 0):
            raise UsageError(f"tolerance must be a number of seconds above 0, not {tolerance!r}")
        listed = (
            list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
        )
        if not listed:
            raise UsageError("the list of datasets is empty")
        self.files, self._allow_nan = OpenFiles(), allow_nan
        self.sources = sources = [open_source(path, self.files, tolerance) for path in listed]
        # In a list, each dataset's numbers go on from the one before.
        self._first_numbers = np.cumsum([0, *(source.numbers.max(initial=-1) + 1 for source in sources)])
        self._first_frames = np.cumsum([0, *(source.lengths.sum() for source in sources)])
        numbers = np.concatenate([each.numbers + self._first_numbers[n] for n, each in enumerate(sources)])
        chosen = self._choose_episodes(episodes, numbers)
        self.numbers = numbers[chosen]
        self.lengths = np.concatenate([source.lengths for source in sources])[chosen]
        self.owners = np.repeat(np.arange(len(sources)), [len(source.numbers) for source in sources])[chosen]
        self.positions = np.concatenate([np.arange(len(source.numbers)) for source in sources])[chosen]
        for owner, source in enumerate(sources):
            source.prepare(self.positions[self.owners == owner])
        self.used = [sources[owner] for owner in np.unique(self.owners).tolist()] or sources[:1]
        """The datasets that have a chosen episode. Only their dtypes are known for sure."""
        self._gives_final = all(source.gives_final for source in sources)
        self.available = {key: each for source in sources for key, each in source.features.items()}
        self.features: dict[str, Feature] = {}

    def list_defaults(self, is_default: Callable[[Feature], bool], named: Collection[str] = ()) -> list[str]:
        """The keys that are read unasked, and those that a pipeline's `named` keys and nests stand for."""
        self._require_readable(named)
        # A stage of numbers that names a whole nest does not mean its texts.
        wanted = [
            *named,
            *(key for key in all_under(named, self.available) if self.available[key].kind != "text"),
        ]
        return [key for key, feature in self.available.items() if is_default(feature) or key in wanted]

    def choose_keys(self, keys: Keys | None, defaults: Iterable[str]) -> None:
        """Read the keys and nests in `keys`, or else `defaults`. All the datasets must agree on them."""
        names = list(defaults) if keys is None else self.find_keys(keys, self.available)
        first = self.used[0]
        for owner, source in enumerate(self.sources):
            if missing := [key for key in names if key not in source.features]:
                raise UsageError(
                    f"{source.path} lacks {missing[0]}, which another dataset has: leave it out of `keys`"
                )
            self._probe(source, self.positions[self.owners == owner][:3].tolist(), names)
            for key in names if source in self.used else ():
                if (ours := first.features[key].describe()) != (theirs := source.features[key].describe()):
                    raise UsageError(
                        f"{key} is {ours} in {first.path}, but {theirs} in {source.path}: "
                        "leave it out of `keys`"
                    )
        self.fps = common_fps(self.sources)
        self.features = {key: first.features[key] for key in names}

    def find_keys(self, keys: Keys | None, known: Collection[str]) -> list[str]:
        """The known keys that `keys` stand for, or all for None."""
        if keys is None:
            return list(known)
        self._require_readable(given := check_keys(keys))
        for key in given:
            if not under(key, known):
                raise unknown("key", key, known)
        return all_under(given, known)

    @cached_property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(text for source in self.sources for text in source.list_tasks().values()))

    def locate(self, index: int) -> tuple[Source, int]:
        return self.sources[self.owners[index]], int(self.positions[index])

    def gives_final(self, index: int) -> bool:
        """Whether an episode comes with its last observation unless the caller says otherwise."""
        source, position = self.locate(index)
        return self._gives_final and source.has_final(position)

    def read_episode(self, index: int, keys: Collection[str], final: bool | None) -> Sample:
        """The arrays `[time, ...]` of a whole episode."""
        source, position = self.locate(index)
        with self.files.lock:
            if final and not source.has_final(position):
                raise FormatError(
                    f"{source.path} has no last observation of episode {source.numbers[position]}"
                )
            episode = self.read_frames(index, keys, 0, int(self.lengths[index]))
            if final or (final is None and self.gives_final(index)):
                episode |= {
                    key: np.concatenate([episode[key], x]) for key, x in self.read_final(index, keys).items()
                }
        return episode

    def read_frames(self, index: int, keys: Collection[str], start: int, stop: int) -> Sample:
        """The arrays `[time, ...]` of some frames of an episode."""
        features = self.locate(index)[0].features
        if start >= stop:
            return {key: np.empty((0, *features[key].shape), features[key].dtype) for key in keys}
        return {
            key: x if features[key].encoded is None else self.decode(index, key, x)
            for key, x in self.read_encoded(index, keys, start, stop).items()
        }

    def read_encoded(self, index: int, keys: Collection[str], start: int, stop: int) -> Sample:
        """One or more frames of an episode, with pictures and texts not yet decoded."""
        pieces, count = [], 0
        for piece in self.read_pieces(index, keys, start):
            pieces.append(piece)
            if (count := count + len(next(iter(piece.values())))) >= stop - start:
                break
        return {key: np.concatenate([piece[key] for piece in pieces])[: stop - start] for key in keys}

    def read_final(self, index: int, keys: Collection[str]) -> Sample:
        """The last observation, as arrays `[1, ...]`."""
        source, position = self.locate(index)
        with _in_episode(source, position):
            last = source.read_final(position, keys)
            return {key: self._checked(source, key, x, self.lengths[index]) for key, x in last.items()}

    def read_pieces(self, index: int, keys: Collection[str], time: int = 0) -> Iterator[Sample]:
        """An episode from `time` on, in pieces. Numbers are checked, and the rest is not yet decoded."""
        source, position = self.locate(index)
        with _in_episode(source, position):
            for piece in source.read(position, keys, time) if keys else ():
                for key, x in piece.items():
                    if source.features[key].encoded is None:
                        piece[key] = self._checked(source, key, x, time)
                if self.owners[index]:
                    self._renumber(piece, int(self.owners[index]))
                time += len(x)
                yield piece

    def decode(self, index: int, key: str, encoded: Array) -> Array:
        source, position = self.locate(index)
        with _in_episode(source, position):
            return self._checked(source, key, source.decode(position, key, encoded), 0)

    def count_video_frames(self, index: int, key: str) -> int:
        source, position = self.locate(index)
        with _in_episode(source, position):
            return source.count_video_frames(position, key)

    def _require_readable(self, keys: Collection[str]) -> None:
        for source in self.sources:
            if unread := [key for key in keys if key in source.unread]:
                raise UsageError(
                    f"{unread[0]} in {source.path} has a dtype or shape that gymbal does not read"
                )

    def _checked(self, source: Source, key: str, x: Array, time: int) -> Array:
        """Frames from `time` on in their feature's dtype. The files may differ in theirs."""
        feature, is_float = source.features[key], x.dtype.kind == "f"
        if is_float and not (self._allow_nan or feature.is_camera) and np.isnan(x).any():
            raise FormatError(
                f"{source.path} has a NaN or a missing value in {feature.name}, "
                f"{name_place(np.isnan(x), time)}. Leave out that episode or key, or pass allow_nan=True"
            )
        if x.dtype == feature.dtype:
            return x
        with np.errstate(all="ignore"):
            cast = x.astype(feature.dtype)
        may_round = is_float and feature.dtype.kind == "f"
        if (is_lost := np.isinf(cast) & np.isfinite(x) if may_round else cast != x).any():
            raise FormatError(
                f"{source.path} has {x[is_lost][0]} in {feature.name}, which is {feature.dtype}"
            )
        return cast

    def _renumber(self, piece: Sample, owner: int) -> None:
        """Make LeRobot's numbers those of the whole list of datasets."""
        for key, firsts in (("episode_index", self._first_numbers), ("index", self._first_frames)):
            if key in piece:
                piece[key] = piece[key] + int(firsts[owner])
        if "task_index" in piece:
            texts = self.sources[owner].list_tasks()
            old, where = np.unique(piece["task_index"], return_inverse=True)
            new = [self.tasks.index(texts[each]) if each in texts else -1 for each in old.tolist()]
            piece["task_index"] = np.array(new, old.dtype)[where]

    def _probe(self, source: Source, positions: Sequence[int], keys: list[str]) -> None:
        """Widen each dtype to that of the first frame, since metadata may say float32 for float64."""
        features = source.features
        unsure = [
            key
            for key in keys
            if features[key].kind == "numbers"
            or (features[key].kind == "picture" and 3 not in features[key].shape)
        ]
        for position in positions if unsure else ():
            with suppress(FormatError):  # it is raised when that episode is read
                for key, x in next(source.read(position, unsure), {}).items():
                    first = x if features[key].encoded is None else source.decode(position, key, x[:1])
                    features[key] = replace(
                        features[key], dtype=np.result_type(features[key].dtype, first.dtype)
                    )
                return

    def _choose_episodes(self, episodes: Episodes, numbers: Array) -> Array:
        """The places in `numbers` of the chosen ones."""
        if episodes is None or isinstance(episodes, slice):
            return np.arange(len(numbers))[episodes or slice(None)]
        if isinstance(episodes, str):
            name, episodes = episodes, list[int]()
            for source, first in zip(self.sources, self._first_numbers.tolist(), strict=False):
                if name not in (splits := source.list_splits()):
                    raise unknown("split", name, splits)
                episodes += [first + number for number in splits[name]]
        given = np.asarray(list(episodes) if isinstance(episodes, Iterable) else None)
        if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
            raise UsageError(
                f"episodes must be a list of numbers, a slice or a split's name, not {reprlib.repr(episodes)}"
            )
        if len(absent := given[~np.isin(given, numbers)]):
            have = f"they go from {numbers[0]} to {numbers[-1]}" if len(numbers) else "there are none"
            raise UsageError(f"there is no episode {absent[0]}: {have}")
        if len(set(given.tolist())) < len(given):
            raise UsageError(f"episodes names an episode twice: {reprlib.repr(episodes)}")
        return numbers.searchsorted(given)


def name_place(is_wrong: Array, first: int = 0) -> str:
    """The first true place of a mask `[time, ...]`, in words. Its frames are numbered from `first`."""
    frame, *rest = map(int, np.unravel_index(is_wrong.argmax(), is_wrong.shape))
    return f"at frame {first + frame}" + (f", index {rest}" if rest else "")


@contextmanager
def _in_episode(source: Source, position: int) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(f"episode {source.numbers[position]}: {error}") from error
