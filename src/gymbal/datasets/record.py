"""`Record`: the wrapper that writes any batch's episodes to a dataset."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gymbal._utils.files import as_path
from gymbal._utils.finalizer import Finalizer
from gymbal._utils.video import choose_fps
from gymbal.arrays.backend import Array, Tensor
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.masks import has_any
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.core.arguments import Seeds
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.pending_reward import PendingReward
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.datasets.recording import Recording
from gymbal.datasets.writer import DatasetWriter

_UNFINISHED = ("auto", "keep", "drop")


class Record(Wrapper):
    """A wrapper that writes the episodes of every row to a LeRobot or Minari dataset.

    Episodes are numbered as they end. One that has crashed or has no action is left out. The first is flushed
    at once, later ones every `flush_seconds`, and all by `close` or the end of the program.

    A restore ends the open episodes as a reset does. One that is restored before its first action is recorded
    anew, and any other is not. An episode that a restored run plays again just as before is written once.

    Args:
        env: The env, whose observations and actions are recorded as it shows them.
        folder: A new or empty folder, or with `append` one that has a dataset.
        format: "lerobot" (v3.0) or "minari".
        task: The text of every episode's task.
        task_key: The key of a text in the observation, such as "mission", that is each frame's task instead.
        fps: The frame rate. By default it is the simulator's, or 30.
        video: The cameras to compress as video, as for `DatasetWriter`.
        flush_seconds: The time between two writes of the finished episodes.
        unfinished: What happens to an episode that a reset or `close` ends. "keep" stores it as truncated,
            with a mark, and "drop" leaves it out. "auto" keeps it if the simulator has no time limit and has
            never ended an episode itself, as in teleoperation.
        append: Whether to add to the dataset in `folder`, if it has one.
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
        task_key: str | None = None,
        fps: float | None = None,
        video: bool | Sequence[str] = True,
        flush_seconds: float = 5.0,
        unfinished: str = "auto",
        append: bool = False,
    ) -> None:
        super().__init__(env)
        self.spec = spec = replace(env.spec, counts_episodes=True)
        if unfinished not in _UNFINISHED:
            raise UsageError(f"unfinished must be one of {_UNFINISHED}, not {unfinished!r}")
        if not isinstance(task, str):
            raise UsageError(f"task must be text, not {task!r}")
        self._always_keeps = unfinished == "keep"
        keeps = self._always_keeps or (unfinished == "auto" and spec.max_episode_steps is None)
        writer = DatasetWriter(
            folder,
            format=format,
            fps=float(choose_fps(None, spec.render_fps)) if fps is None and spec.render_fps else fps,
            append=append,
            video=video,
            spaces={"observation": spec.observation_space, "action": spec.action_space},
            agents=spec.agents,
            flush_seconds=flush_seconds,
        )
        try:
            self._recording = Recording(as_path(folder).absolute(), writer, spec, keeps, task, task_key)
        except BaseException:
            writer.close()
            raise
        self._finalizer = Finalizer(self, self._recording.close, priority=1)  # before the writer's own
        self._observation_layout = Layout("observation", spec.observation_space)
        self._action_layout = Layout("action", spec.action_space)
        self._pending = PendingReward(spec.rows)
        self.row_state |= {
            "acting": np.zeros(spec.rows, bool),
            "pending": self._pending.row_state,
            "episode": np.arange(spec.rows, dtype=np.int64) << 32,  # no other row will reach this number
            "is_unplayed": np.zeros(spec.rows, bool),
            "first_frame": np.zeros((spec.rows, self._recording.spool.frame.itemsize), np.uint8),
            "seed": np.zeros(spec.rows, np.uint64),
            "has_seed": np.zeros(spec.rows, bool),
        }
        self.row_state |= {key: np.full(spec.rows, "", object) for key in self._recording.text_keys}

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
        self._note_seeds(to_numpy(where), seeds)
        return self._store(step)

    def on_restore(self, where: Array, seeds: Seeds) -> None:
        self._finalizer.claim()
        state, recording = self.row_state, self._recording
        recording.note_snapshot()
        recording.abandon(np.flatnonzero(self._open_rows(where)))
        rows = np.flatnonzero(state["is_unplayed"] & where.repeat(len(self.spec.agents)))
        if seeds is not None:  # such a world has a new random future, which its first seed does not give
            state["has_seed"] &= ~(where & [seed is not None for seed in seeds]).repeat(len(self.spec.agents))
        recording.open(rows, state)
        recording.spool.set_first_frames(rows, state["first_frame"][rows])
        recording.spool.store(rows, {key: state[key] for key in recording.text_keys})
        self._pending.row_state = state["pending"]

    def flush(self) -> None:
        """Add the finished episodes to the dataset now. If that fails, they wait for the next time."""
        if self._finalizer.is_open:
            self._recording.hand_over()
            self._recording.writer.flush()

    def close(self) -> None:
        try:
            self._finalizer.close()
        finally:
            self.env.close()

    def _open_rows(self, where: Tensor) -> Array:
        rows: Array = self._recording.is_open & to_numpy(where).repeat(len(self.spec.agents))
        return rows

    def _note_seeds(self, where: Array, seeds: Seeds) -> None:
        state, agents = self.row_state, len(self.spec.agents)
        state["has_seed"] &= ~where.repeat(agents)
        for world in () if seeds is None else np.flatnonzero(where).tolist():
            if seeds and (seed := seeds[world]) is not None and seed < 2**64:
                rows = slice(world * agents, (world + 1) * agents)
                state["seed"][rows], state["has_seed"][rows] = seed, True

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
            recording.open(np.flatnonzero(first), state)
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
            for key in recording.text_keys:
                state[key] = np.where(is_unplayed & valid, observations[key], state[key])
        recording.hand_over()
        recording.writer.flush(only_if_due=True)
        return step


def _by_key(layout: Layout, tree: Tree) -> dict[str, Array]:
    return {leaf.key: np.asarray(to_numpy(leaf.pick(tree))) for leaf in layout.leaves}
