"""Scaling that is learned: `RunningNormalize` and `NormalizeReward`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gymbal.arrays.backend import Tensor, to_host
from gymbal.arrays.coefficients import FLOAT32, FLOAT64, LEAST_COUNT, Running
from gymbal.arrays.portable import PORTABLE
from gymbal.core.errors import UsageError
from gymbal.stats.moments import merge
from gymbal.transforms.base import Keys, Transform
from gymbal.transforms.context import Context
from gymbal.transforms.numbers import DtypeRestorer, check_real
from gymbal.transforms.spaces import Spaces, box


class Learned(Transform):
    _learns = True

    def __init__(self, keys: Keys, clip: float | None) -> None:
        super().__init__(keys)
        self._limit = math.inf if clip is None else check_real("clip", clip, 1e-30, math.inf)
        self.inverse_kind = "exact" if math.isinf(self._limit) else "lossy"
        self._running: dict[str, Running] = {}
        self._raws: dict[str, DtypeRestorer] = {}

    @property
    def stats(self) -> dict[str, dict[str, Any]]:
        """A copy of what it has learned: `{key: {"count", "mean", "var", "std"}}`, in float64."""
        stats = {}
        for key, running in self._running.items():
            count, mean, squares = to_host(running.table)
            var = (squares / np.maximum(count, LEAST_COUNT)).reshape(running.shape)
            stats[key] = {
                "count": count[0],
                "mean": mean.reshape(running.shape),
                "var": var,
                "std": np.sqrt(var),
            }
        return stats

    def _decode(self, y: Tensor, key: str, call: Context) -> Tensor:
        running, raw = self._running[key], self._raws[key]
        if not running.has_learned:
            raise self._never_learned(key)
        return raw(PORTABLE.unstandardize(y, running, raw.dtype), key)

    def _prepare(self, key: str, call: Context, is_forward: bool) -> Callable[[Tensor], Tensor]:
        if not is_forward:
            return super()._prepare(key, call, is_forward)
        standardize = self._prepare_standardize(key, call)
        return lambda x: standardize(x, call.learns, None)

    def _prepare_standardize(self, key: str, call: Context) -> Callable[[Tensor, bool, Any], Tensor]:
        like = call.example(self._bound[key])
        return call.body(like).prepare_standardize(like, self._running[key])

    def _never_learned(self, key: str) -> UsageError:
        return UsageError(
            f"{self!r} has never learned from a finite {key}: "
            "call pipeline.update(batch), or train under Transformed(env, pipeline, learn=True)"
        )

    def _absorb(self, other: Learned) -> None:
        for key, running in self._running.items():
            running.replace(merge(np.array([to_host(running.table), to_host(other._running[key].table)])))

    def _state(self) -> Any:
        return {key: to_host(running.table) for key, running in self._running.items()}

    def _restore(self, state: Any) -> None:
        for key, running in self._running.items():
            table = np.array(state[key], FLOAT64)
            if table.shape != running.table.shape or not np.isfinite(table).all() or (table[::2] < 0).any():
                raise UsageError(f"the moments of {key} are negative, not finite, or of the wrong shape")
            running.replace(table)


class RunningNormalize(Learned):
    """`(x - mean) / sqrt(variance + 1e-8)` as float32, within `clip` (None for no limit).

    The moments are float64, have no prior, and come from the rows that are valid and finite.
    """

    needs_space = True

    def __init__(self, keys: Keys, clip: float | None = 10.0) -> None:
        super().__init__(keys, clip)

    def space(self, space: Any, key: str) -> Any:
        self._running = {key: Running(space.shape, self._limit, is_centred=True)} | self._running
        self._raws = self._raws | {key: DtypeRestorer(space.dtype, space)}
        return box(-self._limit, self._limit, space.shape, FLOAT32)

    def _encode(self, x: Tensor, key: str, call: Context) -> Tensor:
        running = self._running[key]
        y = call.body(x).standardize(x, running, call.learns, call.valid)
        # `update` shows no output, so it may begin with rows that are not finite.
        if not running.has_learned and math.prod(x.shape) and not (call.learns and call.rows is None):
            raise self._never_learned(key)
        return y

    def _prepare_last(self, key: str, call: Context) -> Callable[[Tensor], Tensor]:
        """A large batch is bound by its passes through memory, so both copies are written in one."""
        standardize, memory = self._prepare_standardize(key, call), call.memory or {}
        return lambda x: standardize(x, call.learns, memory[key])


class NormalizeReward(Learned):
    """Divides `reward` by the running standard deviation of the discounted return, within `clip`.

    Each episode's return starts from 0. A first step without reward does not count toward the moments,
    and rewards pass unchanged until the returns vary.
    """

    def __init__(self, gamma: float = 0.99, clip: float | None = 10.0) -> None:
        super().__init__("reward", clip)
        self._gamma = check_real("gamma", gamma, 0, 1)
        self._running = {"reward": Running((), self._limit, is_centred=False)}
        self._raws = {"reward": DtypeRestorer(FLOAT32)}

    def _reads(self, spaces: Spaces) -> Spaces:
        return {"reward": spaces.get("reward", box(-np.inf, np.inf, (), FLOAT32))}

    def space(self, space: Any, key: str) -> Any:
        if space.shape != ():
            raise UsageError(f"NormalizeReward takes one number for each row, not {space}")
        return box(-np.inf, np.inf, (), FLOAT32)  # a reward that passes unchanged is not clipped

    def _encode(self, x: Tensor, key: str, call: Context) -> Tensor:
        running, body = self._running[key], call.body(x)
        if not call.is_training:
            if not running.has_learned:
                raise self._never_learned(key)
            return body.standardize(x, running, False, None)
        if call.memory is None:
            raise UsageError(
                "NormalizeReward learns from rewards in their order: use update(sample, episode=True)"
            )
        y, returns = body.standardize_rewards(
            x, running, call.learns, call.valid, call.recall(self), call.first, self._gamma
        )
        call.remember(self, returns)
        return y

    def _prepare(self, key: str, call: Context, is_forward: bool) -> Callable[[Tensor], Tensor]:
        if not (is_forward and call.is_training):
            return super()._prepare(key, call, is_forward)
        running, body = self._running[key], call.body(call.example(self._bound[key]))
        gamma, memory = self._gamma, call.memory or {}

        def scale(x: Tensor) -> Tensor:
            y, memory[self] = body.standardize_rewards(
                x, running, call.learns, None, memory[self], None, gamma
            )
            return y

        return scale
