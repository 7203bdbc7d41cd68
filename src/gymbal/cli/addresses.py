"""The loader of the user's code that `FILE.py:NAME` or `module:NAME` names."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium

from gymbal.checks.findings import users_traceback
from gymbal.core.errors import GymbalError, UsageError, unknown
from gymbal.sources.registry import is_module, prefixes


def find_source(address: str) -> Any:
    """The source for `make`: what `FILE.py:NAME` or `module:NAME` names, or else the id."""
    place, _, name = address.rpartition(":")
    if names_a_file(address):
        raise UsageError(f"name the function or class that makes the simulator: {address}:NAME")
    are_names = all(part.isidentifier() for part in f"{place}.{name}".split("."))
    if not (names_a_file(place) or (are_names and place not in prefixes() and is_module(place))):
        return address
    module = load(place, "simulator")
    is_unversioned_id = any(known.rpartition("-v")[0] == name for known in gymnasium.registry)
    if name in gymnasium.registry or (is_unversioned_id and not hasattr(module, name)):
        return name if names_a_file(place) else address
    if not (names_a_file(place) or hasattr(module, name.partition(".")[0])):
        hint = f"{place!r} is no prefix, but a module that neither defines nor registers it"
        raise unknown(f"name in {place}", name, [*dir(module), *gymnasium.registry], hint)
    return look_up(module, name, f"name in {place}")


def names_a_file(place: str) -> bool:
    return place.lower().endswith(".py")


def load(place: str, what: str) -> ModuleType:
    """The file or module before the colon. `what` is the thing that it should hold."""
    is_file, path = names_a_file(place), os.path.expanduser(place)
    if is_file and not os.path.isfile(path):  # Path's own test raises on a name that is too long
        raise UsageError(f"there is no {what} file {place!r}")
    try:
        return _import_file(Path(path).resolve()) if is_file else importlib.import_module(place)
    except (ImportError, SyntaxError) as error:
        is_relative = is_file and isinstance(error, ImportError) and error.name is None
        hint = "; name a file in a package as package.module:NAME" if is_relative else ""
        raise UsageError(f"cannot load the {what} from {place!r}: {error}{hint}") from error
    except SystemExit as error:
        advice = 'put its script under `if __name__ == "__main__":`'
        raise UsageError(f"{place!r} exited while it was loaded: {advice}") from error
    except Exception as error:
        problem = f"loading the {what} from {place!r} raised:\n{users_traceback(error)}"
        if isinstance(error, AttributeError) and error.name is None:  # as pickle's is, for a missing class
            problem += "\nA class that was pickled from a script must move to a module, and be pickled there."
        raise GymbalError(problem) from error


def look_up(holder: Any, name: str, what: str) -> Any:
    """An attribute of `holder`. `name` may be dotted, as that of a method is."""
    for part in name.split("."):
        if not hasattr(holder, part):
            raise unknown(what, part, [known for known in dir(holder) if known[0] != "_"])
        holder = getattr(holder, part)
    return holder


def _import_file(path: Path) -> ModuleType:
    """The file as a module, under its own name if that is free: pickles and Numba's cache go by the name."""
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):  # it holds the policy and the simulator
            return sys.modules[name]
        name = f"gymbal_{name}"
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = module_from_spec(spec)
    loader.exec_module(module)
    if f"{name}.py" != path.name or "." in name:  # a worker could not import it
        cloudpickle.register_pickle_by_value(module)
    return module
