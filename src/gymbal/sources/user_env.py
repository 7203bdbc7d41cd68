"""A user's own Env, with its actions and results checked."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.masks import has_all, has_any
from gymbal.batch.base import BatchEnv, close_all
from gymbal.batch.layout import Leaf
from gymbal.batch.results import (
    REWARD,
    flag,
    idle_step,
    require_a_legal_action,
    require_no_extra_parts,
    stack,
)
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

_OURS = UsageError, SimulatorError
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
        if not has_any(where) and seeds is None and options is None and (shown := self._shown()):
            return shown  # an engine asks so after a restore, and no hook may count that
        mask, options = _mask_or_none(where), copy_containers(options)
        step = guard("reset", lambda: self.env.reset(seed=seeds, where=mask, options=options), passes=_OURS)
        return self._copy(step)

    def _step(self, actions: list[Array], where: Array) -> Step:
        nest, mask = self.check_actions.layout.build(actions), _mask_or_none(where)
        return self._copy(guard("step", lambda: self.env.step(nest, where=mask), passes=_OURS))

    def _step_and_reset(
        self, actions: list[Array], seeds: Seeds, options: ResetOptions
    ) -> tuple[Step, Step | None] | None:
        if not self._is_fused:
            return None
        call = partial(self.env.step_and_reset, seed=seeds, options=copy_containers(options))
        pair = guard("step", call, self.check_actions.layout.build(actions), passes=_OURS)
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise SimulatorError(f"step_and_reset returned {reprlib.repr(pair)}, not (step, start or None)")
        step = self._copy(pair[0])
        if not has_any(step.world_done):
            return step, None
        return step, self._copy(pair[1])

    def _render(self, world: int) -> Array:
        return guard("render", self.env.render, world, passes=_OURS)

    def _rpc(self, method: str, args: tuple[Any, ...], where: Array) -> list[Any]:
        ask, mask = getattr(self.env, method), _mask_or_none(where)
        if method == "set_attr":
            ask, args = partial(ask, create=True) if args[2] else ask, args[:2]
        return (
            guard(method, lambda: copy_containers(ask(*copy_containers(args), where=mask)), passes=_OURS)
            or []
        )

    def _set_each(self, args: tuple[Any, ...], where: Array) -> list[Any]:
        name, values, create = copy_containers(args)
        ask = partial(self.env.set_attr, create=True) if create else self.env.set_attr
        guard("set_attr", partial(ask, name, values, where=_mask_or_none(where), each=True), passes=_OURS)
        return []

    def _identify(self) -> tuple[str, dict[str, str]]:
        return identify_stack(self.env)

    def _get_state(self, episodes: bool) -> WorldState:
        """Each world's entry is the snapshot of the whole Env, which a file holds once."""
        count, saved = self.spec.num_envs, guard("snapshot", save_layers, self.env, episodes, passes=_OURS)
        state = {"env": [saved.to_tree()] * count, "env.world": np.arange(count)}
        return state | {key: array.copy() for key, array in self._arrays(self._shown()).items()}

    def _prepare_state(
        self, state: WorldState, where: Array, seeds: Seeds, episodes: bool
    ) -> Callable[[], None]:
        prepares = [
            partial(guard, "restore", prepare_layers, self.env, saved, request, passes=_OURS)
            for saved, request in _plan(state, where, seeds, episodes)
        ]
        writes = [prepare() for prepare in prepares]

        def write() -> None:
            shown = (None if has_all(where) else self._shown()) or self._blank()  # a broken Env shows nothing
            for number, prepare in enumerate(prepares):  # each must keep what those before it have written
                guard("restore", prepare() if number else writes[0])
            copy_worlds(self._arrays(shown), state, where)
            self.env._call_status.latest.copy_all()
            self.env._keep(shown)

        return write

    def _shown(self) -> Step | None:
        """The Step of a call that moves no world, or None before the first reset."""
        latest = self.env._call_status.latest.step and self.env._latest_step()
        return latest and idle_step(self._copy(latest))

    def _blank(self) -> Step:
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

    def _arrays(self, shown: Step | None) -> dict[str, Array]:
        """What lasts of a Step until its world moves, by its keys in a snapshot."""
        shown = shown or self._blank()
        arrays = {f"latest.{n}": x for n, x in enumerate(self.observations.flatten(shown.observation))}
        arrays |= {} if shown.legal is None else {"masks": shown.legal}
        return arrays | {"acting": shown.acting, "done": shown.world_done}

    def _close(self) -> None:
        close_all([(0, self.env.close)])

    def _copy(self, step: object) -> Step:
        if not isinstance(step, Step):
            raise SimulatorError(f"{type(self.env).__name__} returned {type(step).__name__}, not a Step")
        rows = self._world_of_row
        try:
            seen = zip(self.observations.leaves, self.observations.flatten(step.observation), strict=True)
        except LookupError as error:
            raise SimulatorError(str(error)) from None
        require_no_extra_parts(self.observations, step.observation)
        names = ("valid", "first", "terminated", "truncated", "acting", "crashed")
        flags: dict[str, Any] = {name: _take(flag(name), getattr(step, name), rows) for name in names}
        legal = None
        if self.spec.masked:
            legal = _take(flag("legal", self.spec.action_size), step.legal, rows)
            require_a_legal_action(
                self.spec.action_space, legal[flags["acting"]], rows[flags["acting"]], "legal"
            )
        elif step.legal is not None:
            raise SimulatorError("the Step has `legal`, but the spec does not say masked=True")
        return Step(
            observation=self.observations.build([_take(leaf, array, rows) for leaf, array in seen]),
            reward=_take(REWARD, step.reward, rows),
            raw_reward=_take(replace(REWARD, key="raw_reward"), step.raw_reward, rows),
            world_done=_take(flag("world_done"), step.world_done, np.arange(self.spec.num_envs)),
            legal=legal,
            info=take_info("info", step.info, self.spec.rows),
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


def _take(leaf: Leaf, array: Any, worlds: Array) -> Array:
    shape = _as_array(leaf.key, array).shape
    if shape[:1] != worlds.shape:
        raise SimulatorError(f"{leaf.key} has shape {shape}, not {(len(worlds), *leaf.shape)}")
    return stack(leaf, array, worlds)


def take_info(key: str, info: Any, rows: int) -> Info:
    if not isinstance(info, Mapping):
        raise SimulatorError(f"{key} is {reprlib.repr(info)}, not a dict")
    taken: Info = {}
    masks = {f"_{name}" for name in info}
    for name, column in info.items():
        place = f"{key}[{name!r}]"
        if isinstance(column, Mapping) and name not in masks:
            taken[name] = take_info(place, column, rows)
            continue
        array = _as_array(place, column)
        if array.shape[:1] != (rows,):
            raise SimulatorError(f"{place} has shape {array.shape}, not an entry for each of {rows} rows")
        if name in masks and (array.dtype != bool or array.ndim != 1):
            raise SimulatorError(f"{place} is a presence mask, so it must be one bool for each row")
        taken[name] = copy_containers(array)
    return taken


def _as_array(key: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SimulatorError(f"{key} is not an array: {error}") from error


def _mask_or_none(where: Array) -> Array | None:
    return None if where.all() else where
