"""`Bootstrap`: every end of an episode as one kind."""

from __future__ import annotations

from typing import Literal

from gymbal.core.env import Env
from gymbal.core.errors import unknown
from gymbal.core.step import Step
from gymbal.core.wrapper import Wrapper


class Bootstrap(Wrapper):
    """A wrapper that reports every end as a truncation ("always") or as a termination ("never").

    A learner bootstraps through a truncation. A crash stays one, since it is no end of the task.

    >>> import gymbal
    >>> from gymbal.testing import Counter
    >>> with Bootstrap(gymbal.make(Counter(1)), "always") as env:
    ...     step = env.reset() and env.step([0])
    >>> step.terminated.tolist(), step.truncated.tolist()
    ([False], [True])
    """

    fixed_attributes = ("_truncates",)

    def __init__(self, env: Env, rule: Literal["always", "never"]) -> None:
        super().__init__(env)
        if rule not in ("always", "never"):
            raise unknown("rule", str(rule), ["always", "never"])
        self._truncates = rule == "always"

    def on_step(self, step: Step) -> Step:
        ends = step.terminated | step.truncated
        step.truncated = ends if self._truncates else ends & step.crashed
        step.terminated = ends ^ step.truncated
        return step
