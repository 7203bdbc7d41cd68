"""From whatever `make` takes to copies of the raw simulator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from gymnasium.vector import SyncVectorEnv

from gymbal._make import make
from gymbal.checks.copies import Copy, EnvCopy, GameCopy, WorldCopy
from gymbal.checks.findings import Notes, Stop, stop_for
from gymbal.checks.vector import VectorCopy
from gymbal.compiled.simulator import Simulator
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError
from gymbal.sources import kinds
from gymbal.sources.game import Game
from gymbal.sources.options import OfAnySize, Options

_WORLDS = 4
"""In a copy of a simulator that comes in any size."""


class Source:
    """One simulator with one set of arguments."""

    def __init__(self, source: Any, kwargs: Any, options: Options) -> None:
        kwargs = {} if kwargs is None else kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
            raise UsageError(f"env_kwargs must be a dict of names and values, not {kwargs!r}")
        self.is_live, self._options = kinds.is_live(source), options
        found = kinds.find(source, kwargs) if isinstance(source, str) else source
        if self.is_live and kwargs:
            raise UsageError("a live simulator takes no env_kwargs: pass its id, or a function that makes it")
        if self.is_live:
            self._make: Callable[[], Any] = lambda: source
        elif isinstance(found, Simulator | OfAnySize):
            options.require_only()
            self._make = partial(make, source, _WORLDS, env_kwargs=kwargs)
            self._options = Options()
        elif isinstance(source, str):
            self._make = found
        else:
            _require_factory(source, kwargs)
            self._make = kinds.maker(source, kwargs)

    def build(self, notes: Notes, closing: ExitStack) -> Copy:
        try:
            return self._adapt(self._make(), notes, closing)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise stop_for(error, "When it was built") from error

    def _adapt(self, simulator: Any, notes: Notes, closing: ExitStack) -> Copy:
        options, owner = self._options, [simulator]
        if not self.is_live:
            closing.callback(_close, owner, notes)
        if isinstance(simulator, Env):
            options.require_only()
            require_env(simulator, "check")
            return EnvCopy(simulator, notes)
        copy: Copy
        if _is_plain_vector(simulator):
            options.require_only(*["legal_key"] * (type(simulator) is SyncVectorEnv))
            copy = VectorCopy(simulator, options.legal_key, notes)
        else:
            part = owner[0] = kinds.build(lambda: simulator, options)
            if isinstance(part, Env):
                return EnvCopy(part, notes)
            if isinstance(part, Game):
                return GameCopy(part, notes)
            copy = WorldCopy(part, options.legal_key, notes)
        copy.spec = replace(copy.spec, masked=options.legal_key is not None)  # it refuses other actions
        return copy


def entries(source: Any, env_kwargs: Any) -> dict[int, tuple[Any, Any]]:
    """Each different pair of source and arguments, by the first world that has it."""
    lists = [list(given) for given in (source, env_kwargs) if isinstance(given, list | tuple)]
    counts = sorted({len(each) for each in lists}) or [1]
    if len(counts) > 1 or not counts[0]:
        raise UsageError(f"a list of sources or env_kwargs needs one entry a world, but they have {counts}")
    columns = [x if isinstance(x, list | tuple) else [x] * counts[0] for x in (source, env_kwargs)]
    firsts: dict[tuple[Any, str], int] = {}
    for world, (each, kwargs) in enumerate(zip(*columns, strict=True)):
        firsts.setdefault((each if isinstance(each, str) else id(each), repr(kwargs)), world)
    return {world: (columns[0][world], columns[1][world]) for world in firsts.values()}


def require_own(one: Copy, other: Copy) -> None:
    if getattr(one.simulator, "unwrapped", one.simulator) is getattr(
        other.simulator, "unwrapped", other.simulator
    ):
        raise Stop("dependent-worlds", "The source returned the same simulator twice, so all worlds share it")


def _require_factory(source: Any, kwargs: Mapping[str, Any]) -> None:
    """Otherwise a wrong call would pass for a simulator that raises."""
    if not callable(source):
        raise kinds.unsupported(source)
    try:
        signature = inspect.signature(source)
    except ValueError:  # a class written in C
        return
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        raise UsageError(
            f"the source cannot be called with the env_kwargs {list(kwargs)}: {error}"
        ) from error


def _is_plain_vector(simulator: Any) -> bool:
    """ManiSkill's and EnvPool's are vector envs too, but have adapters of their own."""
    layers = simulator, getattr(simulator, "unwrapped", None)
    kind = next((kind for kind in kinds.KINDS if any(map(kind.takes, layers))), None)
    return kind is not None and kind.file == "vector"


def _close(owner: list[Any], notes: Notes) -> None:
    try:
        getattr(owner[0], "close", lambda: None)()
    except Exception as error:
        notes.find(*stop_for(error, "When it was closed").args)
