"""Videos of episodes."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array
from gymbal.arrays.convert import to_numpy
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import Seed, check_int, check_where, check_world
from gymbal.core.env import Env
from gymbal.core.errors import UsageError, import_extra
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.wrappers.video_writer import VideoWriter


class Video(Wrapper):
    """Records every `every`-th episode of `worlds`, each as `folder/world-W-episode-E.mp4`.

    A file has a frame for the reset and one for each step. An episode that is cut short keeps
    `-unfinished` in its name, or leaves no file if it never took a step. `fps` is by default the
    simulator's, or 30 if that is no usable number.
    """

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
        self._episodes = {check_world(world, env.spec.num_envs): 0 for world in worlds}
        self._every = check_int("every", every, 1)
        if fps is not None and not _is_rate(fps):
            raise UsageError(f"fps must be a number from 0.01 to 10,000, not {fps!r}")
        self._fps = float(next(filter(_is_rate, (fps, env.spec.render_fps)), None) or 30)
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"folder must be a path, not {folder!r}")
        self._folder = Path(os.path.expanduser(folder)).absolute()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot make the folder for videos: {error}") from error
        self._openings: dict[int, tuple[str, Array]] = {}
        self._films: dict[int, VideoWriter] = {}
        weakref.finalize(self, _close_films, self._films)  # also at the exit, if it was never closed

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        return self._guard(
            lambda: self._begin(self.env.reset(seed=seed, where=where, options=options), chosen)
        )

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        chosen = check_where(where, self.spec.num_envs)
        return self._guard(lambda: self._film(self.env.step(actions, where=where), chosen))

    def close(self) -> None:
        try:
            _close_films(self._films)
        finally:
            self.env.close()

    def _guard(self, do: Callable[[], Step]) -> Step:
        """After a failure the episodes cannot go on, so their films are made playable at once."""
        try:
            return do()
        except UsageError:
            raise
        except BaseException:
            _close_films(self._films)
            raise

    def _begin(self, step: Step, chosen: Array) -> Step:
        for world, episode in self._episodes.items():
            if chosen[world]:
                self._openings.pop(world, None)
                if film := self._films.pop(world, None):
                    film.close()
                self._episodes[world] += 1
                if episode % self._every == 0 and not step.world_done[world]:
                    self._openings[world] = f"world-{world}-episode-{episode}", self.env.render(world)
        return step

    def _film(self, step: Step, chosen: Array) -> Step:
        if self.spec.first_ready:
            chosen = chosen & to_numpy(step.valid).reshape(len(chosen), -1).any(axis=1)
        chosen = chosen & ~to_numpy(step.crashed).reshape(len(chosen), -1).any(axis=1)
        for world in [world for world in self._openings if chosen[world]]:
            stem, frame = self._openings.pop(world)
            self._films[world] = VideoWriter(self._folder, stem, self._fps, frame)
        for world in list(self._films):
            if chosen[world]:
                self._films[world].add(self.env.render(world))
                if step.world_done[world]:
                    self._films.pop(world).finish()
            elif step.world_done[world]:  # it crashed, or it cannot pause and was left out
                self._films.pop(world).close()
        return step


def _close_films(films: dict[int, VideoWriter]) -> None:
    with ExitStack() as closing:
        while films:
            closing.callback(films.popitem()[1].close)


def _is_rate(fps: Any) -> bool:
    return isinstance(fps, Real) and 0.01 <= float(fps) <= 10_000
