"""Many worlds in one ManiSkill simulator, on its device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array, by_row, cast
from gymbal.arrays.convert import to_device
from gymbal.arrays.tree import Tree, map_tree
from gymbal.batch.layout import Layout
from gymbal.batch.results import picture
from gymbal.core.arguments import Seed, check_where, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError, UsageError, import_extra
from gymbal.core.step import Info, Step
from gymbal.sources.gymnasium.single import GymnasiumWorld
from gymbal.sources.maniskill.facts import describe, frames, refuse_env_idx


class ManiSkillBatch(Env):
    """All its worlds move at every step. So one that is finished, or left out, idles unseen."""

    def __init__(self, env: Any, ignores_terminations: bool) -> None:
        self._torch = torch = import_extra("torch", "maniskill")
        self.env, self._ignores_terminations = env, ignores_terminations
        device = torch.empty(0, device=env.unwrapped.device).device
        self.spec = describe(env, device=device, can_pause=False, can_reseed=False)
        self._layout = Layout("observation", self.spec.observation_space)
        self._latest = [to_device(leaf, device) for leaf in self._layout.zeros(self.spec.rows)]
        self._live = torch.zeros(self.spec.rows, dtype=torch.bool, device=device)
        self._generator, self._is_seeded = np.random.default_rng(), False

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        refuse_env_idx(options)
        torch, device = self._torch, self.spec.device
        chosen, given = check_where(where, self.spec.num_envs), world_seeds(seed, self.spec.num_envs) or []
        seeds: Any = (
            given if any(each is not None and on for each, on in zip(given, chosen, strict=False)) else None
        )
        if seeds and (None in seeds or not chosen.all()):
            raise UsageError("ManiSkill seeds all of its worlds at once: give each a seed, in a reset of all")
        if seeds:
            self._generator = np.random.default_rng(seeds)
        elif chosen.all() and not self._is_seeded:  # every simulator starts from the same seeds
            seeds = self._generator.integers(2**31, size=len(chosen)).tolist()
        self._is_seeded |= bool(seeds)
        first, none = to_device(chosen, device), torch.zeros_like(self._live)
        observation, info = self._layout.build(self._latest), {}
        if chosen.any():
            partly = {} if chosen.all() else {"env_idx": to_device(np.flatnonzero(chosen), device)}
            # An unseeded reset draws from torch's global generators. For its time, they are this batch's own.
            with torch.random.fork_rng(range(torch.cuda.device_count()) if device.type == "cuda" else []):
                torch.manual_seed(int(self._generator.integers(2**63)))
                observation, info = self.env.reset(
                    seed=seeds, options={**copy_containers(options or {}), **partly}
                )
        self._live = self._live | first
        return self._report(first, observation, info, none.float(), first.clone(), none, none.clone())

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        torch, valid = self._torch, self._live
        if where is not None:
            valid = valid & to_device(check_where(where, self.spec.num_envs), self.spec.device)
        taken = map_tree(lambda x: torch.where(by_row(valid, x), x, torch.zeros_like(x)), actions)
        observation, reward, terminated, truncated, info = self.env.step(taken)
        terminated, truncated = valid & terminated & (not self._ignores_terminations), valid & truncated
        self._live = valid & ~(terminated | truncated)
        paid = torch.where(valid, reward, 0).float()
        return self._report(valid, observation, info, paid, torch.zeros_like(valid), terminated, truncated)

    def render(self, world: int = 0) -> Array:
        pictures = frames(self.env)
        return picture(pictures[min(world, len(pictures) - 1)], world)  # one scene may show all worlds

    def get_attr(self, name: str, *, where: ArrayLike | None = None) -> list[Any]:
        if not self.env.has_wrapper_attr(name):
            raise UsageError(f"the simulator has no attribute {name!r}")
        return [self.env.get_wrapper_attr(name)] if check_where(where, self.spec.num_envs).any() else []

    def set_attr(
        self, name: str, value: Any, *, where: ArrayLike | None = None, create: bool = False
    ) -> None:
        if not check_where(where, self.spec.num_envs).all():
            raise UsageError(f"ManiSkill's worlds share {name!r}: set it for all of them")
        GymnasiumWorld.set_attr(self, name, value)  # type: ignore[arg-type]

    def close(self) -> None:
        self.env.close()

    def _report(self, valid: Any, observation: Tree, info: Info, reward: Any, *flags: Any) -> Step:
        leaves = zip(self._layout.leaves, self._layout.flatten(observation), self._latest, strict=True)
        self._latest = [self._choose(leaf, valid, new, old) for leaf, new, old in leaves]
        first, terminated, truncated = flags
        return Step(
            observation=self._layout.build([x.clone() for x in self._latest]),
            reward=reward,
            valid=valid.clone(),
            first=first,
            terminated=terminated,
            truncated=truncated,
            acting=self._live.clone(),
            world_done=~self._live,
            info=self._columns(info, valid),
        )

    def _choose(self, leaf: Any, valid: Any, new: Any, old: Any) -> Any:
        if new.shape != old.shape:
            raise SimulatorError(f"{leaf.key} has shape {tuple(new.shape)}, not {tuple(old.shape)}")
        return self._torch.where(by_row(valid, new), cast(new, leaf.dtype), old)

    def _columns(self, info: Info, valid: Any) -> Info:
        """Copies, since some are the simulator's live tensors. What is not for each world is left out."""
        columns: Info = {}
        for name, x in info.items():
            if isinstance(x, Mapping):
                columns[name] = self._columns(dict(x), valid)
            elif self._torch.is_tensor(x) and x.shape[:1] == valid.shape:
                columns[name] = self._torch.where(by_row(valid, x), x, self._torch.zeros_like(x))
            else:
                continue
            columns[f"_{name}"] = valid.clone()
        return columns
