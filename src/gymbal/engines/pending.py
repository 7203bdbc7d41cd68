"""Steps that wait until the caller asks for their worlds."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any, rows_of
from gymbal.batch.backlog import Owed, one_world
from gymbal.batch.faults import CRASH_REASON
from gymbal.batch.layout import Layout
from gymbal.batch.steps import merge_parts
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState

T = TypeVar("T")


class PendingSteps:
    """The undelivered Step of each world, and what the caller last saw of each row. Masks are of worlds."""

    def __init__(self, spec: Spec) -> None:
        self._layout, self._agents = Layout("observation", spec.observation_space), len(spec.agents)
        self._steps: list[tuple[Step, Array]] = []
        """Each Step, and the worlds that it is pending for."""
        self._obs = self._layout.zeros(spec.rows)
        self._acting = np.zeros(spec.rows, bool)
        self._in_episode = np.zeros(spec.rows, bool)
        self._legal = np.ones((spec.rows, spec.action_size), bool) if spec.masked else None
        self.done = np.ones(spec.num_envs, bool)
        self.waiting = np.zeros(spec.num_envs, bool)
        """The worlds that have a pending Step."""

    def put(self, step: Step, worlds: Array) -> None:
        """Keep `step` for these worlds, in place of any that is pending. Nobody may change it afterwards."""
        if self._steps:
            self.discard(worlds)
        self._steps.append((step, worlds))
        self.waiting = self.waiting | worlds

    def put_crash(self, worlds: Array, reason: str) -> None:
        """Keep a Step for these worlds that truncates their open episodes as they stand, as crashed."""
        rows = self._in_episode & worlds.repeat(self._agents)
        nothing, reasons = np.zeros_like(rows), np.where(rows, reason, np.array(None))
        end = Step(
            observation=self._layout.build(self._obs),
            reward=np.zeros(len(rows), np.float32),
            valid=rows,
            first=nothing,
            terminated=nothing,
            truncated=rows,
            crashed=rows,
            acting=nothing,
            world_done=np.ones_like(worlds),
            legal=None if self._legal is None else np.ones_like(self._legal),
            info={"crashed": rows, "_crashed": rows, CRASH_REASON: reasons, f"_{CRASH_REASON}": rows},
        )
        self.put(end, worlds)

    def discard(self, worlds: Array) -> None:
        self._steps = without(self._steps, worlds)
        self.waiting = self.waiting & ~worlds

    def abandon(self, worlds: Array) -> None:
        """Forget the open episodes of worlds that are being reset."""
        self._in_episode[worlds.repeat(self._agents)] = False

    def stop_acting(self, worlds: Array) -> None:
        """Note that these worlds owe no action until their next Step is delivered."""
        rows = worlds.repeat(self._agents)
        self._acting[rows] = False
        if self._legal is not None:
            self._legal[rows] = True

    def note_delivered(self, step: Step, start: Step | None) -> None:
        """Note the result of a `step_and_reset` of all worlds, which went to the caller directly."""
        last = start or step
        for obs, leaf in zip(self._obs, self._layout.flatten(last.observation), strict=True):
            obs[...] = leaf
        self._acting[...], self.done[...] = last.acting, last.world_done
        if self._legal is not None:
            self._legal[...] = last.legal
        if has_all(last.acting):
            self._in_episode.fill(True)
        else:
            self._track_episodes(step)
            if start is not None:
                self._track_episodes(start)

    def deliver(self, where: Array) -> Step:
        """All that is pending for the worlds in `where`, as one Step."""
        count = len(self._acting)
        rewards, events, infos = np.zeros((2, count), np.float32), np.zeros((5, count), bool), []
        for step, held in self._steps:
            if not has_any(worlds := held & where):
                continue
            mask = worlds.repeat(self._agents)
            rows, valid_rows = rows_of(mask), rows_of(step.valid & mask)
            for obs, leaf in zip(self._obs, self._layout.flatten(step.observation), strict=True):
                obs[valid_rows] = leaf[valid_rows]
            np.copyto(rewards, (step.reward, step.raw_reward), where=mask)
            np.copyto(
                events, (step.valid, step.first, step.terminated, step.truncated, step.crashed), where=mask
            )
            np.copyto(self.done, step.world_done, where=worlds)
            self._acting[rows] = step.acting[rows]
            if self._legal is not None and step.legal is not None:
                self._legal[rows] = step.legal[rows]
            if step.info:
                infos.append((step.info, rows, rows))
        self.discard(where)
        (reward, raw_reward), (valid, first, terminated, truncated, crashed) = rewards, events
        is_one_whole_info = len(infos) == 1 and has_all(valid) and len(valid[infos[0][1]]) == count
        delivered = Step(
            observation=self._layout.build_copy(self._obs),
            reward=reward,
            raw_reward=raw_reward,
            valid=valid,
            first=first,
            terminated=terminated,
            truncated=truncated,
            crashed=crashed,
            acting=self._acting.copy(),
            world_done=self.done.copy(),
            legal=None if self._legal is None else self._legal.copy(),
            info=dict(infos[0][0]) if is_one_whole_info else merge_parts(infos, count),
        )
        self._track_episodes(delivered)
        return delivered

    def get_state(self) -> WorldState:
        return {"in_episode": self._in_episode.copy()}

    def owed(self, worlds: Array) -> dict[int, Owed]:
        """What the caller sees of these worlds and of those that have a pending Step, with that Step."""
        if not has_any(worlds := worlds | self.waiting):
            return {}
        shown = self.deliver(np.zeros_like(worlds))
        owed = {world: Owed(one_world(shown, world)) for world in np.flatnonzero(worlds).tolist()}
        for step, held in self._steps:
            for world in np.flatnonzero(held).tolist():
                owed[world].step = one_world(step, world)
        return owed

    def set_state(self, state: WorldState, shown: Step, where: Array) -> None:
        """Forget all about the worlds in `where`, which have been restored, and which now show `shown`."""
        self.discard(where)
        rows = where.repeat(self._agents)
        for obs, leaf in zip(self._obs, self._layout.flatten(shown.observation), strict=True):
            obs[rows] = leaf[rows]
        self._acting[rows], self.done[where] = shown.acting[rows], shown.world_done[where]
        if self._legal is not None and shown.legal is not None:
            self._legal[rows] = shown.legal[rows]
        self._in_episode[rows] = state.get("in_episode", shown.acting)[rows]

    def _track_episodes(self, step: Step) -> None:
        ended = step.terminated | step.truncated | step.world_done.repeat(self._agents)
        self._in_episode = (self._in_episode | step.valid) & ~ended


def without(held: list[tuple[T, Array]], worlds: Array) -> list[tuple[T, Array]]:
    """Things that are each held for a mask of worlds, less `worlds`. One that is then for none is dropped."""
    return [(thing, rest) for thing, mask in held if has_any(rest := mask & ~worlds)]
