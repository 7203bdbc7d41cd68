"""The EnvBase behind `to_torchrl`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from gymbal.arrays.backend import Array, Tensor
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.batch.layout import Layout
from gymbal.core.arguments import Seed, Seeds, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.step import Step
from gymbal.trainers._common.dense_rows import Dead
from gymbal.trainers._common.tensors import DeviceAbreast, as_dense, to_actions
from gymbal.trainers.torchrl.specs import entries

_FLAGS = ("done", "terminated", "truncated")
_TAKEN = {*_FLAGS, "action", "reward", "episode_reward", "next", "collector", "_reset", "_step"}
_USE_MASKS = (
    "A policy must read `action_mask`, as QValueActor and MaskedCategorical can. A Collector's default "
    "policy does not: give it `env.rand_action`"
)


class TorchRLEnv(EnvBase):  # type: ignore[misc]
    """One entry of the batch is one row. TorchRL resets the finished ones, so a step keeps what it led to."""

    def __init__(self, env: Env, device: Any, dead: Dead) -> None:
        abreast, place = as_dense(env, "to_torchrl", dead, device)
        spec = abreast.spec
        super().__init__(device=place, batch_size=[spec.rows])
        self._abreast, self._place = abreast, place
        self._actions = Layout("action", spec.action_space)
        self._taken = entries(self._actions, spec.rows, place)
        self._shown = entries(Layout("observation", spec.observation_space), spec.rows, place)
        self._seeds: Seeds = None
        """Those that no reset has used yet."""
        self._returns = torch.zeros(spec.rows, dtype=torch.float64, device=place)
        self._terminated = torch.zeros(spec.rows, dtype=torch.bool, device=place)
        self._truncated = ~self._terminated
        """With `_terminated`: how a row's episode ended, until its reset. It begins in need of one."""
        self._declare_specs()
        self.is_closed = False

    def close(self, *, raise_if_closed: bool = True) -> None:
        self._abreast.close()
        super().close(raise_if_closed=raise_if_closed)

    def __del__(self) -> None:
        """EnvBase would close the Env, which its owner may still be using."""

    def _declare_specs(self) -> None:
        spec, place = self._abreast.spec, self._place
        column = (spec.rows, 1)
        for entry in self._shown:
            if (name := entry.key[0]) in _TAKEN or (spec.masked and name == "action_mask"):
                raise UsageError(
                    f"TorchRL has its own use for the key {name!r}: give observation.{name} another name, "
                    "with T.Rename"
                )
        shown = {entry.key: entry.spec() for entry in self._shown}
        shown["episode_reward",] = Unbounded(column, place, torch.float32)
        if spec.masked:
            shown["action_mask",] = Binary(
                shape=(spec.rows, spec.action_size), dtype=torch.bool, device=place
            )
        self.observation_spec = self._compose(shown)
        self.full_action_spec = self._compose({entry.key: entry.spec() for entry in self._taken})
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
        self._seeds = world_seeds(seed, self._abreast.spec.num_envs)

    def _reset(self, tensordict: Any, *, seed: Seed = None, options: dict[str, Any] | None = None) -> Any:
        spec = self._abreast.spec
        chosen, is_live = self._choose(tensordict, "_reset")
        if not (spec.can_reset or chosen.all()) and (stuck := chosen & is_live).any():
            raise UsageError(
                f"world {stuck.argmax()} cannot restart before it is done, except in a reset of all worlds "
                "(can_reset=False): set a time limit in the simulator, and not in a transform"
            )
        seeds = self._seeds if seed is None else world_seeds(seed, spec.num_envs)
        is_seeded = seeds is not None and any(seeds[world] is not None for world in np.flatnonzero(chosen))
        if is_seeded and not (spec.can_reseed or chosen.all()):
            raise UsageError(
                "these worlds cannot be seeded one by one (can_reseed=False): after set_seed, reset all of "
                "them, as with env.reset() or collector.reset()"
            )
        step = self._abreast.reset(seed=seeds if is_seeded else None, where=chosen, options=options)
        if self._seeds is not None:
            left = [None if is_used else each for each, is_used in zip(self._seeds, chosen, strict=True)]
            self._seeds = None if set(left) == {None} else left
        begun = self._send(chosen.repeat(len(spec.agents)))
        self._returns = self._returns.masked_fill(begun, 0)
        start = self._show(step, begun)
        if tensordict is not None and not chosen.all():
            # In the rows that it does not reset, TorchRL would fill a key that was not given with zeros.
            tensordict.update(start.exclude(*tensordict.keys()).copy())
        return start

    def _step(self, tensordict: Any) -> Any:
        chosen = None
        if "_step" in tensordict:
            chosen, is_live = self._choose(tensordict, "_step")
            if not self._abreast.spec.can_pause and (lost := is_live & ~chosen).any():
                raise UsageError(
                    f"world {lost.argmax()} cannot be left out of a step (can_pause=False): "
                    "`_step` must choose every world that is not done"
                )
        for entry in self._taken:
            if entry.key not in tensordict:
                raise UsageError(f"the tensordict has no {entry.leaf.key}: a policy or rand_action sets it")
        actions = self._actions.build([entry.take(tensordict.get(entry.key)) for entry in self._taken])
        try:
            step = self._abreast.step(to_actions(actions, self._abreast), where=chosen)
        except UsageError as error:
            if "is illegal" in str(error):
                raise UsageError(f"{error}. {_USE_MASKS}") from None
            raise
        is_void = (step.terminated | step.truncated) & ~self._abreast.episodes.counted
        returns = self._returns + self._send(step.raw_reward).detach()
        self._returns = returns.masked_fill(self._send(is_void), torch.nan)
        return self._show(step, self._send(step.valid), reward=self._send(step.reward)[:, None])

    def _show(self, step: Step, moved: Tensor, **more: Tensor) -> Any:
        self._terminated = self._send(step.terminated).where(moved, self._terminated)
        self._truncated = self._send(step.truncated).where(moved, self._truncated)
        flags = self._terminated | self._truncated, self._terminated.clone(), self._truncated.clone()
        values: dict[Any, Tensor] = {name: flag[:, None] for name, flag in zip(_FLAGS, flags, strict=True)}
        values |= {entry.key: entry.show(entry.leaf.pick(step.observation)) for entry in self._shown}
        values["episode_reward"] = self._returns.float()[:, None]
        if step.legal is not None:
            values["action_mask"] = self._send(step.legal)
        return TensorDict(values | more, self.batch_size, self.device)

    def _choose(self, tensordict: Any, key: str) -> tuple[Array, Array]:
        """`[num_envs]` masks: the worlds that the mask of rows under `key` chooses, and those not done."""
        spec = self._abreast.spec
        mask = None if tensordict is None else tensordict.get(key, None)
        if mask is None:
            return np.ones(spec.num_envs, bool), np.ones(spec.num_envs, bool)
        if mask.dtype != torch.bool or mask.numel() != spec.rows:
            came = f"{mask.dtype} of shape {tuple(mask.shape)}"
            raise UsageError(f"`{key}` must be a bool mask of shape ({spec.rows}, 1), not {came}")
        masks = mask.reshape(-1), ~(self._terminated | self._truncated)
        abreast = self._abreast
        arrays = abreast.read(*masks) if isinstance(abreast, DeviceAbreast) else map(to_numpy, masks)
        rows, is_live = (array.reshape(spec.num_envs, -1) for array in arrays)
        if (split := rows.any(axis=1) & ~rows.all(axis=1)).any():
            raise UsageError(
                f"`{key}` splits world {split.argmax()}: choose all of its {len(spec.agents)} rows, or none"
            )
        return rows[:, 0].copy(), is_live[:, 0]

    def _send(self, x: Any) -> Tensor:
        return to_device(x, self._place)
