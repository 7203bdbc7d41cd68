"""`Dataset`: any frame or episode of a dataset on disk, through a pipeline."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError
from gymbal.datasets.binding import bind_pipeline, find_space
from gymbal.datasets.cache import FrameCache
from gymbal.datasets.draws import SampleSeeds
from gymbal.datasets.episode import IS_PAD
from gymbal.datasets.read import check_chunk, in_windows, is_action
from gymbal.datasets.selection import Episodes, Paths, Selection
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.pipeline import Pipeline
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import Spaces
from gymbal.transforms.window import WindowRunner

_BLOCK_FRAMES = 16
"""A longer history is decoded in blocks, so that its pictures are never all in memory."""


class Dataset:
    """The frames of a LeRobot, Minari, robomimic, LIBERO or ManiSkill dataset, ready for a `DataLoader`.

    `data[i]` is one frame: a flat dict of NumPy arrays, with the text of its "task". It equals that frame of
    `pipeline.replay(episode)`, and so what the policy sees live. `len(data)` is the number of frames.

    Args:
        path: A dataset's folder or HDF5 file, or a list of them, which are then read as one.
        episodes: The episodes to read: a list of their numbers, a slice, or the name of a split.
        keys: The keys or nests to read. No others are decoded.
        chunk: Makes each action the window `[chunk, ...]` of those from that frame on. Past the episode's
            end it repeats the last action, and `action_is_pad` is true.
        pipeline: A pipeline, or its transforms. One without spaces is bound to the dataset's.
        training: Whether the stages that augment act, with new draws for each sample. No stage learns.
        seed: Fixes those draws.
        allow_nan: Gives a NaN as it is. Otherwise reading its episode raises `FormatError`.
        tolerance: The seconds by which a timestamp may miss its video's frame. By default it is a tenth of a
            frame's period, and at most it is half.

    Raises:
        FormatError: If a file is missing or damaged. Frames are checked when they are first read.
    """

    def __init__(
        self,
        path: Paths,
        episodes: Episodes = None,
        keys: Keys | None = None,
        chunk: int | None = None,
        pipeline: Transform | Sequence[Transform] | None = None,
        training: bool = False,
        seed: int | None = None,
        *,
        allow_nan: bool = False,
        tolerance: float | None = None,
    ) -> None:
        self._selection = selection = Selection(path, episodes, allow_nan, tolerance)
        self.pipeline = pipeline if pipeline is None or isinstance(pipeline, Pipeline) else Pipeline(pipeline)
        """The `Pipeline` that the frames go through, or None."""
        named = () if self.pipeline is None else self.pipeline.keys
        selection.choose_keys(keys, selection.list_defaults(lambda feature: feature.in_dataset, named))
        features = selection.features
        check_chunk(chunk, features)
        self._chunk, self._training, self._seeds = chunk, training, SampleSeeds(seed, training)
        self.lengths: Array = selection.lengths.copy()
        """The number of frames in each episode."""
        self.episode_numbers: Array = selection.numbers.copy()
        """The number of each episode in the whole dataset, as `episodes` takes it."""
        self.num_episodes = len(self.lengths)
        """The number of chosen episodes."""
        self.fps = selection.fps
        """The frames a second, or None if the dataset does not say."""
        self.unread = list(dict.fromkeys(key for source in selection.sources for key in source.unread))
        """The columns of a kind that gymbal does not read."""
        self.cameras = [key for key, feature in features.items() if feature.is_camera]
        """The keys of all pictures."""
        kinds = {key: [each.features[key].kind == "video" for each in selection.sources] for key in features}
        self.videos = [key for key in features if any(kinds[key])]
        """The cameras that are stored as video, which is lossy."""
        self._starts: list[int] = [0, *self.lengths.cumsum().tolist()]
        self._runner, self._ages = None, dict.fromkeys(features, 0)
        if self.pipeline is not None:
            bind_pipeline(self.pipeline, selection, is_whole=keys is None)
            self._runner = WindowRunner(self.pipeline, features, training)
            self._ages = self._runner.ages
        self._history = max(self._ages.values(), default=0)
        self._actions = set() if chunk is None else set(filter(is_action, self._ages))
        self._videos = [key for key in self.videos if key in self._ages and all(kinds[key])]
        self._steps = np.arange(chunk or 1)
        self._cache = FrameCache(selection, self._ages)

    @cached_property
    def spaces(self) -> Spaces:
        """The space of each raw key: the dataset's own if it has one, and else an unbounded one."""
        with self._selection.files.lock:
            return {key: find_space(self._selection, key) for key in self._selection.features}

    @property
    def tasks(self) -> list[str]:
        """The different texts of the tasks."""
        with self._selection.files.lock:
            return list(self._selection.tasks)

    @property
    def seeds(self) -> list[int | None]:
        """The seed from which each episode began, or None where that is not known."""
        with self._selection.files.lock:
            places = map(self._selection.locate, range(self.num_episodes))
            return [source.read_seed(position) for source, position in places]

    def __len__(self) -> int:
        """The number of frames in the chosen episodes."""
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        """One frame, through the pipeline. Frames are counted across the chosen episodes, in their order."""
        index = _check_index("frame", index, self._starts[-1])
        episode = bisect_right(self._starts, index) - 1
        time, length = index - self._starts[episode], self._starts[episode + 1] - self._starts[episode]
        with self._selection.files.lock:
            if self._runner is None:
                (sample,) = self._read_block(episode, time, time, length)
            else:
                starts = range(max(time - self._history, 0), time + 1, _BLOCK_FRAMES)
                frames = chain.from_iterable(self._read_block(episode, at, time, length) for at in starts)
                sample = self._runner.run(frames, time - starts[0], self._seeds.take(index), starts[0] == 0)
        for key, x in sample.items():
            if type(x) is np.ndarray and not x.ndim and x.dtype.hasobject:
                sample[key] = x.item()
        if self._chunk is not None:
            sample[IS_PAD] = self._steps >= length - time
        return sample

    def episode(self, index: int, final: bool | None = None, *, keys: Keys | None = None) -> Sample:
        """One whole episode as arrays `[time, ...]`, in chunks and through the pipeline.

        Args:
            index: The episode's place among the chosen ones, from 0 to `num_episodes - 1`.
            final: Whether the observations have one entry more than the actions: the last observation.
                By default only Minari's do.
            keys: Reads only these of the dataset's keys or nests.
        """
        index, selection = _check_index("episode", index, self.num_episodes), self._selection
        names = list(self._ages) if keys is None else selection.find_keys(keys, selection.features)
        episode = in_windows(selection.read_episode(index, names, final), self._chunk)
        if self.pipeline is None or not self.pipeline.transforms:
            return episode
        padding = {IS_PAD: episode.pop(IS_PAD)} if IS_PAD in episode else {}
        with selection.files.lock:
            seed = self._seeds.take(self._starts[index]) if self._training else None
        return self.pipeline.replay(episode, seed=seed, training=self._training) | padding

    def raw_frames(self, index: int, start: int, stop: int, keys: Keys | None = None) -> Sample:
        """The frames `start:stop` of episode `index` as arrays `[time, ...]`, with no chunks or pipeline."""
        index, selection = _check_index("episode", index, self.num_episodes), self._selection
        start, stop, _ = slice(start, stop).indices(self.lengths[index])
        with selection.files.lock:
            return selection.read_frames(index, selection.find_keys(keys, selection.features), start, stop)

    def last_observation(self, index: int, keys: Keys | None = None) -> Sample | None:
        """The raw observation after an episode's last action, or None if the dataset does not keep it."""
        index, selection = _check_index("episode", index, self.num_episodes), self._selection
        source, position = selection.locate(index)
        with selection.files.lock:
            if not source.has_final(position):
                return None
            last = selection.read_final(index, selection.find_keys(keys, selection.features))
        return {key: x[0] if x.dtype == object else x[0, ...] for key, x in last.items()}

    def video_frames(self, index: int, key: str) -> int:
        """The number of frames that the video `key` really has in an episode, to compare with `lengths`."""
        index = _check_index("episode", index, self.num_episodes)
        if key not in self.videos:
            raise UsageError(f"{key!r} is not among the videos {self.videos}")
        with self._selection.files.lock:
            return self._selection.count_video_frames(index, key)

    def close(self) -> None:
        """Close the dataset's files now, and not when it is collected. A later read opens them again."""
        self._selection.files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Dataset of {self.num_episodes:,} episodes and {len(self):,} frames: {list(self._ages)}>"

    def _read_block(self, episode: int, start: int, time: int, length: int) -> list[Sample]:
        """Some raw frames from `start` on, with only the keys that the sample at `time` needs of each."""
        cache, now = self._cache, time - start
        count = min(now + 1, _BLOCK_FRAMES)
        records = cache.read(episode, start, min(start + count - 1 + len(self._steps), length))
        frames: list[Sample] = [{} for _ in range(count)]
        firsts = {key: now - age if age < now else 0 for key, age in self._ages.items() if now - age < count}

        def decode(key: str) -> Array:
            return cache.decode(episode, key, records[key][firsts[key] : count])

        filmed = [key for key in self._videos if key in firsts]
        videos = dict(zip(filmed, self._selection.files.map(decode, filmed), strict=True))
        for key, first in firsts.items():
            if key in self._actions:
                x = records[key] if key in cache.plain else cache.decode(episode, key, records[key])
                for at in range(first, count):
                    frames[at][key] = x.take(self._steps + at, 0, mode="clip")
            elif key in cache.plain:
                for at in range(first, count):
                    frames[at][key] = records[key][at, ...].copy()
            else:
                x = videos[key] if key in videos else decode(key)
                for at in range(first, count):
                    frames[at][key] = x[at - first, ...]
        return frames


def _check_index(kind: str, index: int, count: int) -> int:
    try:
        number = operator.index(index)
    except TypeError:
        raise UsageError(f"a dataset's {kind} is chosen by one whole number, not {index!r:.100}") from None
    if not -count <= number < count:
        raise IndexError(f"there is no {kind} {number}: the dataset has {count:,}")
    return number % count
