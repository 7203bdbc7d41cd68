"""The simulators' attributes, which a learner asks for by row and an Env gives by simulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.core.env import Env
from gymbal.core.errors import TransferError, UsageError
from gymbal.core.spec import Spec


class MissingAttribute(UsageError, AttributeError):
    """The error for a missing attribute, which learners know only as an AttributeError."""


def worlds_of(spec: Spec, rows: Sequence[int]) -> Array:
    """The `[num_envs]` mask of the worlds that hold these rows."""
    where = np.zeros(spec.num_envs, bool)
    where[np.array(rows, int) // len(spec.agents)] = True
    return where


def ask_rows(env: Env, rows: Sequence[int], ask: Callable[..., list[Any]]) -> list[Any]:
    """The answer of each row's simulator to `ask(where=...)`. Each simulator is asked once."""
    if not rows:
        return []
    where = worlds_of(env.spec, rows)
    try:
        answers = ask(where=where)
    except TransferError:  # such an attribute is there, but cannot be pickled
        raise
    except UsageError as error:
        raise MissingAttribute(str(error)) from error
    if len(answers) == 1:
        return answers * len(rows)
    simulators = env.spec.num_envs
    if len(answers) != np.count_nonzero(where):  # copies of a batched simulator, which are of one size
        simulators = len(env.get_attr("__doc__"))
    _, places = np.unique(np.array(rows) // (env.spec.rows // simulators), return_inverse=True)
    return [answers[place] for place in places]


def describe_rendering(env: Env) -> tuple[str | None, dict[str, Any]]:
    """A `render_mode`, and the metadata that goes with it."""
    try:
        draws = all(mode == "rgb_array" for mode in env.get_attr("render_mode"))
    except UsageError:  # a simulator without modes draws on demand, if at all
        draws = env.spec.render_fps is not None
    pace = {} if env.spec.render_fps is None else {"render_fps": env.spec.render_fps}
    return "rgb_array" if draws else None, {"render_modes": ["rgb_array"] if draws else [], **pace}
