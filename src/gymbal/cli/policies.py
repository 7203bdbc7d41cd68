"""Finding the policy that `--policy` names."""

from __future__ import annotations

import importlib
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

from gymbal.core.errors import GymbalError, UsageError, unknown
from gymbal.core.policy import Policy


def load_policy(address: str) -> Policy:
    place, _, name = address.rpartition(":")
    if not place or not name:
        raise UsageError(f"--policy must be FILE.py:NAME or module:NAME, not {address!r}")
    names = _run(place)
    if name not in names:
        raise unknown("policy", name, [known for known, value in names.items() if callable(value)])
    policy: Policy = names[name]
    if not callable(policy):
        raise UsageError(f"{address} is {type(policy).__name__}, not a function from a step to actions")

    def guarded(step: Any) -> Any:
        try:
            return policy(step)
        except Exception as error:
            raise GymbalError(f"the policy {address} raised:\n{_users_traceback(error)}") from error

    return guarded


def _run(place: str) -> dict[str, Any]:
    is_file = place.lower().endswith(".py")
    if is_file and not Path(place).expanduser().is_file():
        raise UsageError(f"there is no policy file {place!r}")
    try:
        if not is_file:
            return vars(importlib.import_module(place))
        path = Path(place).expanduser().resolve()
        sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
        return runpy.run_path(str(path), run_name="gymbal_policy")
    except (ImportError, SyntaxError) as error:
        raise UsageError(f"cannot load the policy from {place!r}: {error}") from error
    except Exception as error:
        raise GymbalError(f"loading the policy from {place!r} raised:\n{_users_traceback(error)}") from error


def _users_traceback(error: Exception) -> str:
    below_ours = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, below_ours)).rstrip()
