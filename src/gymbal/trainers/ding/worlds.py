"""One running Env, whose rows DI-engine seeds, resets, steps and films by number."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from ding.envs import BaseEnvTimestep

from gymbal.arrays.backend import Array
from gymbal.arrays.tree import map_tree
from gymbal.batch.faults import CRASH_REASON
from gymbal.batch.layout import Layout
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.info import split_info
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.trainers._common.dense_rows import Dead, DenseRows
from gymbal.trainers._common.indexing import split_nest, spread_actions
from gymbal.trainers._common.refusals import declares_mask, refuse_mask, require_all_legal
from gymbal.trainers._common.subsets import Subsets, whole_worlds
from gymbal.trainers.ding.data import plain_info
from gymbal.wrappers.video import Video

Folder = str | os.PathLike[str]

_NO_PAUSE = "give each manager a batch of its own, with no episode_num, and step all of its envs"
_NO_SPLIT = "choose all of them"


class Worlds:
    def __init__(self, env: Env, dead: Dead) -> None:
        self._abreast = DenseRows(env, "to_ding", dead)
        if declares_mask(env.spec):
            raise refuse_mask("to_ding")
        self.spec = env.spec
        self.is_lent = np.zeros(env.spec.num_envs, bool)
        self._actions = Layout("action", env.spec.action_space)
        self._bare = _KeptOpen(Subsets(self._abreast, _NO_PAUSE))
        self._env: Env = self._bare
        self._folders: dict[int, Folder] = {}

    def reset(
        self, rows: Array, seeds: Mapping[int, int | None], options: dict[str, Any] | None
    ) -> list[Any]:
        """`seeds` is by world."""
        listed = [seeds.get(world) for world in range(self.spec.num_envs)] if seeds else None
        return self._observe(self._env.reset(seed=listed, where=self.where(rows), options=options), rows)

    def step(self, rows: Array, actions: list[Any]) -> list[BaseEnvTimestep]:
        spread = spread_actions(self._actions, actions, rows, self.spec.rows)
        step = self._env.step(spread, where=self.where(rows))
        infos, (counted, returns, _) = split_info(step.info, self.spec.rows), self._abreast.episodes
        is_last = (step.terminated | step.truncated)[rows]
        for row in rows[is_last]:
            infos[row]["eval_episode_return"] = float(returns[row]) if counted[row] else 0.0
            infos[row]["TimeLimit.truncated"] = not step.terminated[row]
            if CRASH_REASON in infos[row]:
                infos[row]["abnormal"] = True  # DI-engine drops such an episode
        parts = self._observe(step, rows), step.reward[rows, None].astype(np.float32), is_last.tolist()
        return list(map(BaseEnvTimestep, *parts, (plain_info(infos[row]) for row in rows)))

    def film(self, folders: Mapping[int, Folder]) -> None:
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

    def where(self, rows: Array) -> Array:
        return whole_worlds(rows, self.spec.num_envs, len(self.spec.agents), _NO_SPLIT)

    def close(self) -> None:
        try:
            self._env.close()
        finally:
            self._abreast.close()

    def _observe(self, step: Step, rows: Array) -> list[Any]:
        require_all_legal(step.legal, "to_ding")
        return split_nest(map_tree(lambda leaf: _as_float(leaf[rows]), step.observation))


def check_folder(path: object) -> Folder:
    if not isinstance(path, str | os.PathLike | None):
        raise UsageError(f"the folder for videos must be a path, not {path!r}")
    return "./video" if path is None else path


class _KeptOpen(Wrapper):
    """So that a Video around it can be closed and replaced."""

    def close(self) -> None:
        pass


def _as_float(leaf: Array) -> Array:
    return (leaf[:, None] if leaf.ndim == 1 else leaf).astype(np.float32, copy=False)
