"""Recording any batch as a dataset."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal._utils.files import as_path
from gymbal.arrays.backend import Array, to_host
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.core.arguments import Seed, check_where
from gymbal.core.env import Env
from gymbal.core.errors import GymbalError, UsageError, unknown
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.datasets.lerobot.writer import LeRobotWriter
from gymbal.datasets.minari.writer import MinariWriter
from gymbal.datasets.spool import Episode, Spool
from gymbal.transforms.spaces import flatten_spaces

_FORMATS = ("lerobot", "minari")
_WAITING_BYTES = 2**25
"""Finished episodes that take more memory are flushed before their time."""


class Record(Wrapper):
    """Writes the whole episodes of every row to a new dataset in `folder`, as LeRobot v3.0 or as Minari.

    Episodes are numbered as they end. One that is abandoned, has crashed or has no action is left out.
    They are flushed with the first, then every `flush_seconds`, and by `close`: a run that is killed leaves
    a dataset of those. `task`, `fps` (by default the simulator's, or 30) and `video` are for LeRobot.
    Without `video`, cameras are stored exactly, as numbers.
    """

    def __init__(
        self,
        env: Env,
        folder: str | os.PathLike[str],
        *,
        format: str = "lerobot",
        task: str = "",
        fps: float | None = None,
        video: bool = True,
        flush_seconds: float = 5.0,
    ) -> None:
        super().__init__(env)
        spec, self._folder = env.spec, as_path(folder).absolute()
        if format not in _FORMATS:
            raise unknown("format", str(format), _FORMATS)
        if not _is_duration(flush_seconds):
            raise UsageError(f"flush_seconds must be a number of at least 0, not {flush_seconds!r}")
        frame = _frame_of(spec)
        self._writer = (
            LeRobotWriter(self._folder, spec, frame, task, fps, bool(video))
            if format == "lerobot"
            else MinariWriter(self._folder, spec)
        )
        try:
            _claim(self._folder)
            self._writer.begin()
            self._spool = Spool(self._folder, spec.rows, frame)
        except OSError as error:
            raise UsageError(f"cannot record in {self._folder}: {error.strerror}") from error
        self._observations = Layout("observation", spec.observation_space)
        self._actions = Layout("action", spec.action_space)
        self._open, self._acting = np.zeros((2, spec.rows), bool)
        self._waiting: list[Episode] = []
        self._waiting_bytes = self._finished = 0
        self._seconds, self._due = float(flush_seconds), -math.inf
        self._is_closed = False

    @property
    def episodes(self) -> int:
        """How many are in the dataset: those that have been flushed."""
        return self._writer.episodes

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        chosen = self._rows(where)
        with self._in_step():
            step = self.env.reset(seed=seed, where=where, options=options)
            self._drop(chosen)
            self._note(step)
        return step

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        read = np.flatnonzero(self._open & self._acting & self._rows(where))
        with self._in_step():
            step = self.env.step(actions, where=where)
            with self._writing():
                self._spool.act(read, _by_key(self._actions, actions))
            self._note(step)
        if self._waiting and (self._waiting_bytes > _WAITING_BYTES or time.monotonic() >= self._due):
            self.flush()
        return step

    def flush(self) -> None:
        """Add the finished episodes to the dataset now. If that fails, they wait for the next time."""
        # An interrupt may have come after the writer had them, and before they were forgotten here.
        if new := [episode for episode in self._waiting if episode.number >= self.episodes]:
            with self._writing():
                self._writer.add(new, self._spool)
        written, self._waiting, self._waiting_bytes = self._waiting, [], 0
        for episode in written:
            self._spool.release(episode)
        self._due = time.monotonic() + self._seconds

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(self.env.close)
            if not self._is_closed:
                self.flush()
                with self._writing():
                    self._writer.end()
                self._is_closed = True
                self._spool.close()

    def _rows(self, where: ArrayLike | None) -> Array:
        if self._is_closed:
            raise UsageError("this Record is closed")
        return check_where(where, self.spec.num_envs).repeat(len(self.spec.agents))

    def _note(self, step: Step) -> None:
        flags = step.first, step.valid, step.terminated, step.truncated, step.acting
        first, valid, terminated, truncated, self._acting = map(to_host, flags)
        self._open |= first
        moved = np.flatnonzero(valid & self._open)
        self._spool.pay(moved, to_numpy(step.reward))
        self._spool.observe(moved, _by_key(self._observations, step.observation))
        if step.legal is not None:
            self._spool.observe(np.flatnonzero(valid | self._acting), {"legal": to_numpy(step.legal)})
        if (ended := (terminated | truncated) & self._open).any():
            for row in np.flatnonzero(ended & ~to_host(step.crashed)).tolist():
                if episode := self._spool.finish(
                    row, self._finished, bool(terminated[row]), bool(truncated[row])
                ):
                    self._waiting.append(episode)
                    self._finished += 1
                    self._waiting_bytes += len(episode.tail) + 1024  # its objects count too
            self._drop(ended)

    def _drop(self, rows: Array) -> None:
        self._open &= ~rows
        self._spool.drop(rows)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """After an interrupt or a failure, any open episode may have a gap."""
        try:
            yield
        except UsageError:  # nothing moved
            raise
        except BaseException:
            self._drop(self._open.copy())
            raise

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UsageError) as error:
            raise GymbalError(
                f"cannot go on recording in {self._folder}, which has {self.episodes:,} episodes: {error}"
            ) from error


def _is_duration(seconds: Any) -> bool:
    return isinstance(seconds, Real) and float(seconds) >= 0


def _by_key(layout: Layout, nest: Tree) -> dict[str, Array]:
    return {leaf.key: np.asarray(to_numpy(leaf.pick(nest))) for leaf in layout.leaves}


def _frame_of(spec: Spec) -> np.dtype[Any]:
    spaces = flatten_spaces({"observation": spec.observation_space, "action": spec.action_space})
    if spec.reward_space.shape:
        raise UsageError(f"a dataset has one reward a step, not {spec.reward_space}")
    for key, space in spaces.items():
        if not math.prod(space.shape):
            raise UsageError(f"{key} holds no numbers, so it cannot be recorded: drop it with T.Select")
    fields = [(key, space.dtype, space.shape) for key, space in spaces.items()]
    fields += [("legal", bool, (spec.action_size,))] if spec.masked else []
    return np.dtype([*fields, ("reward", np.float32)], align=True)


def _claim(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder: a recording never overwrites one")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "data").mkdir()  # of two recordings that start at once, one fails here
