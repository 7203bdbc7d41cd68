"""One running Env, whose rows DI-engine seeds, resets, steps and records by number."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ding.envs import BaseEnvTimestep

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info, split_info
from gymbal.arrays.tree import map_tree
from gymbal.batch.layout import Layout
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.trainers._common.dense_rows import Dead, DenseRows
from gymbal.trainers._common.guard import Guard
from gymbal.trainers._common.indexing import split_tree, spread_actions
from gymbal.trainers._common.infos import set_aside
from gymbal.trainers._common.refusals import declares_mask, refuse_mask, require_all_legal
from gymbal.trainers._common.subsets import Subsets, whole_worlds
from gymbal.trainers.ding.data import plain_info
from gymbal.wrappers.video import Video

Folder = str | os.PathLike[str]

_NO_PAUSE = "give each manager a batch of its own, with no episode_num, and step all of its envs"
_RESERVED = ("eval_episode_return", "TimeLimit.truncated", "abnormal", "episode_info")


class DingBatch:
    """An Env that gives DI-engine's timesteps. Several envs and managers may each hold some worlds."""

    def __init__(self, env: Env, dead: Dead) -> None:
        self._dense = DenseRows(env, "to_ding", dead)
        if declares_mask(env.spec):
            raise refuse_mask("to_ding")
        self.spec = env.spec
        self.is_lent = np.zeros(env.spec.num_envs, bool)
        self.infos: list[Info] = [{} for _ in range(env.spec.rows)]
        """The info of each row's latest step, with the entries that DI-engine cannot take."""
        self.guard = Guard(env)
        self._actions = Layout("action", env.spec.action_space)
        self._bare = _KeptOpen(Subsets(self._dense, _NO_PAUSE))
        self._env: Env = self._bare
        self._folders: dict[int, Folder] = {}

    def reset(
        self, rows: Array, seeds: Mapping[int, int | None], options: dict[str, Any] | None
    ) -> list[Any]:
        """The first observation of each of these rows. `seeds` is by world."""
        listed = [seeds.get(world) for world in range(self.spec.num_envs)] if seeds else None
        with self.guard.call(resets_all=len(rows) == self.spec.rows):
            return self._observe(self._env.reset(seed=listed, where=self._where(rows), options=options), rows)

    def step(self, rows: Array, actions: list[Any], restart: bool) -> tuple[list[BaseEnvTimestep], list[Any]]:
        """A timestep for each row, and its next observation. `restart` is for a step of all rows only."""
        spread = spread_actions(self._actions, actions, rows, self.spec.rows)
        with self.guard.call():
            if restart:
                step, start = self._env.step_and_reset(spread)
            else:
                step, start = self._env.step(spread, where=self._where(rows)), None
            observations, rewards = self._observe(step, rows), step.reward[rows, None].astype(np.float32)
            is_last = (step.terminated | step.truncated)[rows].tolist()
            timesteps = list(map(BaseEnvTimestep, observations, rewards, is_last, self._infos(step, rows)))
            return timesteps, self._observe(start, rows) if start else observations

    def record_videos(self, folders: Mapping[int, Folder]) -> None:
        """Record these worlds too, each from its next reset on."""
        wanted = {**self._folders, **folders}
        if wanted != self._folders:
            env: Env = self._bare
            for folder in set(wanted.values()):
                env = Video(env, folder, worlds=[world for world in wanted if wanted[world] == folder])
            self._env.close()
            self._env, self._folders = env, wanted

    def render(self, world: int) -> Array:
        return self._env.render(world)

    def close(self) -> None:
        try:
            self._env.close()
        finally:
            self._dense.close()

    def _where(self, rows: Array) -> Array:
        return whole_worlds(rows, self.spec.num_envs, len(self.spec.agents), "the choice of envs")

    def _infos(self, step: Step, rows: Array) -> Iterator[Info]:
        by_row, (counted, returns, _) = split_info(step.info, self.spec.rows), self._dense.episodes
        for row in rows.tolist():
            self.infos[row] = by_row[row]
            info = plain_info(set_aside(by_row[row], _RESERVED))
            if step.terminated[row] or step.truncated[row]:
                info["eval_episode_return"] = float(returns[row]) if counted[row] else 0.0
                info["TimeLimit.truncated"] = not step.terminated[row]
                if step.crashed[row]:
                    info["abnormal"] = True  # DI-engine drops such an episode
            yield info

    def _observe(self, step: Step, rows: Array) -> list[Any]:
        require_all_legal(step.legal, "to_ding")
        return split_tree(map_tree(lambda leaf: _as_float(leaf[rows]), step.observation))


def check_folder(path: object) -> Folder:
    if not isinstance(path, str | os.PathLike | None):
        raise UsageError(f"the folder for videos must be a path, not {path!r}")
    return "./video" if path is None else path


class _KeptOpen(Wrapper):
    """An Env that ignores `close`, so that a Video around it can be closed and replaced."""

    def close(self) -> None:
        pass


def _as_float(leaf: Array) -> Array:
    return (leaf[:, None] if leaf.ndim == 1 else leaf).astype(np.float32, copy=False)
