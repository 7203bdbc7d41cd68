"""Which file takes which id, and which simulator."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import metadata
from typing import Any, TypeAlias, cast

import gymnasium

from gymbal.compiled.batch import CompiledBatch
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds import SIMULATORS
from gymbal.core.checked import Checked
from gymbal.core.env import Env
from gymbal.core.errors import UsageError, unknown
from gymbal.core.info import snapshot
from gymbal.sources import flatland, pettingzoo
from gymbal.sources.game import Game
from gymbal.sources.gymnasium import GymnasiumId, GymnasiumWorld
from gymbal.sources.native import Native
from gymbal.sources.options import Options
from gymbal.sources.serial import World

Maker: TypeAlias = Callable[[], Any]
"""Returns one copy of a simulator, of any kind that `build` takes."""

_FOREIGN = {
    "pettingzoo": (pettingzoo, "pettingzoo.utils.env", ("AECEnv", "ParallelEnv")),
    "flatland": (flatland, "flatland.envs.rail_env", ("RailEnv",)),
}
"""prefix -> our file, their module and their classes. Only a loaded module can have instances."""


def is_live(source: object) -> bool:
    return isinstance(source, gymnasium.Env | Env) or _foreign(source) is not None


def find(name: str, kwargs: Mapping[str, Any]) -> Maker | Simulator:
    """What an id stands for."""
    compiled = [f"compiled:{known}" for known in SIMULATORS]
    prefix, colon, rest = name.partition(":")
    if colon and prefix == "compiled":
        if rest not in SIMULATORS:
            raise unknown("id", name, compiled)
        return SIMULATORS[rest]
    if colon and prefix in _FOREIGN:
        return cast(Maker, _FOREIGN[prefix][0].find(rest, kwargs))
    for plugin in metadata.entry_points(group="gymbal.sources", name=prefix) if colon else ():
        return maker(partial(plugin.load(), rest), kwargs)
    return GymnasiumId.find(name, kwargs, compiled)


def maker(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> Maker:
    """Each simulator gets containers of its own, so that worlds cannot meet through one."""
    return lambda: function(**snapshot(dict(kwargs)))


def build(make: Maker, options: Options) -> World | Game | Checked:
    before = random.getstate()
    simulator = make()
    if (source := _foreign(simulator)) is None:
        part = _adapt(simulator)
        options.require_only(*[] if isinstance(part, Checked) else ["legal_key"])
        return part
    if source is flatland:  # building a RailEnv seeds the global generator
        random.setstate(before)
    return cast(Game, source.adapt(simulator, options))


def _foreign(simulator: object) -> Any:
    for source, module, names in _FOREIGN.values():
        if module in sys.modules and isinstance(
            simulator, tuple(getattr(sys.modules[module], n) for n in names)
        ):
            return source
    return None


def _adapt(simulator: object) -> World | Checked:
    if isinstance(simulator, GymnasiumWorld | Checked):
        return simulator
    if isinstance(simulator, gymnasium.Env):
        return GymnasiumWorld(simulator)
    if isinstance(simulator, Env):
        return Native(simulator)
    if isinstance(simulator, Simulator):
        return CompiledBatch(simulator, 1, [{}])
    raise unsupported(simulator)


def unsupported(source: object) -> UsageError:
    if isinstance(source, gymnasium.vector.VectorEnv):
        return UsageError("gymbal batches worlds itself: give it the id or a factory of a single env")
    return UsageError(
        f"{type(source).__name__} is not a simulator: a source is an id, a Gymnasium, PettingZoo or "
        "Flatland env, a gymbal Env, a compiled Simulator, or a function of no arguments that returns one"
    )
