"""`EpisodeStats`: the returns, lengths and successes of each row's episodes, in any array library."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from gymbal.arrays.backend import Array, Tensor, detach, has_float64, jit_on_jax, namespace, to_host
from gymbal.arrays.convert import to_device
from gymbal.arrays.info import Info
from gymbal.arrays.masks import false_like
from gymbal.arrays.portable import two_sum
from gymbal.arrays.tracing import is_tracer
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Step
from gymbal.wrappers.folding import TRUE_EARLIER, true_rows
from gymbal.wrappers.teams import MEASURES, summarise

_STEPS_BEFORE_COMPILING = 10_000
"""Importing Numba takes about as long as it saves in so many steps."""
_UNKNOWN = np.zeros((2, 0), bool)
"""The successes of a simulator that has not reported any."""


class EpisodeStats:
    """The counts behind `Monitor` and `evaluate`. They never wait for a device.

    The arrays are `[rows, MEASURES]`, in float64 if the device has it. Totals are kept by row too, so that
    the compiled and the portable count give the very same numbers.
    """

    def __init__(self, spec: Spec, success_key: str | None) -> None:
        if not isinstance(success_key, str | None):
            raise UsageError(f"success_key must be the name of one entry of info, not {success_key!r}")
        self._keys = ("success", "is_success") if success_key is None else (success_key,)
        self._agents, self._is_numpy, self._steps = len(spec.agents), spec.device is None, 0
        is_double = spec.device is None or has_float64(spec.device)

        def table(columns: int, value: float, order: Literal["C", "F"] = "C") -> Tensor:
            array = np.full((spec.rows, columns), value, np.float64 if is_double else np.float32, order)
            return array if spec.device is None else to_device(array, spec.device)

        self.row_state = {"open": table(len(MEASURES), 0, "F"), "last": table(len(MEASURES), np.nan)}
        """The episode under way, and the latest finished one."""
        self.totals = table(len(MEASURES) + 2, 0)
        """The sums over the finished episodes, their number, and the number of crashed ones."""
        self.rounding = None if is_double else table(len(MEASURES) + 2, 0)
        """What float32 has lost of the totals, which would else stop growing in a long run."""
        self.knows_success = False
        self._kernel: Callable[..., bool] | None = None

    def count(self, step: Step) -> None:
        success = (
            self._read_success(step.info, step.valid) if step.info or self.knows_success is True else _UNKNOWN
        )
        if self._kernel is None:
            self._steps += self._is_numpy
            if not (self._is_numpy and ("numba" in sys.modules or self._steps > _STEPS_BEFORE_COMPILING)):
                self._count_portably(step, success)
                return
            from gymbal.wrappers.episode_kernel import count_episodes

            self._kernel = count_episodes
        state = self.row_state
        if not self._kernel(
            state["open"],
            state["last"],
            self.totals,
            step.raw_reward,
            step.valid,
            step.first,
            step.terminated,
            step.truncated,
            step.crashed,
            success,
        ):
            raise UsageError(f"a Step's reward and flags need one entry for each of {len(self.totals)} rows")

    def by_agent(self) -> Array:
        """The `totals` of all worlds, as `[agents, MEASURES + 2]` on the host."""
        totals = to_host(self.totals).astype(float) + (0 if self.rounding is None else to_host(self.rounding))
        return np.asarray(totals.reshape(-1, self._agents, len(MEASURES) + 2).sum(axis=0))

    def summaries(self, groups: tuple[str, ...], totals: Array) -> dict[str, dict[str, float]]:
        """The means of each group of agents, from totals as `by_agent` gives. `groups` names each agent's."""
        *sums, episodes, crashes = totals.T
        if not self.knows_success:
            sums[2:] = np.full((2, self._agents), np.nan)
        return summarise(groups, episodes, np.array(sums), crashes)

    def gymbal_get_state(self) -> dict[str, Any]:
        return {"totals": self.totals, "rounding": self.rounding, "knows_success": self.knows_success}

    def gymbal_set_state(self, state: dict[str, Any]) -> None:
        self.totals, self.rounding, known = state["totals"], state.get("rounding"), state["knows_success"]
        self.knows_success = known if is_tracer(known) else bool(known)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_kernel": None}

    def _count_portably(self, step: Step, success: Tensor) -> None:
        state, ends = self.row_state, step.terminated | step.truncated
        events = detach(step.raw_reward), step.valid, step.first, ends, step.crashed
        state["open"], state["last"], self.totals, self.rounding = _counted(
            self.totals,
            self.rounding,
            state["open"],
            state["last"],
            events,
            None if success is _UNKNOWN else success,
        )

    def _read_success(self, info: Info, valid: Tensor) -> Tensor:
        """`[2, rows]` bool: a success at any time within this step, and one at its end."""
        if self.knows_success is not True and info.keys().isdisjoint(self._keys):
            return _UNKNOWN
        at_end = once = false_like(valid)
        earlier = info.get(TRUE_EARLIER)
        for key in self._keys:
            if key in info:
                if (flags := true_rows(info, key, valid)) is None:
                    raise UsageError(
                        f"info[{key!r}] is not one flag for each row: choose another success_key"
                    )
                once, self.knows_success = once | flags, True
                if isinstance(earlier, Mapping) and key in earlier:
                    once, flags = once | earlier[key], flags & ~earlier[key]
                at_end = at_end | flags
        return np.array([once, at_end]) if self._is_numpy else namespace(valid).stack([once, at_end])


@jit_on_jax
def _counted(
    totals: Tensor,
    rounding: Tensor | None,
    episode: Tensor,
    last: Tensor,
    events: tuple[Tensor, ...],
    success: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The episode under way, the last one, the totals and their rounding errors, after one more step."""
    xp, (reward, valid, first, ends, crashed) = namespace(totals), events
    so_far = xp.where(first[:, None], 0.0, episode)
    once, at_end = (false_like(valid),) * 2 if success is None else success
    columns = [
        so_far[:, 0] + reward,
        so_far[:, 1] + (valid & ~first),
        xp.where(once, 1.0, so_far[:, 2]),
        xp.where(valid, xp.astype(at_end, so_far.dtype), so_far[:, 3]),
    ]
    episode, ended = xp.stack(columns).T, ends & ~crashed
    counts = xp.astype(xp.stack([ended, crashed], axis=1), so_far.dtype)
    added = xp.concat([xp.where(ended[:, None], episode, 0.0), counts], axis=1)
    if rounding is None:
        totals = totals + added
    else:
        totals, rounding = two_sum(totals, added + rounding)
        rounding = xp.where(xp.isfinite(totals), rounding, 0.0)
    return episode, xp.where(ended[:, None], episode, last), totals, rounding
