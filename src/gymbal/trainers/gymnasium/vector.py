"""Gymnasium's vector env, in its three autoreset modes."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.arrays.tree import Tree
from gymbal.batch.base import BatchEnv
from gymbal.batch.layout import Layout
from gymbal.core.arguments import Seed, check_int
from gymbal.core.autoreset import AutoReset
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.info import merge_info, overlay_info
from gymbal.core.step import Info, Step, Transition
from gymbal.trainers._common.attributes import describe_rendering
from gymbal.trainers._common.dense_rows import Dead, DenseRows
from gymbal.trainers._common.indexing import take_row
from gymbal.trainers._common.pipelines import RAW_EPISODE, changes_rewards
from gymbal.trainers._common.subsets import reset_worlds


class GymbalVectorEnv(VectorEnv[Any, Any, Any]):
    """`user` names the adapter in errors. Gymnasium assigns `spec`, so gymbal's is not kept there."""

    def __init__(
        self, env: Env, mode: AutoresetMode, user: str, dead: Dead, always_raw: bool = False
    ) -> None:
        self._env = DenseRows(env, user, dead)
        if mode is AutoresetMode.NEXT_STEP and not can_sit_out(env):
            raise UsageError(
                "in next-step mode a finished world sits out one step, but these worlds cannot pause, and "
                'would lose the start of an episode: pass autoreset="same_step" or "disabled", or give '
                "gymbal.make the id of the single env"
            )
        spec = env.spec
        self._restarting = AutoReset(self._env)
        self._worlds, self._agents = spec.num_envs, len(spec.agents)
        self._layout = Layout("observation", spec.observation_space)
        self._is_over = np.zeros(spec.num_envs, bool)
        # Otherwise info is left as SyncVectorEnv has it.
        self._reports_raw = always_raw or changes_rewards(env)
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
        if isinstance(seed, Integral):
            start = check_int("seed", seed, 0)
            super().reset(seed=start)
            step = reset_worlds(self._env, range(start, start + self._worlds), where, options)
        else:
            step = self._env.reset(seed=self._for_each_world(seed), where=where, options=options)
        self._is_over = step.world_done
        return step.observation, _with_mask(step.info, step, step.valid)

    def step(self, actions: Tree) -> tuple[Tree, Array, Array, Array, Info]:
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            now = self._restarting.step(actions)
            return self._report(now, now, self._with_finals(now) if has_any(now.world_done) else now.info)
        waiting = self._is_over
        if not has_any(waiting):
            step = self._env.step(actions)
            self._is_over = step.world_done
            return self._report(step, step, step.info)
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise UsageError(
                f"world {waiting.argmax()} is over and autoreset is disabled: "
                "first call reset(options={'reset_mask': terminated | truncated})"
            )
        # The restart comes last, since a world that cannot pause would move in the others' step.
        moved = None if has_all(waiting) else self._env.step(actions)
        start = self._env.reset(where=waiting)
        self._is_over = start.world_done
        info = overlay_info(moved.info if moved else {}, start.info, start.valid)
        return self._report(moved or start, start, info)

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
        """A list or tuple has a value for each world, or each row. Anything else goes to all of them."""
        if not isinstance(values, list | tuple):
            self._env.set_attr(name, values)
            return
        if len(values := self._for_each_world(values)) != self._worlds:
            raise UsageError(f"set_attr needs a value for each of {self._worlds} worlds, not {len(values)}")
        for world, value in enumerate(values):
            self._env.set_attr(name, value, where=np.arange(self._worlds) == world)

    def close_extras(self, **_: Any) -> None:
        self._env.close()

    def __del__(self) -> None:
        """Gymnasium 1.2 would close the Env here, though the caller may still be using it."""

    def _report(
        self, outcome: Step | Transition, shown: Step | Transition, info: Info
    ) -> tuple[Tree, Array, Array, Array, Info]:
        if not self._reports_raw and outcome.reward is not outcome.raw_reward:
            self._reports_raw = not np.array_equal(outcome.reward, outcome.raw_reward)
        if self._reports_raw:
            counted, returns, lengths = self._env.episodes
            # `episodes` is that of the latest step, and this call may have made none.
            if has_any(ended := counted & (outcome.terminated | outcome.truncated)):
                tally = {"r": np.where(ended, returns, 0), "l": np.where(ended, lengths, 0).astype(int)}
                info = {**info, RAW_EPISODE: tally, f"_{RAW_EPISODE}": ended}
        reward = outcome.reward.astype(np.float64)
        return shown.observation, reward, outcome.terminated, outcome.truncated, _with_mask(info, shown)

    def _with_finals(self, now: Transition) -> Info:
        """The rows that restarted have the info of their reset, and their last step under `final_`."""
        ended = now.world_done.repeat(self._agents)
        rows, finals = np.flatnonzero(ended), np.full(self.num_envs, None, object)
        for row in rows.tolist():
            finals[row] = take_row(self._layout, now.final_observation, row)
        return {
            "final_obs": finals,
            "_final_obs": ended,
            "final_info": merge_info([(now.info, rows, rows)], self.num_envs) if now.info else {},
            "_final_info": ended.copy(),
            **overlay_info(now.info, now.reset_info, ended),
        }

    def _choose_worlds(self, mask: Any) -> Array:
        mask = np.asarray(mask)
        if mask.dtype != bool or mask.shape != (self.num_envs,) or not mask.any():
            raise UsageError(
                f"reset_mask must be a bool array of shape ({self.num_envs},) with a true entry, not {mask!r}"
            )
        where: Array = mask[:: self._agents]
        if not np.array_equal(where.repeat(self._agents), mask):
            raise UsageError(f"reset_mask must choose all {self._agents} rows of a world, or none of them")
        return where

    def _for_each_world(self, values: Any) -> Any:
        """Of a value for each row, a world takes that of its first."""
        is_by_row = isinstance(values, list | tuple) and len(values) == self.num_envs
        return values[:: self._agents] if is_by_row else values

    def _for_each_row(self, values: list[Any]) -> tuple[Any, ...]:
        """There is a value for each simulator, and all simulators have equally many rows."""
        return tuple(value for value in values for _ in range(self.num_envs // len(values)))


def can_sit_out(env: Env) -> bool:
    """A finished world can miss a step of the others, and then begin the episode that it would have begun."""
    if env.spec.can_pause or env.spec.num_envs == 1:
        return True
    # It idles. A Gymnasium vector env restarts it for that, also in a worker, and so spends a start.
    return env.spec.can_reset and not isinstance(env.unwrapped, BatchEnv)


def _with_mask(info: Info, shown: Step | Transition, given: Array | None = None) -> Info:
    """`given` are the rows that get a mask, by default all."""
    if shown.legal is None:
        return info
    given = np.ones(len(shown.legal), bool) if given is None else given
    own = info.get("action_mask")
    if isinstance(own, np.ndarray) and own.shape == shown.legal.shape:  # its dtype stays, and its last mask
        mask = np.where((shown.acting & given)[:, None], shown.legal, own)
    else:
        mask = (shown.legal & given[:, None]).astype(np.int8)  # `Discrete.sample` takes no other dtype
    return {**info, "action_mask": mask, "_action_mask": given}
