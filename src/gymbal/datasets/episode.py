"""`Episode`: what a user adds to a dataset, checked and under the keys that both formats' writers take."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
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
BOOKKEEPING = ("timestamp", *COUNTERS)
"""The columns that LeRobot adds to every frame."""
ACTIONS = ("action", "actions")
"""The roots of the keys of actions. The second is openpi's."""
IS_PAD = "action_is_pad"
OUTCOMES = ("reward", "terminated", "truncated", "unfinished", "done")
"""The keys that have `next.` before them in LeRobot's format."""
_PLAIN_KEYS = {f"next.{key}": key for key in OUTCOMES}
_NOT_STORED = frozenset((*COUNTERS, "task"))
_NUMBERS = frozenset(map(np.dtype, "?bhilqBHILQefd"))
TOLERANCE = 1e-4
"""The seconds by which LeRobot lets a frame's time differ from its picture's."""


@dataclass(slots=True)
class Episode:
    """One episode to write. A frame is an observation, the action taken on it, and that action's outcome."""

    length: int
    columns: dict[str, Any]
    """Arrays `[time, ...]`, or `Sliced` ones. Entries past `length` do not count."""
    last: Sample
    """The values after the last action, of the keys that came with one."""
    task: str | Array
    """One text, or one for each frame."""
    seed: int | None
    fps: float | None
    """The rate of the timestamps that it came with."""
    uneven_times: Array | None
    """Those timestamps, if a rate does not describe them."""

    def read(self, start: int, stop: int) -> Sample:
        """The frames from `start` to before `stop`, as far as there are any."""
        times = slice(start, min(stop, self.length))
        return {key: x[times] for key, x in self.columns.items()}

    def detach(self) -> None:
        """Replace the caller's arrays by copies."""
        self.columns = {key: x[: self.length].copy() for key, x in self.columns.items()}


class Sliced:
    """A column that is read only as it is sliced. `convert` makes an array `[time, ...]` of each slice."""

    def __init__(self, column: Any, convert: Callable[[Any], Array]) -> None:
        self._column, self._convert = column, convert
        first = self[:1]
        self.shape, self.dtype = (column.shape[0], *first.shape[1:]), first.dtype

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, times: slice) -> Array:
        return self._convert(self._column[times])


def parse_episode(given: object, task: str | None, seed: int | None) -> Episode:
    """Check a user's episode, and take apart its frames, its last values, its task and its times."""
    if not isinstance(given, Mapping):
        raise UsageError(f"an episode is a dict of arrays [time, ...], not {type(given).__name__}")
    if not isinstance(task, str | None):
        raise UsageError(f"task must be text, not {reprlib.repr(task)}")
    if IS_PAD in given:
        raise UsageError("the episode's actions are chunks: read it without `chunk` to write it")
    columns: dict[str, Any] = {}
    for name, part in _flatten("", given):
        key, column = plain_key(name), _as_column(name, part)
        if key in columns and not np.array_equal(columns[key][:], column[:], column.dtype != object):
            raise UsageError(f"the episode has two different columns for {key}, one as {name}: drop one")
        columns[key] = column
    length, longer = _find_length(columns)
    times = columns.pop("timestamp", None)
    if not columns:
        raise UsageError("the episode has only timestamps")
    if "done" not in columns and {"terminated", "truncated"} <= columns.keys():
        columns["done"] = _find_done(columns["terminated"][:length], columns["truncated"][:length])
    last = {key: columns[key][length:].copy()[0] for key in longer if key != "timestamp"}
    fps, uneven_times = (None, None) if times is None else _find_rate(times[:length])
    tasks = _check_task(given.get("task", "") if task is None else task, length)
    seed = None if seed is None else check_int("seed", seed, 0)
    return Episode(length, columns, last, tasks, seed, fps, uneven_times)


def plain_key(name: str) -> str:
    """A column's key: `reward` for `next.reward`, and so on."""
    return _PLAIN_KEYS.get(name, name)


def _find_done(terminated: Array, truncated: Array) -> Array:
    if terminated.shape != truncated.shape:
        raise UsageError(f"terminated has the shape {terminated.shape}, but truncated {truncated.shape}")
    done: Array = np.logical_or(terminated, truncated)
    return done


def _find_rate(times: Array) -> tuple[float | None, Array | None]:
    """The frames a second of these timestamps, and the timestamps as they are stored if they are uneven."""
    if times.dtype == object or times.size != len(times):
        raise UsageError("timestamp must be one number of seconds for each frame: correct or drop that key")
    if len(times) < 2:
        return None, None
    seconds = times.astype(np.float64).ravel()
    if not np.allclose(seconds.astype(np.float32), seconds, 0, TOLERANCE):
        seconds -= seconds[0]  # a clock's time, such as `time.time()`, which float32 would round to minutes
    even = np.linspace(seconds[0], seconds[-1], len(times))
    if seconds[-1] > seconds[0] and np.allclose(seconds, even, 2**-22, TOLERANCE):
        return float((len(times) - 1) / (seconds[-1] - seconds[0])), None
    period = np.median(np.diff(seconds))
    return (float(f"{1 / period:.3g}") if period > 0 else None), seconds.astype(np.float32)


def _flatten(prefix: str, nest: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for name, part in nest.items():
        if not prefix and name in _NOT_STORED:
            continue
        if type(part) is not np.ndarray and isinstance(part, Mapping):
            yield from _flatten(f"{prefix}{name}.", part)
        else:
            yield f"{prefix}{name}", part


def _as_column(key: str, given: Any) -> Any:
    if type(given) is np.ndarray and given.dtype in _NUMBERS and given.ndim and given.size:
        return given
    try:
        column = given if hasattr(given, "shape") and hasattr(given, "dtype") else np.asarray(given)
    except ValueError as error:
        raise UsageError(f"{key} must be an array [time, ...], but its frames differ in shape") from error
    if not len(column.shape) or not math.prod(column.shape[1:]):
        raise UsageError(f"{key} must be an array [time, ...] of numbers, but has the shape {column.shape}")
    column = Sliced(column, _as_native)
    if column.dtype in _NUMBERS:
        return column
    texts = np.asarray(given, object)
    if texts.ndim != 1 or not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{key} must hold numbers, or one text for each frame, not {column.dtype}")
    return np.array(list(map(_encodable, texts)), object)


def _as_native(part: Any) -> Array:
    """An array or a tensor in NumPy, in this machine's byte order."""
    array = np.asarray(part if isinstance(part, np.ndarray) else to_numpy(part))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _encodable(text: str) -> str:
    """Text that UTF-8 can hold. A file name that is not UTF-8 has surrogates in Python, which it cannot."""
    return text.encode(errors="backslashreplace").decode()


def _find_length(columns: Mapping[str, Any]) -> tuple[int, list[str]]:
    """The number of frames, and the keys that have a value after the last one."""
    if not columns:
        raise UsageError("the episode has no arrays")
    length = min(map(len, columns.values()))
    longer = [key for key, x in columns.items() if len(x) > length]
    for key in longer:
        # Minari pads a flag that it keeps among its infos.
        is_extra = columns[key][length:].any() if key in OUTCOMES else root_of(key) in ACTIONS
        if is_extra or key == "reward" or len(columns[key]) > length + 1:
            shortest = min(columns, key=lambda key: len(columns[key]))
            raise UsageError(
                f"{key} has {len(columns[key]):,} entries, but {shortest} has {length:,}: an episode has one "
                "for each action, and its observations may have one more"
            )
    return length, [key for key in longer if key not in OUTCOMES]


def _check_task(task: Any, length: int) -> str | Array:
    if isinstance(task, str):
        return _encodable(task)
    tasks = _as_column("task", task)
    if tasks.dtype != object or len(tasks) not in (length, length + 1):
        raise UsageError(f"task must be text, or a text for each of the {length:,} frames")
    return str(tasks[0]) if len(set(tasks[:length])) == 1 else tasks[:length]
