"""Finding the policy that `--policy` names."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import spaces

from gymbal.core.env import Env
from gymbal.core.errors import GymbalError, UsageError, unknown
from gymbal.core.files import as_path
from gymbal.core.policy import Policy, random_policy
from gymbal.core.records import Spec
from gymbal.export.player import Player
from gymbal.export.runtime import PRODUCER, Model


def load_policy(address: str) -> Policy | Model:
    if address.lower().endswith(".onnx"):
        return Model.load(as_path(address))
    place, _, name = address.rpartition(":")
    is_file = place.lower().endswith(".py")
    is_module = all(place.split(".")) and os.path.basename(place) == place
    if not name or not (is_file or is_module):
        raise UsageError(f"--policy must be FILE.py:NAME or module:NAME, or FILE.onnx, not {address!r}")
    if is_file and not os.path.isfile(os.path.expanduser(place)):
        raise UsageError(f"there is no policy file {place!r}")
    policy: Any = _load(place, is_file)
    for part in name.split("."):
        if not hasattr(policy, part):
            raise unknown("policy", part, [known for known in dir(policy) if known[0] != "_"])
        policy = getattr(policy, part)
    if not callable(policy):
        raise UsageError(f"{address} is {type(policy).__name__}, not a function from a step to actions")

    def guarded(step: Any) -> Any:
        try:
            return policy(step)
        except Exception as error:
            raise GymbalError(f"the policy {address} raised:\n{_users_traceback(error)}") from error

    return guarded


def seat(policy: Policy | Model | None, env: Env, seed: int | None, has_pipeline: bool) -> tuple[Env, Policy]:
    """What to evaluate, and with which function."""
    if not isinstance(policy, Model):
        return env, only_actions(policy, env.spec) if policy else random_policy(env.spec, seed)
    if has_pipeline and policy.proto.producer_name == PRODUCER:
        raise UsageError(f"{policy.name} has a pipeline in it already: leave out --pipeline")
    player = Player(env, policy)
    if has_pipeline and player.chunk > 1:
        raise UsageError(
            "a chunk goes back through its pipeline as a whole: join the two with `gymbal export`"
        )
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

    return policy if isinstance(space, spaces.Tuple) else checked


def _load(place: str, is_file: bool) -> ModuleType:
    try:
        return _import_file(Path(place).expanduser().resolve()) if is_file else importlib.import_module(place)
    except (ImportError, SyntaxError) as error:
        hint = "; name a file in a package as package.module:NAME" * ("relative import" in str(error))
        raise UsageError(f"cannot load the policy from {place!r}: {error}{hint}") from error
    except SystemExit as error:
        raise UsageError(
            f'{place!r} exited while it was loaded: put its script under `if __name__ == "__main__":`'
        ) from error
    except Exception as error:
        hint = "\nA class that was pickled from a script must move to a module, and be pickled from there."
        hint *= isinstance(error, AttributeError) and "__main__" in str(error)
        raise GymbalError(
            f"loading the policy from {place!r} raised:\n{_users_traceback(error)}{hint}"
        ) from error


def _import_file(path: Path) -> ModuleType:
    """Under its own name if that is free, since pickles and Numba's cache find a module by its name."""
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    name = "gymbal_policy" if path.stem in sys.modules else path.stem
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = module_from_spec(spec)
    loader.exec_module(module)
    return module


def _users_traceback(error: BaseException) -> str:
    told = traceback.TracebackException.from_exception(error)
    while told.stack and told.stack[0].filename.startswith((__file__, "<frozen importlib")):
        del told.stack[0]
    return "".join(told.format()).rstrip()
