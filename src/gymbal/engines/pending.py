"""Steps that wait until the caller asks for their worlds."""

from __future__ import annotations

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any, rows_of
from gymbal.batch.layout import Layout
from gymbal.core.info import merge_info
from gymbal.core.spec import Spec
from gymbal.core.step import Info, Step


class PendingSteps:
    """It keeps what the caller last saw of each row. All masks that it takes are of worlds."""

    def __init__(self, spec: Spec) -> None:
        self._layout, self._agents = Layout("observation", spec.observation_space), len(spec.agents)
        self._letters: list[tuple[Step, Array]] = []
        self._seen = self._layout.zeros(spec.rows)
        self._acting, self._open = np.zeros((2, spec.rows), bool)
        self._legal = np.ones((spec.rows, spec.action_size), bool) if spec.masked else None
        self.done = np.ones(spec.num_envs, bool)
        self.waiting = np.zeros(spec.num_envs, bool)

    def put(self, step: Step, worlds: Array) -> None:
        """`step` is now the mailbox's own. It takes the place of any that waits for these worlds."""
        if self._letters:
            self.discard(worlds)
        self._letters.append((step, worlds))
        self.waiting = self.waiting | worlds

    def put_end(self, worlds: Array, info: Info) -> None:
        """A step that truncates the open rows as they stand. `info` has one value for all of them."""
        rows = self._open & worlds.repeat(self._agents)
        nothing, columns = np.zeros_like(rows), dict[str, Array]()
        for name, value in info.items():
            column = np.where(rows, value, False if isinstance(value, bool) else np.array(None))
            columns |= {name: column, f"_{name}": rows}
        end = Step(
            observation=self._layout.build(self._seen),
            reward=np.zeros(len(rows), np.float32),
            valid=rows,
            first=nothing,
            terminated=nothing,
            truncated=rows,
            acting=nothing,
            world_done=np.ones_like(worlds),
            legal=None if self._legal is None else np.ones_like(self._legal),
            info=columns,
        )
        self.put(end, worlds)

    def discard(self, worlds: Array) -> None:
        self._letters = [(step, rest) for step, held in self._letters if has_any(rest := held & ~worlds)]
        self.waiting = self.waiting & ~worlds

    def abandon(self, worlds: Array) -> None:
        """They are about to be reset."""
        self._open[worlds.repeat(self._agents)] = False

    def mute(self, worlds: Array) -> None:
        """Their actions have been read."""
        rows = worlds.repeat(self._agents)
        self._acting[rows] = False
        if self._legal is not None:
            self._legal[rows] = True

    def deliver(self, where: Array) -> Step:
        """All that waits for the worlds in `where`, as one Step."""
        count = len(self._open)
        rewards, flags, infos = np.zeros((2, count), np.float32), np.zeros((4, count), bool), []
        for step, held in self._letters:
            if not has_any(worlds := held & where):
                continue
            mask = worlds.repeat(self._agents)
            rows, valid = rows_of(mask), rows_of(step.valid & mask)
            for seen, leaf in zip(self._seen, self._layout.flatten(step.observation), strict=True):
                seen[valid] = leaf[valid]
            np.copyto(rewards, (step.reward, step.raw_reward), where=mask)
            np.copyto(flags, (step.valid, step.first, step.terminated, step.truncated), where=mask)
            np.copyto(self.done, step.world_done, where=worlds)
            self._acting[rows] = step.acting[rows]
            if self._legal is not None and step.legal is not None:
                self._legal[rows] = step.legal[rows]
            if step.info:
                infos.append((step.info, rows, rows))
        self.discard(where)
        self._open = (self._open | flags[0]) & ~(flags[2] | flags[3] | self.done.repeat(self._agents))
        is_whole = len(infos) == 1 and has_all(flags[0]) and len(flags[0][infos[0][1]]) == count
        return Step(
            observation=self._layout.build_copy(self._seen),
            reward=rewards[0],
            raw_reward=rewards[1],
            valid=flags[0],
            first=flags[1],
            terminated=flags[2],
            truncated=flags[3],
            acting=self._acting.copy(),
            world_done=self.done.copy(),
            legal=None if self._legal is None else self._legal.copy(),
            info=dict(infos[0][0]) if is_whole else merge_info(infos, count),
        )
