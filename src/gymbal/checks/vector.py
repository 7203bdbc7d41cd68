"""A Gymnasium vector env, driven through its own autoreset."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from gymbal.arrays.backend import Array
from gymbal.checks.copies import MASK_KEY, Copy
from gymbal.checks.data import DataChecker
from gymbal.checks.findings import Notes, Stop
from gymbal.core.spec import Spec
from gymbal.sources.gymnasium.vector_quirks import limit_of


class VectorCopy(Copy):
    """A vector env, whose steps are recorded as ordinary episodes once its autoreset mode is known."""

    def __init__(self, env: Any, legal_key: str | None, notes: Notes) -> None:
        spec = Spec(
            num_envs=env.num_envs,
            observation_space=env.single_observation_space,
            action_space=env.single_action_space,
            max_episode_steps=limit_of(env.unwrapped),
        )
        super().__init__(env, spec, notes)
        self.declared = env.metadata.get("autoreset_mode")
        """The mode in its metadata, read now, since the next copy may write into the same dict."""
        self.has_ended = np.zeros(env.num_envs, bool)
        self.finals: dict[int, tuple[int, ...]] = {}
        """The digests of `final_obs` at each watched world's first ending, while there is no mode."""
        self._legal_key, self._notes = legal_key, notes
        self._all, self._ended = np.ones(env.num_envs, bool), np.zeros(env.num_envs, bool)
        self.follow(None)

    def follow(self, mode: AutoresetMode | None) -> None:
        """Read steps in this mode. With None they are recorded as they come, and are not judged."""
        self._mode, self.can_interrupt = mode, mode is AutoresetMode.DISABLED
        self._checker, self._of_finals = (DataChecker(self._notes if mode else Notes()) for _ in range(2))

    def _reset(self, seed: int | None) -> None:
        self.finals, self.has_ended = {}, ~self._all
        self._start(self._call(self.simulator.reset, seed=seed), self._all)

    def _restart(self, where: Array) -> None:
        options = None if where.all() else {"reset_mask": where.copy()}
        self._start(self._call(self.simulator.reset, options=options), where.copy())

    def _start(self, result: Any, where: Array) -> None:
        observation, info = self._unpack(result, "observation", "info")
        leaves = self._checker.observe(self.observations, observation, self.when, where)
        self._ended, self.done = self._ended & ~where, self.done & ~where
        for world in np.flatnonzero(where[: self.watched]).tolist():
            self.run[world].append(self.make_frame(leaves, world, 0, True, False, False))
        self._mask(observation, info, where, ~where)

    def _step(self, actions: list[Array]) -> None:
        count, mode = self.spec.num_envs, self._mode
        result = self._call(self.simulator.step, self.actions.build(actions))
        names = "observation", "reward", "terminated", "truncated", "info"
        observation, reward, *flags, info = self._unpack(result, *names)
        leaves = self._checker.observe(self.observations, observation, self.when, self._all)
        reward = self._checker.reward(reward, count, self.when)
        ends = np.array([self._flags(name, end, count) for name, end in zip(names[2:], flags, strict=False)])
        is_filler = self._ended & (mode is AutoresetMode.NEXT_STEP)
        self._ended = ended = ends.any(axis=0) & ~is_filler
        for world, frames in enumerate(self.run):
            start = leaves, world, 0, True, False, False
            outcome = reward[world], False, *ends[:, world]
            if ended[world] and mode is AutoresetMode.SAME_STEP:
                if (final := self._final(info, world)) is None:
                    seen = f"{self.when}, world {world} ended and restarted, but info has no 'final_obs'"
                    self._notes.find("lost-last-observation", f"{seen}: only the next first one is shown")
                frames.append(
                    self.make_frame(final, 0, *outcome) if final else self.make_frame(leaves, world, *outcome)
                )
                frames.append(self.make_frame(*start))
                continue
            frames.append(
                self.make_frame(*start) if is_filler[world] else self.make_frame(leaves, world, *outcome)
            )
            is_new = ended[world] and mode is None and not self.has_ended[world]
            if is_new and (final := self._final(info, world)):
                self.finals[world] = self.make_frame(final, 0, *outcome).digests
        self.has_ended = self.has_ended | ended
        self.done = ended & (mode is AutoresetMode.DISABLED)
        self._mask(observation, info, ~ended | (mode is AutoresetMode.SAME_STEP), ~self._all)

    def _final(self, info: Any, world: int) -> list[Array] | None:
        given, is_present = info.get("final_obs"), info.get("_final_obs", self._all)
        if given is None or not self._flags("_final_obs", is_present, len(self._all))[world]:
            return None
        when, checker = f"{self.when}, in info['final_obs']", self._of_finals
        if isinstance(given, list) or getattr(given, "dtype", None) == np.dtype(object):
            if len(given) != len(self._all):
                raise Stop("bad-result", f"{when}, there are {len(given)} entries, not one for each world")
            return None if given[world] is None else checker.observe(self.observations, given[world], when)
        leaves = checker.observe(self.observations, given, when, np.arange(len(self._all)) == world)
        return [leaf[world : world + 1] for leaf in leaves]

    def _mask(self, observation: Any, info: Any, acting: Array, kept: Array) -> None:
        """Keep the action masks, but for the worlds in `kept`, of which info says nothing."""
        if self.legal is None or not acting.any():
            return
        masks, before = self._find_mask(self._legal_key, observation, info), self.legal[kept]
        present = info.get(f"_{self._legal_key or MASK_KEY}", self._all)
        acting = acting & self._flags("a presence mask", present, len(acting))
        if self._mode is None and masks is not None:
            allowed = self._flags("a mask", masks, self.legal.size).reshape(self.legal.shape)
            acting &= ~self.has_ended | allowed.any(axis=1)
        self._take_masks(masks, acting)
        self.legal[kept] = before
