"""Every end as one kind."""

from __future__ import annotations

import copy
from typing import Any, Literal

from numpy.typing import ArrayLike

from gymbal.arrays.tree import Tree
from gymbal.batch.faults import crashed_rows
from gymbal.core.arguments import Seed
from gymbal.core.device import Record
from gymbal.core.env import Env
from gymbal.core.errors import unknown
from gymbal.core.step import Step, Transition
from gymbal.core.wrapper import Wrapper


class Bootstrap(Wrapper):
    """With "always", every end is a truncation, which a learner bootstraps through. With "never", none is.

    >>> import gymbal
    >>> from gymbal.testing import Counter
    >>> with Bootstrap(gymbal.make(Counter(1)), "always") as env:
    ...     step = env.reset() and env.step([0])
    >>> step.terminated.tolist(), step.truncated.tolist()
    ([False], [True])
    """

    def __init__(self, env: Env, rule: Literal["always", "never"]) -> None:
        super().__init__(env)
        if rule not in ("always", "never"):
            raise unknown("rule", str(rule), ["always", "never"])
        self._truncates = rule == "always"

    def reset(
        self, *, seed: Seed = None, where: ArrayLike | None = None, options: dict[str, Any] | None = None
    ) -> Step:
        return self._relabel(self.env.reset(seed=seed, where=where, options=options))

    def step(self, actions: Tree, *, where: ArrayLike | None = None) -> Step:
        return self._relabel(self.env.step(actions, where=where))

    def _step_and_restart(self, actions: Tree) -> Transition | None:
        now = self.env._step_and_restart(actions)
        return now and self._relabel(now)

    def _relabel(self, given: Record) -> Record:
        record, ends = copy.copy(given), given.terminated | given.truncated
        none = ends ^ ends
        record.terminated, record.truncated = (none, ends) if self._truncates else (ends, none)
        if not self._truncates and (crashed := crashed_rows(given.info)) is not None:
            record.terminated, record.truncated = ends & ~crashed, ends & crashed
        return record
