"""Scaling that is learned: `RunningNormalize` and `NormalizeReward`."""

from __future__ import annotations

import math
from typing import Any, Self

from numpy import ndarray

from gymbal.arrays.backend import Tensor, cast, is_numpy
from gymbal.arrays.coefficients import FLOAT32
from gymbal.arrays.masks import has_all
from gymbal.arrays.portable import ArrayFunction
from gymbal.core.errors import UsageError
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.context import Context
from gymbal.transforms.moments import Moments
from gymbal.transforms.numbers import DtypeRestorer, check_real
from gymbal.transforms.rows import is_all_zero
from gymbal.transforms.spaces import ANY_REWARD, Space, box

_LEDGERS = ""
"""The entry of a state that has each key's ledger. No key has this name, and the first release skips it."""


class Learned(Transform):
    """A transform with running moments for each key."""

    learns = True

    def __init__(self, keys: Keys, clip: float | None) -> None:
        super().__init__(keys)
        self._limit = math.inf if clip is None else check_real("clip", clip, 1e-30)
        self.inverse_kind = "exact" if math.isinf(self._limit) else "lossy"
        self._moments: dict[str, Moments] = {}
        self._restorers: dict[str, DtypeRestorer] = {}

    @property
    def stats(self) -> dict[str, dict[str, Any]]:
        """A copy of what it has learned: `{key: {"count", "mean", "var", "std"}}`, in float64."""
        return {key: moments.stats for key, moments in self._moments.items()}

    def prepare_inverse(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        moments, restore = self._moments[key], self._restorers[key]
        return lambda y: restore(moments.unstandardize(y, restore.dtype), key)

    def get_state(self) -> dict[str, Any]:
        ledgers = {key: moments.get_state() for key, moments in self._moments.items()}
        return {key: ledger.pop("table") for key, ledger in ledgers.items()} | {_LEDGERS: ledgers}

    def set_state(self, state: dict[str, Any]) -> None:
        for key, moments in self._moments.items():
            moments.set_state({"table": state[key]} | state.get(_LEDGERS, {}).get(key, {}))

    def merge_state(self, other: Self) -> None:
        for key, moments in other._moments.items():
            self._moments[key].merge(moments)


class RunningNormalize(Learned):
    """`(x - mean) / sqrt(variance + 1e-8)` as float32, within `clip` (None for no limit).

    The moments are float64, have no prior, and come from the rows that are valid and finite.
    """

    needs_space = True

    def __init__(self, keys: Keys, clip: float | None = 10.0) -> None:
        super().__init__(keys, clip)

    def space(self, space: Space, key: str) -> Space:
        self._moments = {key: Moments(space.shape, self._limit)} | self._moments
        self._restorers = self._restorers | {key: DtypeRestorer(space.dtype, space)}
        return box(-self._limit, self._limit, space.shape, FLOAT32)

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        return self._moments[key].prepare(like, key, context)


class NormalizeReward(Learned):
    """Divides `reward` by the running standard deviation of the discounted return, within `clip`.

    Each episode's return starts from 0. A first step without reward does not count toward the moments,
    and rewards pass unchanged until the returns vary.
    """

    def __init__(self, gamma: float = 0.99, clip: float | None = 10.0) -> None:
        super().__init__("reward", clip)
        self._gamma = check_real("gamma", gamma, 0, 1)
        self._moments = {"reward": Moments((), self._limit, centre=False)}
        self._restorers = {"reward": DtypeRestorer(FLOAT32)}

    def space(self, space: Space, key: str) -> Space:
        if space.shape != ():
            raise UsageError(f"NormalizeReward takes one number for each row, not {space}")
        return ANY_REWARD  # a reward that passes unchanged is not clipped

    def prepare(self, like: Tensor, key: str, context: Context) -> ArrayFunction:
        moments, gamma = self._moments[key], self._gamma
        if not context.is_training:
            moments.require_learned()
            return moments.prepare(like, key, context)
        standardize = context.primitives(like).standardize_rewards

        def apply(reward: Tensor) -> Tensor:
            first = context.first
            if type(first) is ndarray and has_all(first) and is_numpy(reward) and is_all_zero(reward):
                return cast(reward, FLOAT32)  # a reset, whose returns start from 0 anyway
            before = context.peek("return")
            y, returns = standardize(reward, moments, context.learns, context.valid, before, first, gamma)
            context.remember("return", returns)
            return y

        return apply
