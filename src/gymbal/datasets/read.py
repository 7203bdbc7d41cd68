"""`read_episodes`: a dataset's episodes, as samples, and the windows of their actions."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import closing

import numpy as np

from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.datasets.episode import ACTIONS, IS_PAD
from gymbal.datasets.selection import Episodes, Paths, Selection
from gymbal.transforms.base import Keys
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import root_of

_MOST_CHUNK = 4096


def read_episodes(
    path: Paths,
    *,
    chunk: int | None = None,
    keys: Keys | None = None,
    episodes: Episodes = None,
    final: bool | None = None,
    allow_nan: bool = False,
) -> Iterator[Sample]:
    """Yield each episode of a dataset as a flat dict of arrays `[time, ...]`. One is in memory at a time.

    Args:
        path: A dataset's folder or HDF5 file, or a list of them, as for `Dataset`.
        chunk: Makes an action the windows `[time, chunk, ...]` of those from each step on. Past the episode's
            end a window repeats the last action, and `action_is_pad` is true.
        keys: The keys or nests to read, such as a video or "task". By default they are all numbers, and the
            pictures that are Minari's or that gymbal stored exactly.
        episodes: The episodes to read: a list of their numbers, a slice, or the name of a split.
        final: Whether the observations have one entry more than the actions: the last observation.
            By default only Minari's do.
        allow_nan: Gives a NaN as it is, where otherwise it raises `FormatError`.
    """
    selection = Selection(path, episodes, allow_nan)
    selection.choose_keys(keys, selection.list_defaults(lambda feature: feature.in_episodes))
    check_chunk(chunk, selection.features)
    return _each_episode(selection, chunk, final)


def _each_episode(selection: Selection, chunk: int | None, final: bool | None) -> Iterator[Sample]:
    with closing(selection.files):
        for index in range(len(selection.numbers)):
            yield in_windows(selection.read_episode(index, selection.features, final), chunk)


def check_chunk(chunk: int | None, keys: Collection[str]) -> None:
    if chunk is not None:
        if check_int("chunk", chunk, 1) > _MOST_CHUNK:
            raise UsageError(f"chunk is {chunk:,}, which is past the limit of {_MOST_CHUNK:,}")
        if not any(map(is_action, keys)):
            raise UsageError(f"chunk needs an action, but the keys are {list(keys)}")


def is_action(key: str) -> bool:
    return root_of(key) in ACTIONS


def in_windows(episode: Sample, chunk: int | None) -> Sample:
    """An episode with its actions as windows `[time, chunk, ...]`, and the mask of their padding."""
    actions = {key: x for key, x in episode.items() if is_action(key)}
    if chunk is None or not actions:
        return episode
    steps = len(next(iter(actions.values())))
    times = np.arange(steps)[:, None] + np.arange(chunk)
    windows = {key: x[np.minimum(times, steps - 1)] for key, x in actions.items()}
    return episode | windows | {IS_PAD: times >= steps}
