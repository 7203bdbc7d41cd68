"""The calls that an Env must refuse."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gymbal.arrays.tree import Tree
from gymbal.batch.actions import integer_bounds, split_mask
from gymbal.batch.layout import Layout
from gymbal.core.env import Env
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Step


def check_refusals(env: Env, step: Step, actions: Tree) -> None:
    num_envs = env.spec.num_envs
    for what, bad in _bad_actions(env.spec, step, actions):
        require_refusal(what, env.step, bad)
    require_refusal(
        "a `where` of the wrong length", lambda: env.step(actions, where=np.ones(num_envs + 1, bool))
    )
    require_refusal("a `where` of integers", lambda: env.reset(where=np.zeros(num_envs, int)))
    require_refusal("too many seeds", lambda: env.reset(seed=[0] * (num_envs + 1)))


def _bad_actions(spec: Spec, step: Step, actions: Tree) -> Iterator[tuple[str, Tree]]:
    layout = Layout("action", spec.action_space)
    *others, last = layout.flatten(actions)
    yield "actions for too many rows", layout.build([*others, np.concatenate([last, last[:1]])])
    yield "actions with an extra axis", layout.build([*others, last[..., None]])
    if not last.size:  # an empty Box holds no number that could be wrong
        return
    faults: dict[str, Any] = {"a NaN action": np.nan}
    if bounds := integer_bounds(layout.leaves[-1].space):
        faults |= {"an action below its range": bounds[0] - 1.0, "an action above its range": bounds[1] + 1.0}
    if not step.acting.any():
        return
    row = np.flatnonzero(step.acting)[-1]
    if step.legal is not None and not step.legal[row].all():
        leaf = layout.leaves[0]
        choices = [mask.argmin() for mask in split_mask(leaf.space, step.legal[row])]
        faults["an illegal action"] = np.reshape(choices, leaf.shape) + leaf.space.start
    for what, value in faults.items():
        bad = last.astype(np.float64)
        bad[row] = value
        yield what, layout.build([*others, bad])


def require_refusal(what: str, call: Callable[..., object], *args: Any) -> None:
    way_out = "An Env of your own gets such checks when you wrap it in gymbal.make"
    try:
        call(*args)
    except UsageError:
        return
    except Exception as error:
        raise AssertionError(f"{what} raises UsageError, not {error!r}. {way_out}") from error
    raise AssertionError(f"{what} raises UsageError, but it was accepted. {way_out}")
