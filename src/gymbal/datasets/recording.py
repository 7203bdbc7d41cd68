"""`Recording`: the episodes on their way from a `Record` to its writer. It outlives the `Record`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError, unknown
from gymbal.core.spec import Spec
from gymbal.datasets.schema import form_of
from gymbal.datasets.spool import Frames, Spool
from gymbal.datasets.writer import DatasetWriter, cannot_write
from gymbal.transforms.samples import Sample
from gymbal.transforms.spaces import flatten_spaces, root_of


@dataclass(slots=True)
class _Ended:
    """An episode that the writer has not taken yet."""

    number: int
    frames: Frames
    row: int
    seed: int | None
    terminated: bool
    truncated: bool
    """With neither flag, a reset or `close` ended it."""


class Recording:
    """The open episodes of every row, in a spool, and the writer that gets each when it ends."""

    def __init__(
        self,
        folder: Path,
        writer: DatasetWriter,
        spec: Spec,
        keeps_unfinished: bool,
        task: str,
        task_key: str | None,
    ) -> None:
        self.writer, self._folder, self._agents, self._task = writer, folder, len(spec.agents), task
        self.keeps_unfinished = keeps_unfinished
        self._marks_unfinished = "unfinished" in writer.keys if writer.keys else keeps_unfinished
        self.is_open = np.zeros(spec.rows, bool)
        """`[rows]`: the row is in an episode."""
        frame, self.text_keys = _frame_dtype(spec)
        self._more = {key: int(root_of(key) not in ("action", "reward")) for key in frame.names or ()}
        """The number of entries that each key has after an episode's last frame."""
        self._task_key = None if task_key is None else _find_text(task_key, self.text_keys)
        self._ended: deque[_Ended] = deque()
        self._starts = {"episode": np.zeros(spec.rows, np.int64), "seed": np.zeros(spec.rows, np.uint64)}
        self._starts["has_seed"] = np.zeros(spec.rows, bool)
        self._written: set[int] | None = None
        """The ids and checksums of the episodes since the first snapshot, which a restore may repeat."""
        try:
            self.spool = Spool(folder, spec.rows, frame)
        except OSError as error:
            raise UsageError(f"cannot record in {folder}: {error.strerror}") from error
        try:
            writer.declare(
                self._sample(_Ended(0, Frames(0, [], np.zeros(1, frame), [""]), 0, None, True, False))
            )
        except BaseException:
            self.spool.close()
            raise

    def open(self, rows: Array, state: Mapping[str, Array]) -> None:
        """Begin an episode in `rows`, which are indices. `state` has the id and the seed of every row's."""
        self.is_open[rows] = True
        for name, values in self._starts.items():
            values[rows] = state[name][rows]

    def note_snapshot(self, _: None = None) -> None:
        """From now on, an episode may be played twice. A snapshot holds nothing of the dataset itself."""
        self._written = self._written or set()

    gymbal_get_state = gymbal_set_state = note_snapshot

    def finish(self, row: int, terminated: bool, truncated: bool) -> None:
        frames = self.spool.finish(row)
        if frames and self._is_repeat(row, frames):
            self.spool.release(frames)
        elif frames:
            number = self._ended[-1].number + 1 if self._ended else self._taken
            seed = int(self._starts["seed"][row]) if self._starts["has_seed"][row] else None
            self._ended.append(_Ended(number, frames, row, seed, terminated, truncated))

    def abandon(self, rows: Array) -> None:
        """End the open episodes of `rows`, which are indices, as a reset does."""
        for row in rows.tolist() if self.keeps_unfinished else ():
            self.finish(row, terminated=False, truncated=False)
        self.clear(rows)

    def clear(self, rows: Array) -> None:
        self.spool.clear(rows)
        self.is_open[rows] = False

    def hand_over(self) -> None:
        """Give the ended episodes to the writer."""
        while self._ended:
            if (ended := self._ended[0]).number >= self._taken:  # an `add` that raised may yet have taken it
                self.writer.add(self._sample(ended), seed=ended.seed)
            self.spool.release(self._ended.popleft().frames)

    def close(self) -> None:
        self.abandon(np.flatnonzero(self.is_open))
        self.hand_over()
        self.writer.close()
        self.spool.close()

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self._folder, self.writer.episodes, error) from error

    @property
    def _taken(self) -> int:
        return self.writer.episodes + self.writer.waiting

    def _sample(self, ended: _Ended) -> Sample:
        frames = ended.frames
        sample = {
            key: self.spool.column(frames, key, frames.length + more) for key, more in self._more.items()
        }
        for key in self.text_keys:
            sample[key] = np.array(frames.texts, object)[sample[key][:]]
        never, at_end = np.zeros(frames.length, bool), np.zeros(frames.length, bool)
        at_end[-1:] = True
        sample["done"], sample["terminated"] = at_end, at_end if ended.terminated else never
        sample["truncated"] = at_end if ended.truncated or not ended.terminated else never
        if self._marks_unfinished:
            sample["unfinished"] = never if ended.terminated or ended.truncated else at_end
        if self._agents > 1:
            sample["agent"] = np.full(frames.length + 1, ended.row % self._agents, np.int64)
        sample["task"] = sample[self._task_key] if self._task_key else self._task
        return sample

    def _is_repeat(self, row: int, frames: Frames) -> bool:
        if self._written is None:
            return False
        known = len(self._written)
        self._written.add(int(self._starts["episode"][row]) << 32 | self.spool.digest(frames))
        return len(self._written) == known


def _frame_dtype(spec: Spec) -> tuple[np.dtype[np.void], list[str]]:
    """The dtype of a frame in the spool, and the keys of text, for which it holds a number."""
    spaces = flatten_spaces({"observation": spec.observation_space, "action": spec.action_space})
    forms = {key: form_of(space) for key, space in spaces.items()}
    if spec.reward_space.shape:
        raise UsageError(f"a dataset has one reward a step, not {spec.reward_space}")
    for key, (shape, _) in forms.items():
        if not math.prod(shape):
            raise UsageError(f"{key} holds no numbers, so it cannot be recorded: drop it with T.Select")
    texts = [key for key, (_, dtype) in forms.items() if dtype.kind == "O"]
    fields: list[tuple[str, DTypeLike, tuple[int, ...]]]
    fields = [(key, np.int32 if key in texts else dtype, shape) for key, (shape, dtype) in forms.items()]
    fields += [("legal", bool, (spec.action_size,))] if spec.masked else []
    return np.dtype([*fields, ("reward", np.float32)], align=True), texts


def _find_text(name: str, keys: list[str]) -> str:
    """The key of a text in the observation, which `name` may give without `observation.`."""
    for key in (name, f"observation.{name}"):
        if key in keys:
            return key
    raise unknown("text for task_key", str(name), keys)
