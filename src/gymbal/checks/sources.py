"""The builder of raw copies, from any source that `make` takes."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from gymnasium.vector import SyncVectorEnv

from gymbal._make import Kwargs, find_maker, make, pair_up
from gymbal.checks.copies import Copy, EnvCopy, GameCopy, WorldCopy
from gymbal.checks.findings import Notes, stop_for
from gymbal.checks.vector import VectorCopy
from gymbal.compiled.simulator import Simulator
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError
from gymbal.sources import registry
from gymbal.sources._common.game import Game
from gymbal.sources._common.introspection import is_a
from gymbal.sources._common.options import BatchedFactory, Options

_WORLDS = 4
"""The worlds in a copy of a simulator that comes in any size."""


class Source:
    """One simulator with one set of arguments."""

    def __init__(self, source: Any, kwargs: Kwargs, options: Options) -> None:
        self.is_live, self._options = registry.is_live(source), options
        if self.is_live and kwargs:
            raise UsageError("a live simulator takes no env_kwargs: pass its id, or a function that makes it")
        maker = find_maker(source, kwargs)
        if isinstance(maker, Simulator | BatchedFactory):
            options.require_only("hold_departed")
            maker = partial(make, source, _WORLDS, env_kwargs=kwargs, hold_departed=options.hold_departed)
            self._options = Options()
        self._make = maker

    def build(self, notes: Notes, closing: ExitStack) -> Copy:
        try:
            return self._adapt(self._make(), notes, closing)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise stop_for(error, "When it was built") from error

    def build_env(self) -> Env:
        """The simulator as `make` gives it."""
        given = self._options
        return make(
            self._make, legal_key=given.legal_key, critic=given.critic, hold_departed=given.hold_departed
        )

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
            allowed = ["legal_key"] if type(simulator) is SyncVectorEnv else []
            options.require_only(*allowed)
            copy = VectorCopy(simulator, options.legal_key, notes)
        else:
            part = owner[0] = registry.build(lambda: simulator, options)
            if isinstance(part, Env):
                return EnvCopy(part, notes)
            if isinstance(part, Game):
                return GameCopy(part, notes)
            copy = WorldCopy(part, options.legal_key, notes)
        copy.spec = replace(copy.spec, masked=options.legal_key is not None)  # it refuses other actions
        return copy


def entries(source: Any, env_kwargs: Any) -> dict[int, tuple[Any, Kwargs]]:
    """Each different pair of source and arguments, by the first world that has it."""
    pairs, firsts = pair_up(source, env_kwargs), dict[tuple[Any, str], int]()
    for world, (each, kwargs) in enumerate(pairs):
        firsts.setdefault((each if isinstance(each, str) else id(each), repr(kwargs)), world)
    return {world: pairs[world] for world in firsts.values()}


def _is_plain_vector(simulator: Any) -> bool:
    """Whether it is a Gymnasium vector env without an adapter of its own, as ManiSkill's has."""
    layers = simulator, getattr(simulator, "unwrapped", None)
    names = (kind.name for kind in registry.kinds() if any(is_a(layer, *kind.classes) for layer in layers))
    return next(names, None) == "Gymnasium vector"


def _close(owner: list[Any], notes: Notes) -> None:
    try:
        getattr(owner[0], "close", lambda: None)()
    except Exception as error:
        stop = stop_for(error, "When it was closed")
        notes.find(stop.code, stop.seen, stop.traceback)
