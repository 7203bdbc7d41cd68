"""Gymnasium's plain env, around a vector env of one."""

from __future__ import annotations

from typing import Any

import gymnasium

from gymbal.arrays.info import Info
from gymbal.arrays.tree import Tree
from gymbal.batch.layout import Layout
from gymbal.core.arguments import Seed, check_int
from gymbal.core.errors import UsageError
from gymbal.core.restoring import Worlds
from gymbal.core.snapshot import Snapshot
from gymbal.trainers._common.choices import LegalDiscrete, LegalMultiDiscrete, legal_space
from gymbal.trainers._common.indexing import as_one_row, take_row
from gymbal.trainers._common.infos import plain_infos
from gymbal.trainers.gymnasium.vector import GymbalVectorEnv


class GymbalEnv(gymnasium.Env[Any, Any]):
    """A `gymnasium.Env` of one row, whose `action_space` samples legal actions."""

    def __init__(self, vector: GymbalVectorEnv) -> None:
        self._vector, self.gymbal_spec = vector, vector.gymbal_spec
        self.observation_space = vector.single_observation_space
        if vector.is_masked:
            vector.single_action_space = legal_space(vector.single_action_space)
        self.action_space = vector.single_action_space
        self._observations = Layout("observation", self.observation_space)
        self._actions = Layout("action", self.action_space)
        self.render_mode = vector.render_mode
        self.metadata = {name: x for name, x in vector.metadata.items() if name != "autoreset_mode"}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Tree, Info]:
        seed = None if seed is None else check_int("seed", seed, 0)
        observations, info = self._vector.reset(seed=[seed], options=options)
        super().reset(seed=seed)
        return take_row(self._observations, observations, 0), self._own_info(info)

    def step(self, action: Tree) -> tuple[Tree, float, bool, bool, Info]:
        if self._vector.is_over[0]:
            raise UsageError("the episode is over: call reset() first")
        observations, *outcome, info = self._vector.step(as_one_row(self._actions, action))
        reward, terminated, truncated = (part.item() for part in outcome)
        return (
            take_row(self._observations, observations, 0),
            reward,
            terminated,
            truncated,
            self._own_info(info),
        )

    def snapshot(self, *, episodes: bool = True) -> Snapshot:
        """Save the Env, with the return so far, and the generators of this env and its action space."""
        self._vector.np_random = self.np_random
        return self._vector.snapshot(episodes=episodes)

    def restore(self, saved: Snapshot, *, worlds: Worlds = None, seed: Seed = None) -> tuple[Tree, Info]:
        """Restore the Env, and return the observation and the info. Call it in place of `reset`."""
        self._vector.np_random = self.np_random
        observations, info = self._vector.restore(saved, worlds=worlds, seed=seed)
        return take_row(self._observations, observations, 0), self._own_info(info)

    def render(self) -> Any:
        return self._vector.render()[0]

    def close(self) -> None:
        self._vector.close()

    def _own_info(self, info: Info) -> Info:
        own = plain_infos(info, 1)[0]
        if isinstance(self.action_space, LegalDiscrete | LegalMultiDiscrete):
            self.action_space.legal = None if self._vector.is_over[0] else own["action_mask"] != 0
        return own
