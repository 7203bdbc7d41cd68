"""`ActionRepeat`: several steps for one action."""

from __future__ import annotations

from itertools import repeat

from numpy.typing import ArrayLike

from gymbal.arrays.tree import Tree
from gymbal.batch.specs import require_every_row
from gymbal.core.arguments import check_int, device_where
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError
from gymbal.core.step import Step
from gymbal.wrappers.multi_step import MultiStep


class ActionRepeat(MultiStep):
    """A wrapper that takes each action `n` times, and adds up the rewards.

    A world stops early when it ends, when an agent joins, or when an action has become illegal. Info has
    each entry's latest value. A turn-based game is refused.
    """

    def __init__(self, env: Env, n: int) -> None:
        require_env(env, "ActionRepeat")
        n, spec = check_int("n", n, 1), env.spec
        if n > 1:
            require_every_row(spec, "ActionRepeat")
        if n > 1 and spec.turn_based:
            raise UsageError("ActionRepeat cannot take turns: to move again would be illegal")
        if n > 1 and (spec.masked or len(spec.agents) > 1) and not spec.can_pause:
            raise UsageError("ActionRepeat needs worlds that can pause, for a new agent or an illegal action")
        super().__init__(env, env, n)

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        return self._play(repeat(actions, self._n), device_where(where, self.spec))
