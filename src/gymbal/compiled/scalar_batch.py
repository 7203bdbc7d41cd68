"""The batch of a simulator of float64 scalars, whose kernels move several worlds with one instruction."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.buffer_pool import LEAST_BYTES, Arrays, block_recycler, recycler
from gymbal.batch.results import REWARD, stack
from gymbal.batch.steps import one_row_each
from gymbal.compiled.batch import CompiledBatch
from gymbal.compiled.codegen.kernels import ScalarKernels
from gymbal.compiled.layouts import observation_columns, scalar_dtype
from gymbal.compiled.plan import Plan
from gymbal.compiled.table import LANES, Table
from gymbal.compiled.threads import OK, threaded
from gymbal.core.errors import SimulatorError
from gymbal.core.status import BROKEN
from gymbal.core.step import Step

_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(bool)
_new_step = object.__new__


class ScalarBatch(CompiledBatch):
    """The worlds of a simulator that `is_scalar`, in tiles of `LANES`."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, Table(scalar_dtype(plan.simulator), plan.num_envs, LANES))
        (obs,) = self.observations.leaves
        self._obs_shape = (plan.num_envs, *obs.shape)
        self._new_observation = recycler(self._obs_shape, obs.dtype)
        self._new_pair = _pair_allocator(self._obs_shape, obs.dtype)
        self._new_outcome = block_recycler(((2, plan.num_envs), _FLOAT32), ((7, plan.num_envs), _BOOL))
        self._kernels = ScalarKernels(plan.simulator)
        self._step_some = threaded(self._kernels.step_some, len(self._table.array))
        self._last_call: tuple[bytes, bool] | None = None
        """The worlds that the latest call moved, and whether it reset them. None after `step_and_reset`."""

    @cached_property
    def _pair_kernel(self) -> Callable[..., int]:
        return threaded(self._kernels.step_and_reset(), len(self._table.array))

    def _reset_worlds(self, where: Array) -> Step:
        observation = self._reset_some(where)
        self._last_call = where.tobytes(), True
        reward, flags = np.zeros(len(where), _FLOAT32), np.zeros((2, len(where)), bool)
        self._note_live(self._live | where)
        return one_row_each(observation, reward, where, where.copy(), flags, self._live)

    def _step_worlds(self, actions: Array, where: Array | None = None) -> Step:
        step, ((rewards, flags), views) = _new_step(Step), self._new_outcome()
        observation, is_partial = self._new_observation(), where is not None
        if where is None:
            where = self._everyone
        else:
            rewards.fill(0)
            flags.fill(False)
        try:
            failed = self._step_some(
                self._table.array, actions, where, observation, rewards, flags, is_partial
            )
        except Exception as error:
            self._raise_for(error, "step")
        if failed:
            self.check_actions(actions, where, None)  # if they are at fault, the kernel moved nothing
            self._raise_for_results()
        # fmt: off
        (
            step.reward, step.raw_reward,
            step.valid, step.first, step.terminated, step.truncated, step.acting, step.world_done,
            step.crashed,
        ) = views
        # fmt: on
        step.observation, step.legal, step.info = observation, None, {}
        self._last_call = where.tobytes(), False
        if is_partial or 1 in step.world_done.tobytes():
            self._note_live(self._live & step.acting)
            step.valid[...], step.acting[...], step.world_done[...] = where, self._live, ~self._live
        return step

    def _run_pair(self, actions: Array) -> tuple[Step, Step | None]:
        kernel = self._pair_kernel
        step, start = _new_step(Step), _new_step(Step)  # keyword arguments would triple their cost
        (final, first, rewards, flags), views = self._new_pair()
        try:
            outcome = kernel(self._table.array, actions, final, first, rewards, flags)
        except Exception as error:
            self._raise_for(error, "step or reset")
        if outcome > OK:
            self.check_actions(actions, None, None)  # if they are at fault, the kernel moved nothing
            self._raise_for_results()
        # fmt: off
        (
            step.observation, start.observation,
            step.reward, step.raw_reward, start.reward, start.raw_reward,
            step.valid, step.first, step.terminated, step.truncated, step.acting, step.world_done,
            step.crashed,
            start.valid, start.first, start.terminated, start.truncated, start.acting, start.world_done,
            start.crashed,
        ) = views
        # fmt: on
        step.legal, step.info, start.legal, start.info, self._last_call = None, {}, None, {}, None
        return step, start if outcome == OK else None

    def _recall_step(self) -> Step:
        read = self._table.read
        if self._last_call is None:
            is_new = read("steps") == 0
            valid, is_reset = (is_new, True) if is_new.any() else (~is_new, False)
        else:
            valid, is_reset = np.frombuffer(self._last_call[0], bool), self._last_call[1]
        observation = self._reset_some(np.zeros_like(valid))
        has_stepped = valid & (not is_reset)
        ends = np.array([read("_terminated") != 0, read("steps") >= read("max_episode_steps")]) & has_stepped
        reward = np.where(has_stepped, read("_reward"), 0).astype(_FLOAT32)
        return one_row_each(observation, reward, valid, valid & is_reset, ends, self._live)

    def warm_up(self) -> None:
        if not self.tolerates_faults:  # else it never takes the shortcut
            _ = self._pair_kernel

    def _reset_some(self, where: Array) -> Array:
        """Reset these worlds, and return the observation of all."""
        observation = self._new_observation()
        try:
            failed = self._kernels.reset_some(self._table.array, where, observation)
        except Exception as error:
            self._raise_for(error, "reset")
        if failed:
            self._raise_for_results()
        return observation

    def _raise_for_results(self) -> NoReturn:
        """Raise a SimulatorError for the observation or the reward that a kernel has refused."""
        self._refusal = BROKEN
        worlds = np.arange(self.spec.num_envs)
        obs = np.stack([self._table.read(name) for name in observation_columns(self._simulator)], axis=1)
        rewards = self._table.read("_reward")
        self._table.write("_reward", 0.0)
        stack(self.observations.leaves[0], obs.reshape(self._obs_shape), worlds)
        stack(REWARD, rewards, worlds)
        raise SimulatorError("an observation is too large for a compiled simulator")


def _pair_allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], tuple[Arrays, Arrays]]:
    """A function that gives the blocks that `loops.step_and_reset` fills, and their rows for the Steps."""
    outcome = ((4, shape[0]), _FLOAT32), ((14, shape[0]), _BOOL)
    if math.prod(shape) * dtype.itemsize < LEAST_BYTES:
        return block_recycler(((1, *shape), dtype), ((1, *shape), dtype), *outcome)
    # Large observations are recycled apart, so that a caller who keeps rewards does not pay for new ones.
    new_obs, new_outcome = [recycler((1, *shape), dtype) for _ in range(2)], block_recycler(*outcome)

    def new() -> tuple[Arrays, Arrays]:
        (blocks, views), (final, first) = new_outcome(), [each() for each in new_obs]
        return (final, first, *blocks), (final[0], first[0], *views)

    return new
