"""Episode statistics."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gymbal.core.arguments import Seed
from gymbal.core.env import Env, Wrapper
from gymbal.core.errors import UsageError
from gymbal.core.masks import has_all, has_any
from gymbal.core.records import Array, Info, Nest, Step, Transition

_NAMES = ("return", "length", "success_once", "success_at_end")
_RETURN, _LENGTH, _ONCE, _AT_END = range(4)


class Monitor(Wrapper):
    """Counts each row's episodes, on `raw_reward`. An abandoned episode is not counted.

    Success is info's `success_key`, by default `success` or `is_success`. It is NaN until the simulator
    first reports it. From then on, a step without it, or with NaN, counts as no success.

    >>> import gymbal
    >>> with Monitor(gymbal.make("MountainCar-v0", 2)) as env:
    ...     step = env.reset(seed=0)
    ...     while not step.world_done.all():
    ...         step = env.step([1, 1])
    >>> env.last["return"].tolist(), env.summary()["episodes"]
    ([-200.0, -200.0], 2)
    """

    def __init__(self, env: Env, success_key: str | None = None) -> None:
        super().__init__(env)
        if not isinstance(success_key, str | None):
            raise UsageError(f"success_key must be the name of one entry of info, not {success_key!r}")
        self._keys = ("success", "is_success") if success_key is None else (success_key,)
        self._knows_success = False
        self._open = np.zeros((len(_NAMES), env.spec.rows))
        self._last = np.full_like(self._open, np.nan)
        self._sums = np.zeros(len(_NAMES))
        self._episodes = 0

    @property
    def last(self) -> dict[str, Array]:
        """Each row's latest finished episode, NaN before one: `return`, `length` (in actions),
        `success_once` and `success_at_end`."""
        last = self._last.copy()
        if not self._knows_success:
            last[_ONCE:] = np.nan
        return dict(zip(_NAMES, last, strict=True))

    def summary(self) -> dict[str, float]:
        """`episodes`, and over all of them `return_mean`, `length_mean`, `success_once_mean` and
        `success_at_end_mean`."""
        means = self._sums / (self._episodes or np.nan)
        if not self._knows_success:
            means[_ONCE:] = np.nan
        named = {f"{name}_mean": mean for name, mean in zip(_NAMES, means.tolist(), strict=True)}
        return {"episodes": self._episodes, **named}

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        return self._watch(self.env.reset(seed=seed, where=where, options=options))

    def step(self, actions: Nest, *, where: ArrayLike | None = None) -> Step:
        return self._watch(self.env.step(actions, where=where))

    def _step_and_restart(self, actions: Nest) -> Transition | None:
        now = self.env._step_and_restart(actions)
        if now is not None:
            self._open[_RETURN] += now.raw_reward
            self._open[_LENGTH] += 1
            self._note_success(now.info, now.valid)
            if len(ended := now.first.nonzero()[0]):
                self._finish(ended)
                self._open[:, ended] = 0
                self._note_success(now.reset_info, now.first)
        return now

    def _watch(self, step: Step) -> Step:
        returns, lengths = self._open[_RETURN], self._open[_LENGTH]
        if has_any(step.first):
            lengths += step.valid
            self._open[:, step.first.nonzero()[0]] = 0
        else:
            lengths += 1.0 if has_all(step.valid) else step.valid
        returns += step.raw_reward
        if step.info or self._knows_success:
            self._note_success(step.info, step.valid)
        if has_any(step.terminated) or has_any(step.truncated):
            self._finish((step.terminated | step.truncated).nonzero()[0])
        return step

    def _note_success(self, info: Info, valid: Array) -> None:
        if not (info or self._knows_success):
            return
        success = np.zeros(len(valid), bool)
        for key in self._keys:
            if key in info:
                if isinstance(info[key], Mapping) or np.size(info[key]) != len(valid):
                    raise UsageError(
                        f"info[{key!r}] is not one flag for each row: choose another success_key"
                    )
                flags = np.asarray(info[key]).ravel()
                is_known = flags == flags  # NaN is no success
                success |= flags.astype(bool) & is_known & info.get(f"_{key}", True) & valid
                self._knows_success = True
        np.copyto(self._open[_AT_END], success, where=valid)
        np.copyto(self._open[_ONCE], 1, where=success)

    def _finish(self, rows: Array) -> None:
        self._last[:, rows] = finished = self._open[:, rows]
        self._sums += finished.sum(axis=1)
        self._episodes += len(rows)
