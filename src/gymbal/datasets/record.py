"""`Record`: the wrapper that writes any batch's episodes to a dataset."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path

import numpy as np

from gymbal._utils.files import as_path
from gymbal._utils.finalizer import Finalizer
from gymbal.arrays.backend import Array, Tensor
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.masks import has_any
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.core.arguments import Seeds
from gymbal.core.env import Env
from gymbal.core.errors import UsageError, unknown
from gymbal.core.pending_reward import PendingReward
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.datasets.lerobot.writer import LeRobotWriter
from gymbal.datasets.minari.writer import MinariWriter
from gymbal.datasets.recording import Recording
from gymbal.datasets.spool import Spool
from gymbal.transforms.spaces import flatten_spaces

_FORMATS = ("lerobot", "minari")
_UNFINISHED = ("auto", "keep", "drop")


class Record(Wrapper):
    """Writes the episodes of every row to a new dataset in `folder`, as LeRobot v3.0 or as Minari.

    Episodes are numbered as they end. One that has crashed or has no action is left out. They are flushed
    with the first, then every `flush_seconds`, and by `close` or the end of the program.

    `unfinished` is for episodes that a reset or `close` ends. "keep" stores them as truncated, with a mark,
    and "drop" leaves them out. "auto" keeps them if the simulator has no time limit and has never ended one.

    `task`, `fps` (by default the simulator's, or 30) and `video` are for LeRobot. `video` lists the pictures
    to compress: True is all that are plainly cameras, and False is none. The others are stored exactly.

    A restore ends the open episodes as a reset does. One that is restored before its first action is recorded
    anew, and any other is not. An episode that a restored run plays again just as before is written once.
    """

    unsaved_attributes = (
        *("_always_keeps", "_finalizer", "_observation_layout", "_action_layout", "_pending", "_actions"),
        "_where",
    )
    shared_attributes = ("_recording",)

    def __init__(
        self,
        env: Env,
        folder: str | os.PathLike[str],
        *,
        format: str = "lerobot",
        task: str = "",
        fps: float | None = None,
        video: bool | Sequence[str] = True,
        flush_seconds: float = 5.0,
        unfinished: str = "auto",
    ) -> None:
        super().__init__(env)
        self.spec = spec = replace(env.spec, counts_episodes=True)
        path, frame = as_path(folder).absolute(), _frame_dtype(spec)
        if format not in _FORMATS:
            raise unknown("format", str(format), _FORMATS)
        if unfinished not in _UNFINISHED:
            raise UsageError(f"unfinished must be one of {_UNFINISHED}, not {unfinished!r}")
        if not _is_duration(flush_seconds):
            raise UsageError(f"flush_seconds must be a number of at least 0, not {flush_seconds!r}")
        self._always_keeps = unfinished == "keep"
        keeps = self._always_keeps or (unfinished == "auto" and spec.max_episode_steps is None)
        writer = (
            LeRobotWriter(path, spec, frame, keeps, task, fps, video)
            if format == "lerobot"
            else MinariWriter(path, spec, keeps)
        )
        try:
            _claim_folder(path)
            writer.begin()
            spool = Spool(path, spec.rows, frame)
        except OSError as error:
            raise UsageError(f"cannot record in {path}: {error.strerror}") from error
        self._recording = Recording(path, writer, spool, spec.rows, float(flush_seconds))
        self._recording.keeps_unfinished = keeps
        self._finalizer = Finalizer(self, self._recording.close)
        self._observation_layout = Layout("observation", spec.observation_space)
        self._action_layout = Layout("action", spec.action_space)
        self._pending = PendingReward(spec.rows)
        self.row_state |= {
            "acting": np.zeros(spec.rows, bool),
            "pending": self._pending.row_state,
            "episode": np.arange(spec.rows, dtype=np.int64) << 32,  # no other row will reach this number
            "is_unplayed": np.zeros(spec.rows, bool),
            "first_frame": np.zeros((spec.rows, frame.itemsize), np.uint8),
        }

    @property
    def episodes(self) -> int:
        """The number of episodes in the dataset: those that have been flushed."""
        return self._recording.writer.episodes

    def on_actions(self, actions: Tree, where: Tensor) -> Tree:
        self._finalizer.claim()
        self._actions, self._where = actions, where  # stored with their Step, since they may yet be refused
        return actions

    def on_step(self, step: Step) -> Step:
        rows = np.flatnonzero(self._open_rows(self._where) & self.row_state["acting"])
        self.row_state["is_unplayed"][rows] = False
        with self._recording.writing():
            self._recording.spool.act(rows, _by_key(self._action_layout, self._actions))
        return self._store(step)

    def on_reset(self, step: Step, where: Tensor, seeds: Seeds) -> Step:
        self._finalizer.claim()
        if (abandoned := self._open_rows(where)).any():
            self._recording.abandon(np.flatnonzero(abandoned))
        return self._store(step)

    def on_restore(self, where: Array, seeds: Seeds) -> None:
        self._finalizer.claim()
        state, recording = self.row_state, self._recording
        recording.note_snapshot()
        recording.abandon(np.flatnonzero(self._open_rows(where)))
        rows = np.flatnonzero(state["is_unplayed"] & where.repeat(len(self.spec.agents)))
        recording.open(rows, state["episode"])
        recording.spool.set_first_frames(rows, state["first_frame"][rows])
        self._pending.row_state = state["pending"]

    def flush(self) -> None:
        """Add the finished episodes to the dataset now. If that fails, they wait for the next time."""
        if self._finalizer.is_open:
            self._recording.flush()

    def close(self) -> None:
        try:
            self._finalizer.close()
        finally:
            self.env.close()

    def _open_rows(self, where: Tensor) -> Array:
        rows: Array = self._recording.is_open & to_numpy(where).repeat(len(self.spec.agents))
        return rows

    def _store(self, step: Step) -> Step:
        recording, spool = self._recording, self._recording.spool
        flags = step.first, step.valid, step.terminated, step.truncated, step.acting
        first, valid, terminated, truncated, acting = map(to_numpy, flags)
        reward, _ = self._pending.settle(step)
        state = self.row_state
        state["acting"], state["pending"] = acting.copy(), self._pending.row_state
        if has_any(first):
            state["episode"] += first
            state["is_unplayed"] |= first
            recording.open(np.flatnonzero(first), state["episode"])
        observations = _by_key(self._observation_layout, step.observation)
        spool.observe(np.flatnonzero(valid & recording.is_open), observations, to_numpy(reward))
        if step.legal is not None:
            spool.store(np.flatnonzero(valid | acting), {"legal": to_numpy(step.legal)})
        if len(ended := np.flatnonzero((terminated | truncated) & recording.is_open)):
            for row in ended[~to_numpy(step.crashed)[ended]].tolist():
                recording.keeps_unfinished = self._always_keeps
                recording.finish(row, bool(terminated[row]), bool(truncated[row]))
            recording.clear(ended)
        if has_any(is_unplayed := state["is_unplayed"]):
            is_unplayed &= recording.is_open
            state["first_frame"][is_unplayed] = spool.first_frames(is_unplayed)
        recording.flush_if_due()
        return step


def _is_duration(seconds: object) -> bool:
    return isinstance(seconds, Real) and float(seconds) >= 0


def _by_key(layout: Layout, tree: Tree) -> dict[str, Array]:
    return {leaf.key: np.asarray(to_numpy(leaf.pick(tree))) for leaf in layout.leaves}


def _frame_dtype(spec: Spec) -> np.dtype[np.void]:
    spaces = flatten_spaces({"observation": spec.observation_space, "action": spec.action_space})
    if spec.reward_space.shape:
        raise UsageError(f"a dataset has one reward a step, not {spec.reward_space}")
    for key, space in spaces.items():
        if not math.prod(space.shape):
            raise UsageError(f"{key} holds no numbers, so it cannot be recorded: drop it with T.Select")
    fields = [(key, space.dtype, space.shape) for key, space in spaces.items()]
    fields += [("legal", bool, (spec.action_size,))] if spec.masked else []
    return np.dtype([*fields, ("reward", np.float32)], align=True)


def _claim_folder(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists and is not an empty folder: a recording never overwrites one")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "data").mkdir()  # of two recordings that start at once, one fails here
