"""A user's own Env, with its actions and results checked."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.arrays.masks import has_any
from gymbal.batch.base import BatchEnv, close_all
from gymbal.batch.layout import Leaf
from gymbal.batch.results import REWARD, flag, require_a_legal_action, require_no_extra_parts, stack
from gymbal.core.arguments import ResetOptions, Seeds
from gymbal.core.env import Env
from gymbal.core.errors import SimulatorError, UsageError
from gymbal.core.step import Step
from gymbal.sources._common.calls import guard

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

    def _reset(self, seeds: Seeds, where: Array, options: dict[str, Any] | None) -> Step:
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
