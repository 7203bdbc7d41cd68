"""The VecEnv behind `to_rsl_rl`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from rsl_rl.env import VecEnv

from gymbal.arrays.backend import Array, Tensor, copy, to_host
from gymbal.arrays.convert import to_device
from gymbal.arrays.info import Info
from gymbal.arrays.masks import has_any
from gymbal.arrays.tree import Tree, map_tree
from gymbal.core.arguments import Seed
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.restoring import Worlds
from gymbal.core.snapshot import Snapshot
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.trainers._common.dense_rows import Dead, DenseRows
from gymbal.trainers._common.guard import Guard
from gymbal.trainers._common.refusals import declares_mask, refuse_mask
from gymbal.trainers._common.snapshots import Snapshots
from gymbal.trainers._common.tensors import learner_device, to_actions, to_float32, without_jax
from gymbal.trainers.rsl_rl.groups import Groups

_NO_LIMIT = 2**31 - 1
"""The `max_episode_length` of an env without a time limit: the runner needs a number."""


class RslRlEnv(VecEnv):  # type: ignore[misc]
    """A `VecEnv` with an env for each row. A world restarts in the step in which it ends."""

    step_dt = 1.0
    """rsl-rl multiplies its curiosity reward by `unwrapped.step_dt`. Rewards here are by the step."""

    def __init__(self, env: Env, seed: Seed, device: Any, dead: Dead) -> None:
        env = without_jax(env, device, "to_rsl_rl")
        self._dense = DenseRows(env, "to_rsl_rl", dead, keep_device=True)
        self.device, self._guard = learner_device(env, device), Guard(env)
        self._snapshots = Snapshots(self._dense, self._guard, "to_rsl_rl")
        self._spec = spec = self._dense.spec
        _require_box(spec)
        self.num_envs, self.num_actions = spec.rows, spec.action_size
        self.max_episode_length = spec.max_episode_steps or _NO_LIMIT
        self.cfg = {
            "worlds": spec.num_envs,
            "agents": spec.agents,
            "max_episode_steps": spec.max_episode_steps,
        }
        self._groups, self._agents = Groups(spec, self.device), len(spec.agents)
        self._pads = dead == "pad" and self._agents > 1
        self.info: Info = {}
        """The info of the latest step. In the extras, rsl-rl would misread it."""
        self.reset(seed)

    def reset(self, seed: Seed = None) -> Any:
        """Start all episodes anew, as after an evaluation, and give the observations."""
        with self._guard.call(resets_all=True):
            self._clocks = np.zeros(self._spec.num_envs, np.int64)
            self._is_ahead = np.zeros(self._spec.num_envs, bool)
            """The worlds whose clock was set forward. Their simulator knows nothing of that."""
            self._is_resumed = False
            """Open episodes have been restored, and no step has followed."""
            self._observations = self._groups(self._dense.reset(seed=seed).observation)
            return self._observations

    def snapshot(self, *, episodes: bool = True) -> Snapshot:
        """Save the Env, with the returns so far and `episode_length_buf`."""
        return self._snapshots.take(episodes, self._by_world())

    def restore(self, saved: Snapshot, *, worlds: Worlds = None, seed: Seed = None) -> Any:
        """Restore the Env, and return the observations, as `get_observations` then does."""
        step, _, by_world, _ = self._snapshots.restore(saved, worlds, seed, self._by_world())
        self._clocks, self._is_ahead = by_world["clocks"], by_world["is_ahead"]
        self._is_resumed = saved.episodes and bool(self._clocks.any())
        self.info, self._observations = step.info, self._groups(step.observation)
        return self._observations

    @property
    def unwrapped(self) -> RslRlEnv:
        return self

    @property
    def episode_length_buf(self) -> Tensor:
        """A copy of each row's steps so far. Assign more, and these episodes time out sooner."""
        return self._send(self._clocks.repeat(self._agents))

    @episode_length_buf.setter
    def episode_length_buf(self, lengths: Tensor) -> None:
        given = to_host(lengths)
        if given.shape != (self.num_envs,) or given.dtype.kind not in "iu" or given.min() < 0:
            raise UsageError(f"episode_length_buf must be {self.num_envs} whole numbers, of at least 0")
        clocks = given[:: self._agents].astype(np.int64)  # a world goes by its first row
        if has_any(ahead := clocks > self._clocks):
            self._require_cuts()
        self._is_ahead |= ahead
        self._clocks = np.where(self._is_ahead, clocks, self._clocks)

    def get_observations(self) -> Any:
        return self._observations

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, dict[str, Any]]:
        if (shape := tuple(np.shape(actions))) != (self.num_envs, self.num_actions):
            raise UsageError(f"actions have shape {shape}, not {(self.num_envs, self.num_actions)}")
        shaped = torch.as_tensor(actions).reshape(self.num_envs, *(self._spec.action_space.shape or ()))
        with self._guard.call():
            step, start, done, counted = self._step_and_reset(to_actions(shaped, self._dense))
            self.info, self._is_resumed = step.info, False
            extras = {"final_obs": self._groups(step.observation), "log": self._log(counted)}
            dones = self._send(step.terminated | step.truncated)
            time_outs = self._send(step.truncated & ~step.terminated)
            if has_any(late := self._tick(done)):
                start, cut = self._dense.reset(where=late), self._send(late.repeat(self._agents))
                dones, time_outs = dones | cut, time_outs | cut
            self._observations = self._groups(
                start.observation if start else map_tree(copy, step.observation)
            )
            return self._observations, self._send(step.reward), dones, extras | {"time_outs": time_outs}

    def close(self) -> None:
        self._dense.close()

    def _by_world(self) -> dict[str, Array]:
        return {"clocks": self._clocks, "is_ahead": self._is_ahead}

    def _step_and_reset(self, actions: Tree) -> tuple[Step, Step | None, Array, Array]:
        """The two Steps, and on the host the worlds that ended and the rows whose episode counts."""
        dense = self._dense
        if self._spec.device is None:
            step, start = dense.step_and_reset(actions)
            return step, start, step.world_done, dense.episodes.counted
        step = dense.step(actions)  # `step_and_reset` would wait for `world_done` alone
        done, counted = dense.read(step.world_done, dense.episodes.counted)
        return step, dense.reset(where=done) if has_any(done) else None, done, counted

    def _tick(self, done: Array) -> Array:
        """Count a step, and give the worlds that are out of time before their simulator says so."""
        self._clocks += 1
        late: Array = self._is_ahead & ~done & (self._clocks >= self.max_episode_length)
        self._clocks[ended := done | late] = 0
        self._is_ahead[ended] = False
        return late

    def _log(self, counted: Array) -> dict[str, Tensor]:
        """An entry for each finished episode, since the logger takes the mean of all in an iteration."""
        if not has_any(counted):
            return {}
        rows, episodes = self._send(np.flatnonzero(counted)), self._dense.episodes
        columns = {"Episode/return": episodes.returns, "Episode/length": episodes.lengths}
        return {
            name: to_float32(column, self.device).index_select(0, rows) for name, column in columns.items()
        }

    def _require_cuts(self) -> None:
        if not self._spec.can_reset:
            cause = "these worlds cannot restart at any time"
        elif self._is_resumed:
            cause = "they have just been restored, to go on as they were"
        elif self._pads:
            cause = "a padded agent would lose its last step"
        elif self.max_episode_length == _NO_LIMIT:
            cause = "this env has no time limit, such as gymbal.TimeLimit sets"
        else:
            return
        raise UsageError(f"episodes cannot be cut short, since {cause}: pass init_at_random_ep_len=False")

    def _send(self, x: Any) -> Tensor:
        return to_device(x, self.device)


def _require_box(spec: Spec) -> None:
    if declares_mask(spec):
        raise refuse_mask("to_rsl_rl")
    space = spec.action_space
    if not isinstance(space, spaces.Box) or np.dtype(space.dtype).kind != "f":
        raise UsageError(
            f"rsl-rl's policies are continuous, so to_rsl_rl needs a Box of floats as the action space, not "
            f"{space}: use to_torchrl or to_sb3"
        )
