"""`Video`: the wrapper that films episodes."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from gymbal._utils.finalizer import Finalizer
from gymbal._utils.video import VideoEncoder, choose_fps
from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.masks import any_agent
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import ResetOptions, Seed, Seeds, check_int, check_where, check_world
from gymbal.core.env import Env
from gymbal.core.errors import GymbalError, UsageError, import_extra
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper


class Video(Wrapper):
    """A wrapper that films episodes, each as `folder/world-W-episode-E.mp4`. It needs the extra `video`.

    A file has a frame for the reset and one for each step. An episode that is cut short keeps
    `-unfinished` in its name, or leaves no file if it never took a step.

    A restore cuts the open episodes short. One that is restored before its first step is filmed anew, and
    any other is not. A film that equals an earlier one of its name is not kept.

    Args:
        env: A batch that can render.
        folder: Where the files go. It is made if need be, and no file in it is replaced.
        worlds: The numbers of the worlds to film.
        every: Film one episode in so many, from each world's first on.
        fps: The frames in a second. By default the simulator's, or 30 if that is no usable number.
    """

    unsaved_attributes = (
        *("_worlds", "_every", "_fps", "_folder", "_first_frames", "_files", "_finalizer", "_was_restored"),
    )

    def __init__(
        self,
        env: Env,
        folder: str | os.PathLike[str],
        *,
        worlds: Iterable[int] = (0,),
        every: int = 1,
        fps: float | None = None,
    ) -> None:
        super().__init__(env)
        self.spec = replace(env.spec, counts_episodes=True)
        import_extra("av", "video")
        if not isinstance(worlds, Iterable):
            raise UsageError(f"worlds must be a list of world numbers, not {worlds!r}")
        self._worlds = sorted({check_world(world, env.spec.num_envs) for world in worlds})
        self.world_state["episodes"] = np.zeros(env.spec.num_envs, np.int64)
        self.world_state["awaits_film"] = np.zeros(env.spec.num_envs, bool)
        self._was_restored = False
        self._every = check_int("every", every, 1)
        self._fps = choose_fps(fps, env.spec.render_fps)
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"folder must be a path, not {folder!r}")
        self._folder = Path(os.path.expanduser(folder)).absolute()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot make the folder for videos: {error}") from error
        self._first_frames: dict[int, tuple[str, Array]] = {}
        """The name and the first frame of each episode that is to be filmed, until its first step."""
        self._files: dict[int, _VideoFile] = {}
        self._finalizer = Finalizer(self, partial(_close_files, self._files))

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        with self._filming():
            return self._begin(self.env.reset(seed=seed, where=where, options=options), chosen)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        with self._filming():
            return self._add_frames(self.env.step(actions, where=where), chosen)

    def step_and_reset(
        self, actions: Tree, *, seed: Seed = None, options: ResetOptions = None
    ) -> tuple[Step, Step | None]:
        if self._files or self._first_frames:  # a last frame must be rendered before the reset
            return super().step_and_reset(actions, seed=seed, options=options)
        step, start = self.env.step_and_reset(actions, seed=seed, options=options)
        return step, None if start is None else self._begin(start, to_numpy(step.world_done))

    def on_restore(self, where: Array, seeds: Seeds) -> None:
        self._was_restored = True
        for world in filter(where.item, self._worlds):
            self._cut_short(world)
            if self.world_state["awaits_film"][world]:
                self._keep_first_frame(world)

    def close(self) -> None:
        try:
            self._finalizer.close()
        finally:
            self.env.close()

    @contextmanager
    def _filming(self) -> Iterator[None]:
        """Make the open files playable after a failure, since their episodes cannot go on."""
        self._finalizer.claim()
        try:
            yield
        except UsageError:
            raise
        except BaseException:
            _close_files(self._files)
            raise

    def _begin(self, step: Step, chosen: Array) -> Step:
        episodes, awaits_film = self.world_state["episodes"], self.world_state["awaits_film"]
        for world in filter(chosen.item, self._worlds):
            self._cut_short(world)
            awaits_film[world] = episodes[world] % self._every == 0 and not step.world_done[world]
            episodes[world] += 1
            if awaits_film[world]:
                self._keep_first_frame(world)
        return step

    def _keep_first_frame(self, world: int) -> None:
        episode = self.world_state["episodes"][world] - 1
        self._first_frames[world] = f"world-{world}-episode-{episode}", self.env.render(world)

    def _cut_short(self, world: int) -> None:
        self._first_frames.pop(world, None)
        if file := self._files.pop(world, None):
            file.close()

    def _add_frames(self, step: Step, chosen: Array) -> Step:
        agents = len(self.spec.agents)
        if self.spec.first_ready:
            chosen = chosen & any_agent(to_numpy(step.valid), agents)
        chosen = chosen & ~any_agent(to_numpy(step.crashed), agents)
        for world in [world for world in self._first_frames if chosen[world]]:
            stem, frame = self._first_frames.pop(world)
            self._files[world] = _VideoFile(self._folder, stem, self._fps, frame, self._was_restored)
            self.world_state["awaits_film"][world] = False
        for world in list(self._files):
            if chosen[world]:
                self._files[world].add(self.env.render(world))
                if step.world_done[world]:
                    self._files.pop(world).finish()
            elif step.world_done[world]:  # it crashed, or it cannot pause and was left out
                self._files.pop(world).close()
        return step


class _VideoFile(VideoEncoder):
    """One episode's file, which is `STEM-unfinished.mp4` until `finish`. Odd sides are padded for players."""

    def __init__(self, folder: Path, stem: str, fps: Fraction, first_frame: Array, may_repeat: bool) -> None:
        self._stem, self._shape, self._may_repeat = stem, first_frame.shape, may_repeat
        self._path = _claim_name(folder, f"{stem}-unfinished")
        height, width = (side + side % 2 for side in self._shape[:2])
        super().__init__(self._path, height, width, fps)
        self.add(first_frame)

    def add(self, picture: Array) -> None:
        if picture.shape != self._shape:
            raise UsageError(
                f"a video's frames must keep their shape, but {self._shape} became {picture.shape}"
            )
        super().add(np.pad(picture, [(0, self._shape[0] % 2), (0, self._shape[1] % 2), (0, 0)], mode="edge"))

    def close(self) -> None:
        super().close()
        self._drop_repeat(f"{self._stem}-unfinished")

    def finish(self) -> None:
        super().close()
        self._drop_repeat(self._stem)
        if self._path.exists():  # else it is a repeat, or was deleted while it was written
            self._path.replace(_claim_name(self._path.parent, self._stem))

    def _drop_repeat(self, stem: str) -> None:
        """Delete this file if the run has made it once already, before it was restored."""
        others = set(self._path.parent.glob(f"{stem}.*")) - {self._path} if self._may_repeat else ()
        if self._path.exists() and any(filecmp.cmp(self._path, other, shallow=False) for other in others):
            self._path.unlink()


def _claim_name(folder: Path, stem: str) -> Path:
    """A new, empty file. No file is ever replaced: a taken name gets a number."""
    attempt = 1
    while True:
        path = folder / (f"{stem}.mp4" if attempt == 1 else f"{stem}.{attempt}.mp4")
        try:
            folder.mkdir(parents=True, exist_ok=True)  # it may be removed during a long run
            path.touch(exist_ok=False)
            return path
        except OSError as error:
            if not os.path.lexists(path):
                raise GymbalError(f"cannot write a video: {error}") from error
        attempt += 1


def _close_files(files: dict[int, _VideoFile]) -> None:
    with ExitStack() as closing:
        while files:
            closing.callback(files.popitem()[1].close)
