"""The EnvBase behind `to_torchrl`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import ActionMask, EnvBase, TransformedEnv

from gymbal.arrays.backend import Array, Tensor, to_host
from gymbal.arrays.convert import to_device
from gymbal.arrays.info import Info
from gymbal.batch.layout import Layout
from gymbal.core.arguments import ResetOptions, Seed, Seeds, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import ActionError, UsageError
from gymbal.core.restoring import Worlds
from gymbal.core.snapshot import Snapshot
from gymbal.core.step import Step
from gymbal.core.world_state import WorldState
from gymbal.trainers._common.dense_rows import Dead, DenseRows
from gymbal.trainers._common.guard import Guard
from gymbal.trainers._common.refusals import with_advice
from gymbal.trainers._common.snapshots import Snapshots
from gymbal.trainers._common.subsets import require_pausable, require_seedable, whole_worlds
from gymbal.trainers._common.tensors import learner_device, to_actions, to_float32, without_jax
from gymbal.trainers.torchrl.specs import entries

_FLAGS = ("done", "terminated", "truncated")
_BY_ROW = ("returns", "terminated", "truncated")
_RESERVED = {*_FLAGS, "action", "reward", "episode_reward", "next", "collector", "_reset", "_step"}
_USE_MASKS = (
    "A policy must read `action_mask`, as QValueActor and MaskedCategorical can. A Collector's default "
    "policy does not: give it `env.rand_action`"
)


class TorchRLEnv(EnvBase):  # type: ignore[misc]
    """An `EnvBase` with an entry of the batch for each row. TorchRL itself resets the finished ones."""

    def __init__(self, env: Env, device: Any, dead: Dead) -> None:
        env = without_jax(env, device, "to_torchrl")
        dense = DenseRows(env, "to_torchrl", dead, keep_device=True)
        spec, place = dense.spec, learner_device(env, device)
        super().__init__(device=place, batch_size=[spec.rows])
        self._dense, self._place, self._guard = dense, place, Guard(env)
        self.info: Info = {}
        """The info of the latest step, which a TensorDict of fixed specs cannot hold."""
        self._actions = Layout("action", spec.action_space)
        self._action_entries = entries(self._actions, spec.rows, place)
        self._observation_entries = entries(Layout("observation", spec.observation_space), spec.rows, place)
        self._seeds: Seeds = None
        """The seeds that no reset has used yet."""
        self._returns = torch.zeros(spec.rows, dtype=torch.float32, device=place)
        self._terminated = torch.zeros(spec.rows, dtype=torch.bool, device=place)
        self._truncated = ~self._terminated
        """With `_terminated`: how a row's episode ended, until its reset. It begins in need of one."""
        self._snapshots = Snapshots(dense, self._guard, "to_torchrl")
        self._restored: Any = None
        """The tensordict of a restore, until a reset or a step has taken it up."""
        self._declare_specs()
        self.is_closed = False

    def snapshot(self, *, episodes: bool = True) -> Snapshot:
        """Save the Env, with the returns so far, and the seeds that wait for a reset."""
        return self._snapshots.take(episodes, self._by_world())

    def restore(self, saved: Snapshot, *, worlds: Worlds = None, seed: Seed = None) -> Any:
        """Restore the Env, and return the tensordict to act on, with `done` where an episode had ended.

        A plain `reset` that comes before any step restarts only those, since `rollout` and collectors reset.
        """
        step, where, state, _ = self._snapshots.restore(saved, worlds, seed, self._by_world())
        self._returns, self._terminated, self._truncated = (self._send(state[name]) for name in _BY_ROW)
        self._seeds = state["seeds"]
        # A seed that waits would undo a new one.
        given = world_seeds(seed, len(where)) or [None] * len(where)
        self._drop_seeds(where & [each is not None for each in given])
        self.info, start = step.info, self._show(step)
        self._restored = start.clone()
        return start

    def render(self, mode: str = "rgb_array") -> Array:
        """A picture for each row: `[rows, H, W, 3]` uint8, as `PixelRenderTransform` takes it."""
        if mode != "rgb_array":
            raise UsageError("the only render mode is 'rgb_array'")
        spec = self._dense.spec
        return np.stack([self._dense.render(world) for world in range(spec.num_envs)]).repeat(
            len(spec.agents), 0
        )

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._dense.close()
        super().close(raise_if_closed=raise_if_closed)

    def __del__(self) -> None:
        """EnvBase would close the Env, which its owner may still be using."""

    def _declare_specs(self) -> None:
        spec, place = self._dense.spec, self._place
        column = (spec.rows, 1)
        for entry in self._observation_entries:
            if (name := entry.key[0]) in _RESERVED or (spec.masked and name == "action_mask"):
                raise UsageError(
                    f"TorchRL has its own use for the key {name!r}: give observation.{name} another name, "
                    "with T.Rename"
                )
        specs = {entry.key: entry.spec() for entry in self._observation_entries}
        specs["episode_reward",] = Unbounded(column, place, torch.float32)
        if spec.masked:
            specs["action_mask",] = Binary(
                shape=(spec.rows, spec.action_size), dtype=torch.bool, device=place
            )
        self.observation_spec = self._compose(specs)
        self.full_action_spec = self._compose({entry.key: entry.spec() for entry in self._action_entries})
        self.reward_spec = Unbounded(column, place, torch.float32)
        self.full_done_spec = self._compose(
            {name: Categorical(2, column, place, torch.bool) for name in _FLAGS}
        )

    def _compose(self, specs: dict[Any, Any]) -> Any:
        composite = Composite(shape=self.batch_size, device=self._place)
        for key, spec in specs.items():
            composite[key] = spec
        return composite

    def _set_seed(self, seed: Seed) -> None:
        self._seeds = world_seeds(seed, self._dense.spec.num_envs)

    def _drop_seeds(self, where: Array) -> None:
        if self._seeds is not None:
            left = [None if is_used else each for each, is_used in zip(self._seeds, where, strict=True)]
            self._seeds = None if set(left) == {None} else left

    def _by_world(self) -> WorldState:
        by_row = map(to_host, (self._returns, self._terminated, self._truncated))
        seeds = self._seeds or [None] * self._dense.spec.num_envs
        return dict(zip(_BY_ROW, by_row, strict=True), seeds=seeds)

    def _reset(self, tensordict: Any, *, seed: Seed = None, options: ResetOptions = None) -> Any:
        spec, restored, self._restored = self._dense.spec, self._restored, None
        is_plain = seed is None and options is None and (tensordict is None or "_reset" not in tensordict)
        if restored is not None and is_plain and self._guard.is_current():
            is_done = restored["done"]
            return self._reset(restored.set("_reset", is_done)) if is_done.any() else restored
        chosen, is_live = self._choose(tensordict, "_reset")
        if not (spec.can_reset or chosen.all()) and (stuck := chosen & is_live).any():
            raise UsageError(
                f"world {stuck.argmax()} cannot restart before it is done, except in a reset of all worlds "
                "(can_reset=False): set a time limit in the simulator, and not in a transform"
            )
        seeds = self._seeds if seed is None else world_seeds(seed, spec.num_envs)
        require_seedable(spec, seeds, chosen)
        with self._guard.call(resets_all=bool(chosen.all())):
            step = self._dense.reset(seed=seeds, where=chosen, options=options)
            self._drop_seeds(chosen)
            start = self._to_tensordict(step, torch.zeros_like(self._returns))
        if tensordict is not None and not chosen.all():
            # In the rows that it does not reset, TorchRL would fill a key that was not given with zeros.
            tensordict.update(start.exclude(*tensordict.keys()).copy())
        return start

    def _step(self, tensordict: Any) -> Any:
        if self._restored is not None and "collector" in tensordict:
            raise UsageError(
                "this collector has an observation from before `restore`: call its reset() first"
            )
        chosen = None
        if "_step" in tensordict:
            chosen, is_live = self._choose(tensordict, "_step")
            require_pausable(self._dense.spec, is_live & ~chosen, "`_step` must choose all that are not done")
        for entry in self._action_entries:
            if entry.key not in tensordict:
                raise UsageError(f"the tensordict has no {entry.leaf.key}: a policy or rand_action sets it")
        actions = self._actions.build(
            [entry.to_env(tensordict.get(entry.key)) for entry in self._action_entries]
        )
        with self._guard.call():
            try:
                step = self._dense.step(to_actions(actions, self._dense), where=chosen)
            except ActionError as error:
                raise with_advice(error, _USE_MASKS) from None
            self.info, (counted, returns, _) = step.info, self._dense.episodes
            self._restored = None
            is_void = self._send((step.terminated | step.truncated) & ~counted)
            returns = to_float32(returns, self._place).masked_fill(is_void, torch.nan)
            return self._to_tensordict(step, returns, reward=self._send(step.reward)[:, None])

    def _to_tensordict(self, step: Step, returns: Tensor, **more: Tensor) -> Any:
        moved = self._send(step.valid)
        self._returns = returns.where(moved, self._returns)
        self._terminated = self._send(step.terminated).where(moved, self._terminated)
        self._truncated = self._send(step.truncated).where(moved, self._truncated)
        return self._show(step, **more)

    def _show(self, step: Step, **more: Tensor) -> Any:
        flags = self._terminated | self._truncated, self._terminated.clone(), self._truncated.clone()
        values: dict[Any, Tensor] = {name: flag[:, None] for name, flag in zip(_FLAGS, flags, strict=True)}
        values |= {
            entry.key: entry.to_learner(entry.leaf.pick(step.observation))
            for entry in self._observation_entries
        }
        values["episode_reward"] = self._returns.clone()[:, None]
        if step.legal is not None:
            values["action_mask"] = self._send(step.legal)
        return TensorDict(values | more, self.batch_size, self.device)

    def _choose(self, tensordict: Any, key: str) -> tuple[Array, Array]:
        """The `[num_envs]` masks of the worlds that the rows under `key` choose, and of those not done."""
        spec = self._dense.spec
        mask = None if tensordict is None else tensordict.get(key, None)
        if mask is None:
            return np.ones(spec.num_envs, bool), np.ones(spec.num_envs, bool)
        if mask.dtype != torch.bool or mask.numel() != spec.rows:
            came = f"{mask.dtype} of shape {tuple(mask.shape)}"
            raise UsageError(f"`{key}` must be a bool mask of shape ({spec.rows}, 1), not {came}")
        rows, is_live = self._dense.read(mask.reshape(-1), ~(self._terminated | self._truncated))
        agents = len(spec.agents)
        return whole_worlds(np.flatnonzero(rows), spec.num_envs, agents, f"`{key}`"), is_live[::agents]

    def _send(self, x: Any) -> Tensor:
        return to_device(x, self._place)


def with_action_mask(base: TorchRLEnv) -> EnvBase:
    """`base` inside `ActionMask`, which keeps its random actions legal."""
    # A `rand_action` of our own would make every TransformedEnv that changes the action spec raise. And in a
    # subclass of TransformedEnv, the mask would not reach the spec of another one around it.
    env = TransformedEnv(base, ActionMask())
    env.restore = partial(_restore_with_mask, env)
    return env


def _restore_with_mask(env: EnvBase, saved: Snapshot, *, worlds: Worlds = None, seed: Seed = None) -> Any:
    start = env.base_env.restore(saved, worlds=worlds, seed=seed)
    env.action_spec.update_mask(start["action_mask"])
    return start
