"""The VecEnv behind `to_rsl_rl`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import ArrayLike
from rsl_rl.env import VecEnv

from gymbal.arrays.backend import Array, Tensor, to_host
from gymbal.arrays.convert import to_device
from gymbal.arrays.masks import has_any
from gymbal.arrays.tree import Tree
from gymbal.core.arguments import Seed
from gymbal.core.autoreset import AutoReset
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper
from gymbal.trainers._common.dense_rows import Dead, Episodes
from gymbal.trainers._common.refusals import declares_mask, refuse_mask
from gymbal.trainers._common.tensors import DeviceAbreast, as_dense, to_actions
from gymbal.trainers.rsl_rl.groups import Groups

_NO_LIMIT = 2**31 - 1
"""The runner needs a number."""


class RslRlEnv(VecEnv):  # type: ignore[misc]
    """One of rsl-rl's envs is one row. A world restarts in the step in which it ends."""

    step_dt = 1.0
    """rsl-rl multiplies its curiosity reward by `unwrapped.step_dt`. Rewards here are by the step."""

    def __init__(self, env: Env, seed: Seed, device: Any, dead: Dead) -> None:
        abreast, self.device = as_dense(env, "to_rsl_rl", dead, device)
        self._spec = spec = abreast.spec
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
        self._clocks = np.zeros(spec.num_envs, np.int64)
        self._is_ahead = np.zeros(spec.num_envs, bool)
        """The worlds whose clock was set forward. Their simulator knows nothing of that."""
        self._abreast = _OneWait(abreast) if isinstance(abreast, DeviceAbreast) else abreast
        self._auto = AutoReset(self._abreast)
        self._seen = self._groups(self._auto.reset(seed=seed).observation)

    @property
    def unwrapped(self) -> RslRlEnv:
        return self

    @property
    def episode_length_buf(self) -> Tensor:
        """`[rows]`: a copy of the steps so far. Assign more, and these episodes time out sooner."""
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
        return self._seen

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, dict[str, Any]]:
        if (shape := tuple(np.shape(actions))) != (self.num_envs, self.num_actions):
            raise UsageError(f"actions have shape {shape}, not {(self.num_envs, self.num_actions)}")
        shaped = torch.as_tensor(actions).reshape(self.num_envs, *(self._spec.action_space.shape or ()))
        now = self._auto.step(to_actions(shaped, self._abreast))
        extras = {"final_obs": self._groups(now.final_observation), "log": self._log(self._abreast.episodes)}
        dones = self._send(now.terminated | now.truncated)
        time_outs = self._send(now.truncated & ~now.terminated)
        observation = now.observation
        if has_any(late := self._tick(now.world_done)):
            observation = self._abreast.reset(where=late).observation
            cut = self._send(late.repeat(self._agents))
            dones, time_outs = dones | cut, time_outs | cut
        self._seen = self._groups(observation)
        return self._seen, self._send(now.reward), dones, extras | {"time_outs": time_outs}

    def close(self) -> None:
        self._auto.close()

    def _tick(self, done: Array) -> Array:
        """Count a step, and give the worlds that are out of time before their simulator says so."""
        self._clocks += 1
        late: Array = self._is_ahead & ~done & (self._clocks >= self.max_episode_length)
        self._clocks[ended := done | late] = 0
        self._is_ahead[ended] = False
        return late

    def _log(self, episodes: Episodes) -> dict[str, Tensor]:
        """The logger takes the mean of all entries of an iteration, so each episode has one."""
        if not has_any(episodes.counted):
            return {}
        rows = self._send(np.flatnonzero(episodes.counted))
        columns = {"Episode/return": episodes.returns, "Episode/length": episodes.lengths}
        return {name: self._send(column).index_select(0, rows).float() for name, column in columns.items()}

    def _require_cuts(self) -> None:
        if not self._spec.can_reset:
            cause = "these worlds cannot restart at any time"
        elif self._pads:
            cause = "a padded agent would lose its last step"
        elif self.max_episode_length == _NO_LIMIT:
            cause = "this env has no time limit, such as gymbal.TimeLimit sets"
        else:
            return
        raise UsageError(f"episodes cannot be cut short, since {cause}: pass init_at_random_ep_len=False")

    def _send(self, x: Any) -> Tensor:
        return to_device(x, self.device)


class _OneWait(Wrapper):
    """Reads `world_done` and `episodes.counted` at once. `AutoReset` then has nothing left to wait for."""

    env: DeviceAbreast
    episodes: Episodes

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        step, episodes = self.env.step(actions, where=where), self.env.episodes
        done, counted = self.env.read(step.world_done, episodes.counted)
        self.episodes = episodes._replace(counted=counted)
        return replace(step, world_done=done)


def _require_box(spec: Spec) -> None:
    if declares_mask(spec):
        raise refuse_mask("to_rsl_rl")
    space = spec.action_space
    if not isinstance(space, spaces.Box) or np.dtype(space.dtype).kind != "f":
        raise UsageError(
            f"rsl-rl's policies are continuous, so to_rsl_rl needs a Box of floats as the action space, not "
            f"{space}: use to_torchrl or to_sb3"
        )
