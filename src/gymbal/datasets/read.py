"""`read_episodes`: a dataset's episodes, as samples."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np

from gymbal._utils.files import as_path
from gymbal.arrays.backend import Array
from gymbal.core.arguments import check_int
from gymbal.core.errors import FormatError, UsageError, unknown
from gymbal.datasets.dataset import Dataset
from gymbal.datasets.lerobot.reader import ACTIONS, LeRobot
from gymbal.datasets.minari.reader import Minari
from gymbal.transforms.base import Keys, check_keys
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import root_of, under

IS_PAD = "action_is_pad"
_MOST_CHUNK = 4096


def read_episodes(
    path: str | os.PathLike[str], *, chunk: int | None = None, keys: Keys | None = None
) -> Iterator[Sample]:
    """A sample of arrays `[time, ...]` for each episode of a LeRobot or Minari dataset, or only its `keys`.

    With `chunk`, an action is the window `[time, chunk, ...]` of those from that step on. Past the
    episode's end it repeats the last one, and `action_is_pad` is true. Minari's observations have one
    entry more than its actions: the last one.
    """
    return (sample for _, sample in numbered_episodes(open_dataset(path), chunk, keys))


def open_dataset(path: str | os.PathLike[str]) -> Dataset:
    folder = as_path(path).absolute()
    if not os.path.exists(folder):
        raise FormatError(f"there is no folder {folder}")
    if not os.path.isdir(folder):
        raise FormatError(f"{folder} is not a dataset's folder")
    if os.path.lexists(folder / "meta" / "info.json"):
        return LeRobot(folder)
    if os.path.lexists(folder / "meta_data" / "info.json"):
        raise FormatError(f"{folder} has meta_data/, as in version v1 of LeRobot: gymbal reads v2 and later")
    for data in (folder / "data", folder):
        if os.path.lexists(data / "metadata.json"):
            return Minari(data)
    raise FormatError(f"{folder} has neither LeRobot's meta/info.json nor Minari's data/metadata.json")


def numbered_episodes(dataset: Dataset, chunk: int | None, keys: Keys | None) -> Iterator[tuple[int, Sample]]:
    """Each episode with its number. The arguments are checked at once, and an episode when it is read."""
    chosen = list(dataset.columns)
    if keys is not None:
        for key in (keys := check_keys(keys)):
            if not under(key, chosen):
                raise unknown("key", key, chosen)
        chosen = list(dict.fromkeys(name for key in keys for name in under(key, chosen)))
    if chunk is not None:
        if check_int("chunk", chunk, 1) > _MOST_CHUNK:
            raise UsageError(f"chunk is {chunk:,}, which is past the limit of {_MOST_CHUNK:,}")
        if not any(map(is_action, chosen)):
            raise UsageError(f"chunk needs an action, but the keys are {chosen}")

    def prepare(number: int, sample: Sample) -> tuple[int, Sample]:
        for key, x in sample.items():
            if x.dtype.kind == "f" and np.isnan(x).any():
                raise FormatError(
                    f"{dataset.folder}: episode {number} has a NaN or a missing value in "
                    f"{dataset.columns[key]}, {name_place(np.isnan(x))}"
                )
        return number, sample if chunk is None else _in_windows(sample, chunk)

    return (prepare(*episode) for episode in dataset.episodes(chosen))


def is_action(key: str) -> bool:
    return root_of(key) in ACTIONS


def name_place(is_wrong: Array) -> str:
    frame, *rest = map(int, np.unravel_index(is_wrong.argmax(), is_wrong.shape))
    return f"at frame {frame}" + (f", index {rest}" if rest else "")


def _in_windows(sample: Sample, chunk: int) -> Sample:
    actions = {key: x for key, x in sample.items() if is_action(key)}
    steps = len(next(iter(actions.values())))
    times = np.arange(steps)[:, None] + np.arange(chunk)
    windows = {key: x[np.minimum(times, steps - 1)] for key, x in actions.items()}
    return sample | windows | {IS_PAD: times >= steps}
