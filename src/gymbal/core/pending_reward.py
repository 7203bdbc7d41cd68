"""`PendingReward`: the rule that a first step's reward joins the next step."""

from __future__ import annotations

import numpy as np

from gymbal.arrays.backend import Array, Tensor, namespace
from gymbal.core.step import Step


class PendingReward:
    """The rewards of first steps, held for each row until its next valid step.

    A learner credits a reward to an action, and no action has come before a first step. Give `settle` every
    Step, those of resets too. It never waits for a device.
    """

    def __init__(self, rows: int) -> None:
        self.row_state: dict[str, Tensor] = {}
        """`reward` and `raw_reward`, each `[rows]`. It is empty while no NumPy row is owed anything."""
        self._zeros = bytes(4 * rows)

    def settle(self, step: Step) -> tuple[Tensor, Tensor]:
        """The step's `reward` and `raw_reward`: 0 on a first step, whose own is added to the row's next."""
        reward, raw_reward, first = step.reward, step.raw_reward, step.first
        is_numpy = type(first) is np.ndarray
        is_clear = is_numpy and not self.row_state
        if is_clear and (
            1 not in first.tobytes()
            or (
                self._is_unpaid(reward, first)
                and (raw_reward is reward or self._is_unpaid(raw_reward, first))
            )
        ):
            return reward, raw_reward
        xp, settled, pending = namespace(reward), [], {}
        closes, zero = step.valid & ~first, xp.zeros_like(reward)
        for name, earned in (("reward", reward), ("raw_reward", raw_reward)):
            owed = self.row_state.get(name, zero)
            settled.append(xp.where(closes, owed + earned, zero))
            pending[name] = xp.where(first, earned, xp.where(step.valid, zero, owed))
        self.row_state = {} if is_numpy and not any(owed.any() for owed in pending.values()) else pending
        return settled[0], settled[1]

    def _is_unpaid(self, reward: Array, rows: Array) -> bool:
        """Whether these rows earn nothing. In turns, most steps have a first row and pay some other."""
        return reward.tobytes() == self._zeros or self._zeros.startswith(reward[rows].tobytes())
