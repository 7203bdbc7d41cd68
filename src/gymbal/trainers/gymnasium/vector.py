"""Gymnasium's vector env, in its three autoreset modes."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info, merge_info, overlay_info
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import Tree, map_tree
from gymbal.batch.layout import Layout
from gymbal.core.arguments import Seed, check_int
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.restoring import Worlds
from gymbal.core.snapshot import Snapshot
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.text import holds_text
from gymbal.trainers._common.attributes import describe_rendering
from gymbal.trainers._common.dense_rows import Dead, DenseRows
from gymbal.trainers._common.guard import Guard
from gymbal.trainers._common.indexing import take_row
from gymbal.trainers._common.infos import RAW_EPISODE
from gymbal.trainers._common.snapshots import Snapshots
from gymbal.trainers._common.subsets import whole_worlds
from gymbal.trainers.gymnasium.info import gymnasium_info, with_mask

Outcome: TypeAlias = tuple[Tree, Array, Array, Array, Info]
"""Observations, rewards, terminated, truncated and info."""


class GymbalVectorEnv(VectorEnv[Any, Any, Any]):
    """A `VectorEnv` with a sub-environment for each row.

    `user` names the adapter in errors. Gymnasium assigns `spec`, so gymbal's is `gymbal_spec`.
    """

    def __init__(
        self, env: Env, mode: AutoresetMode, user: str, dead: Dead, always_raw: bool = False
    ) -> None:
        self._env = DenseRows(env, user, dead, takes_text=True)
        if mode is AutoresetMode.NEXT_STEP and not can_sit_out(env.spec):
            raise UsageError(
                "in next-step mode a finished world sits out one step, but these worlds cannot pause, and "
                'would lose the start of an episode: pass autoreset="same_step" or "disabled", or give '
                "gymbal.make the id of the single env"
            )
        self.gymbal_spec = spec = env.spec
        self._guard, self._always_raw = Guard(env), always_raw
        # In the other two modes a world may wait for its reset, which same-step mode could not take up.
        name = "to_gymnasium[same_step]" if mode is AutoresetMode.SAME_STEP else "to_gymnasium"
        self._snapshots = Snapshots(self._env, self._guard, name)
        self._worlds, self._agents = spec.num_envs, len(spec.agents)
        self._layout = Layout("observation", spec.observation_space)
        self.is_over = np.zeros(spec.num_envs, bool)
        """The worlds that wait for their reset."""
        self.num_envs, self.autoreset_mode, self.is_masked = spec.rows, mode, spec.masked
        # Copies, since seeding a space changes it.
        self.single_observation_space = deepcopy(spec.observation_space)
        self.single_action_space = deepcopy(spec.action_space)
        self.observation_space = batch_space(self.single_observation_space, spec.rows)
        self.action_space = batch_space(self.single_action_space, spec.rows)
        self.render_mode, rendering = describe_rendering(env)
        self.metadata = {**rendering, "autoreset_mode": mode}

    def reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> tuple[Tree, Info]:
        where = np.ones(self._worlds, bool)
        if isinstance(options, Mapping) and "reset_mask" in options:
            options = dict(options)  # wrappers look for the mask after this call
            where = self._choose_worlds(options.pop("reset_mask"))
        is_one_seed = isinstance(seed, Integral)
        if is_one_seed:
            first_seed = check_int("seed", seed, 0)
            super().reset(seed=first_seed)
        seeds = range(first_seed, first_seed + self._worlds) if is_one_seed else self._for_each_world(seed)
        with self._guard.call(resets_all=has_all(where)):
            step = self._env.reset(seed=seeds, where=where, options=options or None)
            self.is_over = step.world_done
            return self._observe(step), with_mask(gymnasium_info(step.info), step, step.valid)

    def step(self, actions: Tree) -> Outcome:
        with self._guard.call():
            if self.autoreset_mode is not AutoresetMode.SAME_STEP:
                return self._step_or_restart(actions)
            step, start = self._env.step_and_reset(actions)
            info = gymnasium_info(step.info)
            return self._report(step, start or step, self._with_finals(step, start, info) if start else info)

    def snapshot(self, *, episodes: bool = True) -> Snapshot:
        """Save the Env, with the returns so far, and the generators of this env and its action spaces."""
        states = {name: each.np_random.bit_generator.state for name, each in self._samplers().items()}
        return self._snapshots.take(episodes, {}, **states)

    def restore(self, saved: Snapshot, *, worlds: Worlds = None, seed: Seed = None) -> tuple[Tree, Info]:
        """Restore the Env, and return the observations and the info. Call it in place of `reset`."""
        step, _, _, states = self._snapshots.restore(saved, worlds, seed, {})
        for name, each in self._samplers().items():
            if states and name in states:
                each.np_random.bit_generator.state = states[name]
        self.is_over = step.world_done
        return self._observe(step), with_mask(gymnasium_info(step.info), step)

    def render(self) -> tuple[Any, ...]:
        return self._for_each_row([self._env.render(world) for world in range(self._worlds)])

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each simulator. As in Gymnasium, any other attribute is only read."""
        if name == "render" and self.render_mode and not (args or kwargs):  # skrl renders this way
            return self.render()
        try:
            return self._for_each_row(self._env.call(name, args, kwargs))
        except UsageError:
            if any(map(callable, values := self._env.get_attr(name))):
                raise
        return self._for_each_row(values)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of each simulator. As in Gymnasium, a method is called."""
        values = self._env.get_attr(name)
        return self.call(name) if all(map(callable, values)) else self._for_each_row(values)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each simulator. A list or tuple has a value for each world, or each row."""
        if not isinstance(values, list | tuple):
            self._env.set_attr(name, values, create=True)
            return
        if len(values := self._for_each_world(values)) != self._worlds:
            raise UsageError(f"set_attr needs a value for each of {self._worlds} worlds, not {len(values)}")
        self._env.set_attr(name, values, create=True, each=True)

    def close_extras(self, **_: Any) -> None:
        self._env.close()

    def __del__(self) -> None:
        """Gymnasium 1.2 would close the Env here, though the caller may still be using it."""

    def _observe(self, step: Step) -> Tree:
        """The observations, with text as a tuple of strings, as Gymnasium batches it."""
        if not self._layout.has_text:
            return step.observation
        return map_tree(lambda x: tuple(x) if holds_text(x) else x, step.observation)

    def _samplers(self) -> dict[str, Any]:
        """All that has an `np_random` from which a learner or a wrapper may draw, by name."""
        spaces = {"action": self.action_space, "single_action": self.single_action_space}
        leaves = [leaf for root, space in spaces.items() for leaf in Layout(root, space).leaves]
        return {"env": self, **{leaf.key: leaf.space for leaf in leaves}}

    def _step_or_restart(self, actions: Tree) -> Outcome:
        """Step the live worlds, and in next-step mode restart those that ended in the step before."""
        waiting = self.is_over
        if not has_any(waiting):
            step = self._env.step(actions)
            self.is_over = step.world_done
            return self._report(step, step, gymnasium_info(step.info))
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise UsageError(
                f"world {waiting.argmax()} is over and autoreset is disabled: "
                "first call reset(options={'reset_mask': terminated | truncated})"
            )
        # The restart comes last, since a world that cannot pause would move in the others' step.
        moved = None if has_all(waiting) else self._env.step(actions)
        start = self._env.reset(where=waiting)
        self.is_over = start.world_done
        info = overlay_info(moved.info if moved else {}, start.info, start.valid)
        return self._report(moved or start, start, gymnasium_info(info))

    def _report(self, outcome: Step, latest: Step, info: Info) -> Outcome:
        """The five results: rewards and flags from `outcome`, and observations and masks from `latest`."""
        if self._always_raw or self._env.changes_rewards:  # otherwise info is as SyncVectorEnv has it
            counted, returns, lengths = self._env.episodes
            # `episodes` is that of the latest step, and this call may have made none.
            if has_any(ended := counted & (outcome.terminated | outcome.truncated)):
                tally = {"r": np.where(ended, returns, 0), "l": np.where(ended, lengths, 0)}
                info = {**info, RAW_EPISODE: tally, f"_{RAW_EPISODE}": ended}
        reward = outcome.reward.astype(np.float64)
        return self._observe(latest), reward, outcome.terminated, outcome.truncated, with_mask(info, latest)

    def _with_finals(self, step: Step, start: Step, info: Info) -> Info:
        """Same-step info: a row that restarted has that of its reset, and its last step under `final_`."""
        ended = step.world_done.repeat(self._agents)
        rows, finals = np.flatnonzero(ended), np.full(self.num_envs, None, object)
        for row in rows.tolist():
            finals[row] = take_row(self._layout, step.observation, row)
        return {
            "final_obs": finals,
            "_final_obs": ended,
            "final_info": merge_info([(info, rows, rows)], self.num_envs) if info else {},
            "_final_info": ended.copy(),
            **overlay_info(info, gymnasium_info(start.info), ended),
        }

    def _choose_worlds(self, mask: Any) -> Array:
        mask = np.asarray(mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,) or not mask.any():
            raise UsageError(
                f"reset_mask must be a bool array of shape ({self.num_envs},) with a true entry, not {mask!r}"
            )
        return whole_worlds(np.flatnonzero(mask), self._worlds, self._agents, "reset_mask")

    def _for_each_world(self, values: Any) -> Any:
        """A value for each world. Given one for each row, a world takes that of its first."""
        is_by_row = isinstance(values, list | tuple) and len(values) == self.num_envs
        return values[:: self._agents] if is_by_row else values

    def _for_each_row(self, values: list[Any]) -> tuple[Any, ...]:
        """A value for each row, from one for each simulator. All simulators have equally many rows."""
        return tuple(value for value in values for _ in range(self.num_envs // len(values)))


def can_sit_out(spec: Spec) -> bool:
    """Whether a finished world can miss a step of the others, and then begin the episode that was due."""
    return spec.can_pause or spec.num_envs == 1 or (spec.can_reset and spec.can_idle)
