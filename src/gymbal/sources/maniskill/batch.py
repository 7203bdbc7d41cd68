"""Many worlds in one ManiSkill simulator, on its device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array, by_row, cast
from gymbal.arrays.convert import to_device, to_numpy
from gymbal.arrays.info import Info
from gymbal.arrays.tree import Tree, map_tree
from gymbal.batch.layout import Layout
from gymbal.batch.results import picture
from gymbal.core.arguments import ResetOptions, Seed, check_where, world_seeds
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError, UsageError, import_extra
from gymbal.core.step import Step
from gymbal.sources._common.adapter import Adapter
from gymbal.sources._common.attributes import answer
from gymbal.sources._common.seeding import fit_seed
from gymbal.sources.maniskill.facts import describe, frames, refuse_env_idx


class ManiSkillBatch(Env):
    """An Env over ManiSkill's batch. All worlds always move, so a finished or left-out one idles unseen."""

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
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: ResetOptions = None
    ) -> Step:
        assert not isinstance(options, list)  # it does not set `takes_options_list`
        refuse_env_idx(options)
        torch, device = self._torch, self.spec.device
        chosen, given = check_where(where, self.spec.num_envs), world_seeds(seed, self.spec.num_envs) or []
        has_seed = any(each is not None and on for each, on in zip(given, chosen, strict=False))
        seeds: Any = given if has_seed else None
        if seeds and (None in seeds or not chosen.all()):
            raise UsageError("ManiSkill seeds all of its worlds at once: give each a seed, in a reset of all")
        restarts_all = chosen.all() or (chosen.any() and self._must_restart_all(chosen, options))
        if seeds:
            self._generator, seeds = np.random.default_rng(seeds), list(map(fit_seed, seeds))
        elif restarts_all and not self._is_seeded:  # every simulator starts from the same seeds
            seeds = self._generator.integers(2**31, size=len(chosen)).tolist()
        self._is_seeded |= bool(seeds)
        first, none = to_device(chosen, device), torch.zeros_like(self._live)
        observation, info = self._layout.build(self._latest), {}
        if chosen.any():
            partly = {} if restarts_all else {"env_idx": to_device(np.flatnonzero(chosen), device)}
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
        sent = map_tree(lambda x: torch.where(by_row(valid, x), x, torch.zeros_like(x)), actions)
        observation, reward, terminated, truncated, info = self.env.step(sent)
        terminated, truncated = valid & terminated & (not self._ignores_terminations), valid & truncated
        self._live = valid & ~(terminated | truncated)
        reward = torch.where(valid, reward, 0).float()
        return self._report(valid, observation, info, reward, torch.zeros_like(valid), terminated, truncated)

    def render(self, world: int = 0) -> Array:
        pictures = frames(self.env)
        return picture(pictures[min(world, len(pictures) - 1)], world)  # one scene may show all worlds

    def get_attr(self, name: str, *, where: ArrayLike | None = None) -> list[Any]:
        return self._answer("get_attr", (name,), check_where(where, self.spec.num_envs).any())

    def set_attr(
        self,
        name: str,
        value: Any,
        *,
        where: ArrayLike | None = None,
        create: bool = False,
        each: bool = False,
    ) -> None:
        if not check_where(where, self.spec.num_envs).all() or (each and len(value) > 1):
            raise UsageError(f"ManiSkill's worlds share {name!r}: set it for all of them")
        self._answer("set_attr", (name, value[0] if each else value, create), True)

    def close(self) -> None:
        self.env.close()

    def _answer(self, method: str, args: tuple[Any, ...], is_chosen: bool | np.bool_) -> list[Any]:
        return answer(method, args, [Adapter(self.env, self.spec)], np.array([is_chosen]))

    def _must_restart_all(self, chosen: Array, options: dict[str, Any] | None) -> bool:
        """Whether this reset reconfigures the one scene of all worlds. Those not chosen must be done."""
        base = self.env.unwrapped
        is_due = base.reconfiguration_freq != 0 and base._reconfig_counter == 0
        if not (is_due or (options or {}).get("reconfigure")):
            return False
        if (running := to_numpy(self._live) & ~chosen).any():
            raise UsageError(
                f"this reset reconfigures all of ManiSkill's worlds, but world {running.argmax()} is in an "
                "episode: use ignore_terminations=True, so that all end together, or reconfiguration_freq=0"
            )
        return True

    def _report(
        self,
        valid: Any,
        observation: Tree,
        info: Info,
        reward: Any,
        first: Any,
        terminated: Any,
        truncated: Any,
    ) -> Step:
        leaves = zip(self._layout.leaves, self._layout.flatten(observation), self._latest, strict=True)
        self._latest = [self._choose(leaf, valid, new, old) for leaf, new, old in leaves]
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
        """Copies of the entries of info that are by world. Some are the simulator's live tensors."""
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
