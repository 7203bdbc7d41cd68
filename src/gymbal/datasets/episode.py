"""`Episode`: what a user adds to a dataset, checked and under the keys that both formats' writers take."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_numpy
from gymbal.core.arguments import check_int
from gymbal.core.errors import UsageError
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import root_of

COUNTERS = ("frame_index", "episode_index", "index", "task_index")
"""The columns that a dataset numbers by itself."""
OUTCOMES = ("reward", "terminated", "truncated", "unfinished", "done")
"""The keys that have `next.` before them in LeRobot's format."""
_BLOCK_BYTES = 2**23
_TOLERANCE = 1e-4
"""The seconds by which LeRobot lets a frame's time differ from its picture's."""


@dataclass(frozen=True, slots=True)
class Episode:
    """One episode to write. A frame is an observation, the action taken on it, and that action's outcome."""

    length: int
    columns: dict[str, Any]
    """Arrays `[time, ...]`, or objects that are sliced like them. Entries past `length` do not count."""
    last: Sample
    """The values after the last action, of the keys that came with one."""
    task: str | Array
    """One text, or one for each frame."""
    seed: int | None
    fps: float | None
    """The rate of the timestamps that it came with."""
    uneven_times: Array | None
    """Those timestamps, if a rate does not describe them."""

    @property
    def frame_bytes(self) -> int:
        return sum(math.prod(x.shape[1:]) * dtype_of(x).itemsize for x in self.columns.values())

    @property
    def block_frames(self) -> int:
        """The number of frames to read at once."""
        return max(_BLOCK_BYTES // self.frame_bytes, 1)

    def blocks(self, frames: int) -> Iterator[tuple[int, Sample]]:
        """Runs of at most so many frames, each with the number of its first."""
        for start in range(0, self.length, frames):
            stop = min(start + frames, self.length)
            yield start, {key: _read(x, start, stop) for key, x in self.columns.items()}

    def copy(self) -> Episode:
        """The episode in arrays of its own."""
        return replace(
            self, columns={key: _read(x, 0, self.length).copy() for key, x in self.columns.items()}
        )


def parse_episode(given: object, task: str | None, seed: int | None) -> Episode:
    """Check a user's episode, and take apart its frames, its last values, its task and its times."""
    if not isinstance(given, Mapping):
        raise UsageError(f"an episode is a dict of arrays [time, ...], not {type(given).__name__}")
    if not isinstance(task, str | None):
        raise UsageError(f"task must be text, not {reprlib.repr(task)}")
    if "action_is_pad" in given:
        raise UsageError("the episode's actions are chunks: read it without `chunk` to write it")
    parts = {key: x for key, x in given.items() if key not in COUNTERS and key != "task"}
    columns: dict[str, Any] = {}
    for name, part in _flatten("", parts):
        key, column = plain_key(name), _as_column(name, part)
        if key in columns and not np.array_equal(columns[key], column, column.dtype != object):
            raise UsageError(f"the episode has two different columns for {key}, one as {name}: drop one")
        columns[key] = column
    length = _find_length(columns)
    times = columns.pop("timestamp", None)
    if not columns:
        raise UsageError("the episode has only timestamps")
    if "done" not in columns and {"terminated", "truncated"} <= columns.keys():
        columns["done"] = np.logical_or(*(_read(columns[key], 0, length) for key in OUTCOMES[1:3]))
    longer = [key for key, x in columns.items() if len(x) > length and key not in OUTCOMES]
    last = {key: _read(columns[key], length, length + 1).copy()[0] for key in longer}
    fps, uneven_times = (None, None) if times is None else _find_rate(_read(times, 0, length).ravel())
    tasks = _check_task(given.get("task", "") if task is None else task, length)
    seed = None if seed is None else check_int("seed", seed, 0)
    return Episode(length, columns, last, tasks, seed, fps, uneven_times)


def plain_key(name: str) -> str:
    """A column's key: `reward` for `next.reward`, and so on."""
    return name[5:] if name.startswith("next.") and name[5:] in OUTCOMES else name


def dtype_of(column: Any) -> np.dtype[Any]:
    return column.dtype if isinstance(column.dtype, np.dtype) else _read(column, 0, 1).dtype


def _find_rate(times: Array) -> tuple[float | None, Array | None]:
    """The frames a second of these timestamps, and the timestamps themselves if they are uneven."""
    if len(times) < 2:
        return None, None
    seconds = times.astype(np.float64)
    even = np.linspace(seconds[0], seconds[-1], len(times))
    if seconds[-1] > seconds[0] and np.allclose(seconds, even, 2**-22, _TOLERANCE):
        return float((len(times) - 1) / (seconds[-1] - seconds[0])), None
    period = np.median(np.diff(seconds))
    return (float(f"{1 / period:.3g}") if period > 0 else None), times.astype(np.float32)


def _read(column: Any, start: int, stop: int) -> Array:
    part = column[start:stop]
    return part if type(part) is np.ndarray else np.asarray(to_numpy(part))


def _flatten(prefix: str, nest: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, part in nest.items():
        if type(part) is not np.ndarray and isinstance(part, Mapping):
            yield from _flatten(f"{prefix}{name}.", part)
        else:
            yield f"{prefix}{name}", part


def _as_column(key: str, given: Any) -> Any:
    try:
        column = given if hasattr(given, "shape") and hasattr(given, "dtype") else np.asarray(given)
    except ValueError as error:
        raise UsageError(f"{key} must be an array [time, ...], but its frames differ in shape") from error
    if not len(column.shape) or not math.prod(column.shape[1:]):
        raise UsageError(f"{key} must be an array [time, ...] of numbers, but has the shape {column.shape}")
    dtype = dtype_of(column)
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        return column if dtype.isnative else np.asarray(column, dtype.newbyteorder("="))
    texts = np.asarray(given, object)
    if texts.ndim != 1 or not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{key} must hold numbers, or one text for each frame, not {dtype}")
    return np.array(list(map(_encodable, texts)), object)


def _encodable(text: str) -> str:
    """Text that UTF-8 can hold. A file name that is not UTF-8 has surrogates in Python, which it cannot."""
    return text.encode(errors="backslashreplace").decode()


def _find_length(columns: Mapping[str, Any]) -> int:
    lengths = {key: len(column) for key, column in columns.items()}
    if not lengths:
        raise UsageError("the episode has no arrays")
    length = min(lengths.values())
    for key, found in lengths.items():
        if found > length + 1 or (found > length and root_of(key) in ("action", "actions", "reward")):
            shortest = min(lengths, key=lengths.__getitem__)
            raise UsageError(
                f"{key} has {found:,} entries, but {shortest} has {length:,}: an episode has one for each "
                "action, and its observations may have one more"
            )
    return length


def _check_task(task: Any, length: int) -> str | Array:
    if isinstance(task, str):
        return _encodable(task)
    tasks = _as_column("task", task)
    if tasks.dtype != object or len(tasks) not in (length, length + 1):
        raise UsageError(f"task must be text, or a text for each of the {length:,} frames")
    return str(tasks[0]) if len(set(tasks[:length])) == 1 else tasks[:length]
