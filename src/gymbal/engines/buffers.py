"""The arrays through which an engine and its shards exchange actions and Steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gymbal.arrays.backend import CACHE_LINE, Array, blank
from gymbal.arrays.info import Info
from gymbal.batch.layout import Layout
from gymbal.core.spec import Spec
from gymbal.core.step import Step

_NewArray = Callable[[tuple[int, ...], DTypeLike], Array]


class StepSlot:
    """Room for the arrays of one Step. Each field has its own line, since a loop would show in every step."""

    def __init__(self, spec: Spec, layout: Layout, new: _NewArray) -> None:
        rows = spec.rows
        self._layout = layout
        self.observation = [new((rows, *leaf.shape), leaf.dtype) for leaf in layout.leaves]
        pairs = list(zip(layout.leaves, self.observation, strict=True))
        self.numbers = [array for leaf, array in pairs if not leaf.is_text]
        self.texts = [array for leaf, array in pairs if leaf.is_text]
        """The leaves that fit no buffer. Each process has its own, and they travel in the `Reply`."""
        self.reward, self.raw_reward = (new((rows,), np.float32) for _ in range(2))
        self.events = [new((rows,), bool) for _ in range(5)]
        self.valid, self.first, self.terminated, self.truncated, self.crashed = self.events
        self.acting = new((rows,), bool)
        self.world_done = new((spec.num_envs,), bool)
        self.legal = new((rows, spec.action_size), bool) if spec.masked else None
        self.all_but_observation = [self.reward, self.raw_reward, *self.events, self.acting, self.world_done]
        if self.legal is not None:
            self.all_but_observation.append(self.legal)

    def write(self, step: Step) -> None:
        if self._layout.is_flat:
            self.observation[0][...] = step.observation
        else:
            for target, leaf in zip(self.observation, self._layout.flatten(step.observation), strict=True):
                target[...] = leaf
        self.reward[...] = step.reward
        self.raw_reward[...] = step.raw_reward
        self.valid[...] = step.valid
        self.first[...] = step.first
        self.terminated[...] = step.terminated
        self.truncated[...] = step.truncated
        self.crashed[...] = step.crashed
        self.acting[...] = step.acting
        self.world_done[...] = step.world_done
        if self.legal is not None:
            self.legal[...] = step.legal

    def read(self, info: Info) -> Step:
        """A Step with copies of these arrays."""
        step = object.__new__(Step)  # keyword arguments would cost as much as the copies
        step.observation = self._layout.build_copy(self.observation)
        step.reward = self.reward.copy()
        step.raw_reward = self.raw_reward.copy()
        step.valid = self.valid.copy()
        step.first = self.first.copy()
        step.terminated = self.terminated.copy()
        step.truncated = self.truncated.copy()
        step.crashed = self.crashed.copy()
        step.acting = self.acting.copy()
        step.world_done = self.world_done.copy()
        step.legal = None if self.legal is None else self.legal.copy()
        step.info = info
        return step

    def write_idle(self, latest: StepSlot) -> None:
        """Write the Step of worlds to which nothing has happened since `latest`."""
        for target, leaf in zip(self.observation, latest.observation, strict=True):
            target[...] = leaf
        self._clear_events()
        self.acting[...] = latest.acting
        self.world_done[...] = latest.world_done
        if self.legal is not None:
            self.legal[...] = latest.legal

    def write_done(self) -> None:
        """Write the Step of worlds that wait for a reset, because they are new or lost."""
        self._clear_events()
        self.acting.fill(False)
        self.world_done.fill(True)
        if self.legal is not None:
            self.legal.fill(True)

    def _clear_events(self) -> None:
        for array in (self.reward, self.raw_reward, *self.events):
            array.fill(0)


@dataclass(frozen=True, slots=True)
class StepBuffers:
    """The arguments and the results of one call, for all worlds or for those of one shard."""

    where: Array
    actions: list[Array]
    step: StepSlot
    start: StepSlot
    """The second Step of `step_and_reset`. A shard writes it only if one of its worlds is done in `step`."""

    def read_texts(self) -> list[list[str]]:
        return [array.tolist() for array in self.step.texts + self.start.texts]

    def write_texts(self, texts: list[list[str]]) -> None:
        """Take what `read_texts` gave in another process."""
        for array, strings in zip(self.step.texts + self.start.texts, texts, strict=True):
            array[...] = strings

    @staticmethod
    def size(spec: Spec) -> int:
        """The bytes of memory that `view` needs."""
        sizes = []

        def measure(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
            sizes.append(_padded_bytes(shape, dtype))
            return np.empty(0)

        StepBuffers._build(spec, measure)
        return sum(sizes)

    @staticmethod
    def view(spec: Spec, memory: Any, worlds: range, texts: dict[int, Array] | None = None) -> StepBuffers:
        """The arrays of some consecutive worlds, in a buffer that has room for all the worlds of `spec`.

        Views that get the same dict `texts` share their arrays of text too.
        """
        offset, texts = 0, {} if texts is None else texts

        def place(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
            nonlocal offset
            is_text = np.dtype(dtype).hasobject
            if is_text and offset not in texts:
                texts[offset] = blank(shape, dtype)
            whole: Array = texts[offset] if is_text else np.ndarray(shape, dtype, memory, offset)
            offset += _padded_bytes(shape, dtype)
            per_world = len(whole) // spec.num_envs
            return whole[worlds.start * per_world : worlds.stop * per_world]

        return StepBuffers._build(spec, place)

    @staticmethod
    def _build(spec: Spec, new: _NewArray) -> StepBuffers:
        observations = Layout("observation", spec.observation_space)
        actions = Layout("action", spec.action_space)
        return StepBuffers(
            where=new((spec.num_envs,), bool),
            actions=[new((spec.rows, *leaf.shape), leaf.dtype) for leaf in actions.leaves],
            step=StepSlot(spec, observations, new),
            start=StepSlot(spec, observations, new),
        )


def _padded_bytes(shape: tuple[int, ...], dtype: DTypeLike) -> int:
    return (math.prod(shape) * np.dtype(dtype).itemsize // CACHE_LINE + 1) * CACHE_LINE
