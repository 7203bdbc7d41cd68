"""The loader of the policy that `--policy` names."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal._policy import random_policy
from gymbal._utils.files import as_path
from gymbal.checks.findings import users_traceback
from gymbal.cli.addresses import load, look_up, names_a_file
from gymbal.core.env import Env
from gymbal.core.errors import GymbalError, UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Policy
from gymbal.export.player import Player
from gymbal.export.runtime import Model


def load_policy(address: str) -> Policy | Model:
    if address.lower().endswith(".onnx"):
        return Model.load(as_path(address))
    place, _, name = address.rpartition(":")
    is_module = all(place.split(".")) and os.path.basename(place) == place
    if not name or not (names_a_file(place) or is_module):
        raise UsageError(f"--policy must be FILE.py:NAME or module:NAME, or FILE.onnx, not {address!r}")
    policy = look_up(load(place, "policy"), name, "policy")
    if not callable(policy):
        raise UsageError(f"{address} is {type(policy).__name__}, not a function from a step to actions")

    def guarded(step: Any) -> Any:
        try:
            return policy(step)
        except Exception as error:
            raise GymbalError(f"the policy {address} raised:\n{users_traceback(error)}") from error

    return _with_reset_hook(policy, guarded)


def bind(policy: Policy | Model | None, env: Env, seed: int | None, has_pipeline: bool) -> tuple[Env, Policy]:
    """The env to evaluate, and the function that chooses its actions."""
    if not isinstance(policy, Model):
        return env, only_actions(policy, env.spec) if policy else random_policy(env.spec, seed)
    if has_pipeline and policy.has_pipeline:
        raise UsageError(f"{policy.name} has a pipeline in it already: leave out --pipeline")
    player = Player(env, policy)
    if has_pipeline and player.chunk > 1:
        advice = "join the two with `gymbal export`"
        raise UsageError(f"a chunk goes back through its pipeline as a whole: {advice}")
    return player, player.act


def only_actions(policy: Policy, spec: Spec) -> Policy:
    """`policy`, but refusing the `(actions, state)` that many learners return."""
    space = spec.action_space

    def checked(step: Any) -> Any:
        actions = policy(step)
        if isinstance(actions, tuple) and actions and np.shape(actions[0]) != space.shape:
            raise UsageError(
                f"the policy must return only the actions, not a tuple of {len(actions)}: "
                "if that is (actions, state), wrap it in a function that returns the first"
            )
        return actions

    return policy if isinstance(space, spaces.Tuple) else _with_reset_hook(policy, checked)


def _with_reset_hook(policy: Policy, function: Policy) -> Policy:
    """`function`, with the `reset_rows` of the `policy` that it calls."""
    if hasattr(policy, "reset_rows"):
        vars(function)["reset_rows"] = policy.reset_rows
    return function
