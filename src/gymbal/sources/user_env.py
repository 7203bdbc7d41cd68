"""A user's own Env, with its actions and results checked."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.base import BatchEnv, close_all
from gymbal.batch.layout import Leaf
from gymbal.batch.results import (
    REWARD,
    flag,
    flatten_observation,
    require_a_legal_action,
    require_array,
    stack,
    validate_info,
)
from gymbal.batch.steps import idle_step
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError, SnapshotError, UsageError
from gymbal.core.layers import Restore
from gymbal.core.restoring import identify_stack, prepare_layers, save_layers
from gymbal.core.snapshot import Snapshot
from gymbal.core.step import Step
from gymbal.core.world_state import WorldIndex, WorldState
from gymbal.sources._common.calls import guard
from gymbal.sources._common.rows import copy_worlds

_GYMBAL_ERRORS = UsageError, SimulatorError
"""A user's Env may raise gymbal's errors itself."""


class UserEnv(BatchEnv):
    """A user's Env of NumPy arrays. Its Steps are checked and copied, so it may reuse its arrays."""

    def __init__(self, env: Env) -> None:
        if env.spec.reward_space.shape != ():
            raise UsageError(
                f"gymbal.make takes one reward a row, but reward_space is {env.spec.reward_space}: "
                "reduce the reward to one number, and give its parts in info"
            )
        super().__init__(env.spec)
        self.env = env
        # Between two plain calls, the first Step must be copied.
        self._is_fused = (
            type(env.unwrapped).step_and_reset is not Env.step_and_reset or env._call_status.validates
        )
        self._world_of_row = np.arange(env.spec.rows) // len(env.spec.agents)

    @property
    def unwrapped(self) -> Env:
        return self.env.unwrapped

    def _reset(self, seeds: Seeds, where: Array, options: ResetOptions) -> Step:
        if not has_any(where) and seeds is None and options is None and (idle := self._idle_step()):
            return idle  # an engine makes such a call after a restore, and no wrapper may count it
        mask, options = _mask_or_none(where), copy_containers(options)
        step = guard(
            "reset", lambda: self.env.reset(seed=seeds, where=mask, options=options), passes=_GYMBAL_ERRORS
        )
        return self._copy(step)

    def _step(self, actions: list[Array], where: Array) -> Step:
        tree, mask = self.check_actions.layout.build(actions), _mask_or_none(where)
        return self._copy(guard("step", lambda: self.env.step(tree, where=mask), passes=_GYMBAL_ERRORS))

    def _step_and_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None] | None:
        if not self._is_fused:
            return None
        call = partial(self.env.step_and_reset, seed=seeds, options=copy_containers(options))
        pair = guard("step", call, self.check_actions.layout.build(actions), passes=_GYMBAL_ERRORS)
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise SimulatorError(f"step_and_reset returned {reprlib.repr(pair)}, not (step, start or None)")
        step = self._copy(pair[0])
        if not has_any(step.world_done):
            return step, None
        return step, self._copy(pair[1])

    def _render(self, world: int) -> Array:
        return guard("render", self.env.render, world, passes=_GYMBAL_ERRORS)

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        if method == "set_attr":
            return self._set(args, where)
        ask = partial(getattr(self.env, method), *copy_containers(args), where=_mask_or_none(where))
        return guard(method, lambda: copy_containers(ask()), passes=_GYMBAL_ERRORS) or []

    def _set_each(self, args: tuple[Any, ...], where: Array) -> list[Any]:
        return self._set(args, where, each=True)

    def _set(self, args: tuple[Any, ...], where: Array, **flags: bool) -> list[Any]:
        """Call `set_attr` with only the flags that are true, since an override may lack the others."""
        name, value, create = copy_containers(args)
        if create:
            flags["create"] = True
        ask = partial(self.env.set_attr, name, value, where=_mask_or_none(where), **flags)
        guard("set_attr", ask, passes=_GYMBAL_ERRORS)
        return []

    def _identify(self) -> tuple[str, dict[str, str]]:
        return identify_stack(self.env)

    def _get_state(self, episodes: bool) -> WorldState:
        """Each world's entry is the snapshot of the whole Env, which a file holds once."""
        count, saved = (
            self.spec.num_envs,
            guard("snapshot", save_layers, self.env, episodes, passes=_GYMBAL_ERRORS),
        )
        state = {"env": [saved.to_tree()] * count, "env.world": np.arange(count)}
        return state | {key: array.copy() for key, array in self._arrays(self._idle_step()).items()}

    def _prepare_state(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        prepares = [
            partial(guard, "restore", prepare_layers, self.env, saved, request, passes=_GYMBAL_ERRORS)
            for saved, request in _plan(state, where, seeds, episodes)
        ]
        writes = [prepare() for prepare in prepares]

        def write() -> None:
            idle = (
                None if has_all(where) else self._idle_step()
            ) or self._blank_step()  # a broken Env shows nothing
            for number, prepare in enumerate(prepares):  # each must keep what those before it have written
                guard("restore", prepare() if number else writes[0])
            copy_worlds(self._arrays(idle), state, where)
            self.env._call_status.latest.copy_all()
            self.env._keep(idle)

        return write

    def _idle_step(self) -> Step | None:
        """The Step of a call that moves no world, or None before the first reset."""
        latest = self.env._call_status.latest.step and self.env._latest_step()
        return latest and idle_step(self._copy(latest))

    def _blank_step(self) -> Step:
        """The Step of worlds that have never been reset."""
        rows = self.spec.rows
        valid, first, terminated, truncated, acting = np.zeros((5, rows), bool)
        return Step(
            observation=self.observations.build(self.observations.zeros(rows)),
            reward=np.zeros(rows, np.float32),
            valid=valid,
            first=first,
            terminated=terminated,
            truncated=truncated,
            acting=acting,
            world_done=np.ones(self.spec.num_envs, bool),
            legal=np.ones((rows, self.spec.action_size), bool) if self.spec.masked else None,
        )

    def _arrays(self, idle: Step | None) -> dict[str, Array]:
        """What lasts of a Step until its world moves, by its keys in a snapshot."""
        idle = idle or self._blank_step()
        arrays = {f"latest.{n}": x for n, x in enumerate(self.observations.flatten(idle.observation))}
        arrays |= {} if idle.legal is None else {"masks": idle.legal}
        return arrays | {"acting": idle.acting, "done": idle.world_done}

    def _close(self) -> None:
        close_all([(0, self.env.close)])

    def _copy(self, step: object) -> Step:
        if not isinstance(step, Step):
            raise SimulatorError(f"{type(self.env).__name__} returned {type(step).__name__}, not a Step")
        rows, leaves = self._world_of_row, self.observations.leaves
        arrays = flatten_observation(self.observations, step.observation)
        names = ("valid", "first", "terminated", "truncated", "acting", "crashed")
        flags: dict[str, Any] = {name: _validate(flag(name), getattr(step, name), rows) for name in names}
        legal = None
        if self.spec.masked:
            legal = _validate(flag("legal", self.spec.action_size), step.legal, rows)
            require_a_legal_action(
                self.spec.action_space, legal[flags["acting"]], rows[flags["acting"]], "legal"
            )
        elif step.legal is not None:
            raise SimulatorError("the Step has `legal`, but the spec does not say masked=True")
        return Step(
            observation=self.observations.build(
                [_validate(leaf, x, rows) for leaf, x in zip(leaves, arrays, strict=True)]
            ),
            reward=_validate(REWARD, step.reward, rows),
            raw_reward=_validate(replace(REWARD, key="raw_reward"), step.raw_reward, rows),
            world_done=_validate(flag("world_done"), step.world_done, np.arange(self.spec.num_envs)),
            legal=legal,
            info=validate_info("info", step.info, self.spec.rows),
            **flags,
        )


def _plan(state: WorldState, where: Array, seeds: Seeds, episodes: bool) -> list[tuple[Snapshot, Restore]]:
    """Each saved Env that worlds come from, with its restore."""
    worlds_by_source: dict[int, list[int]] = {}
    trees = state.get("env") or [None] * len(where)
    for world in np.flatnonzero(where).tolist():
        if trees[world] is None:
            raise SnapshotError("the saved world is of another kind of simulator")
        worlds_by_source.setdefault(id(trees[world]), []).append(world)
    plan = []
    for worlds in worlds_by_source.values():
        saved, chosen = Snapshot.from_tree(trees[worlds[0]]), np.zeros_like(where)
        chosen[worlds] = True
        places = np.where(chosen, state["env.world"], 0)
        is_whole = has_all(chosen) and places.tolist() == list(range(saved.num_envs))
        own_seeds = seeds and [seed if is_own else None for seed, is_own in zip(seeds, chosen, strict=True)]
        index = None if is_whole and "batch.is_branch" not in state else WorldIndex(places, saved.num_envs)
        plan.append((saved, Restore(index, chosen, own_seeds, episodes, is_whole and index is not None)))
    return plan


def _validate(leaf: Leaf, array: Any, worlds: Array) -> Array:
    """A checked copy of one field of a Step."""
    shape = require_array(leaf.key, array).shape
    if shape[:1] != worlds.shape:
        raise SimulatorError(f"{leaf.key} has shape {shape}, not {(len(worlds), *leaf.shape)}")
    return stack(leaf, array, worlds)


def _mask_or_none(where: Array) -> Array | None:
    return None if where.all() else where
