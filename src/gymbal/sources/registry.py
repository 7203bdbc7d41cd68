"""Which file takes which id, and which simulator."""

from __future__ import annotations

import importlib
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Any, TypeAlias, cast

from gymbal._utils.copying import copy_containers
from gymbal.batch.base import BatchEnv
from gymbal.compiled.batch import CompiledBatch
from gymbal.compiled.simulator import Simulator
from gymbal.compiled.worlds import SIMULATORS
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, unknown
from gymbal.sources._common.game import Game
from gymbal.sources._common.introspection import is_a
from gymbal.sources._common.options import BatchedFactory, Maker, Options
from gymbal.sources._common.serial import World
from gymbal.sources.device_env import DeviceEnv
from gymbal.sources.gymnasium.single import GymnasiumId, GymnasiumWorld
from gymbal.sources.user_env import UserEnv

Part: TypeAlias = World | Game | BatchEnv | DeviceEnv


@dataclass(frozen=True)
class Kind:
    """Its `file` in this folder has `adapt(simulator, options)` and, with a prefix, `find(name, kwargs)`."""

    name: str
    file: str
    classes: tuple[str, ...]
    """As `module:Class`."""
    example: str | None
    """An id. It begins with the prefix."""
    package: str
    extra: str | None

    @property
    def source(self) -> Any:
        return importlib.import_module(f"gymbal.sources.{self.file}")


_SAPIEN = "mani_skill.envs.sapien_env:BaseEnv", "mani_skill.vector.wrappers.gymnasium:ManiSkillVectorEnv"
_MANISKILL = Kind(
    "ManiSkill", "maniskill.source", _SAPIEN, "maniskill:PickCube-v1", "mani_skill", "maniskill"
)
_ZOO = "pettingzoo.utils.env:AECEnv", "pettingzoo.utils.env:ParallelEnv"
# A class may belong to several, so the more particular come first.
KINDS = (
    _MANISKILL,
    Kind(
        "EnvPool",
        "envpool",
        ("envpool.python.envpool:EnvPoolMixin",),
        "envpool:Pong-v5",
        "envpool",
        "envpool",
    ),
    Kind("Gymnasium vector", "gymnasium.vector", ("gymnasium.vector:VectorEnv",), None, "gymnasium", None),
    Kind("DI-engine", "ding", ("ding.envs.env.base_env:BaseEnv",), "ding:cartpole", "ding", "ding"),
    Kind("Gymnasium", "gymnasium.single", ("gymnasium:Env",), "CartPole-v1", "gymnasium", None),
    Kind("old Gym", "gym", ("gym.core:Env",), "gym:MountainCar-v0", "gym", "gym"),
    Kind("Atari preset", "atari", (), "atari:Pong-v5", "ale_py", "atari"),
    Kind(
        "dm_env",
        "dm_control",
        ("dm_env:Environment",),
        "dm_control:cartpole/swingup",
        "dm_control",
        "dm-control",
    ),
    Kind("PettingZoo", "pettingzoo", _ZOO, "pettingzoo:classic/chess-v6", "pettingzoo", "pettingzoo"),
    Kind(
        "Flatland",
        "flatland.source",
        ("flatland.envs.rail_env:RailEnv",),
        "flatland:sparse",
        "flatland",
        "flatland",
    ),
    Kind("compiled", "", (), "compiled:CartPole-v1", "numba", None),
)


def is_live(source: object) -> bool:
    return isinstance(source, Env) or _kind_of(source) is not None


def find(name: str, kwargs: Mapping[str, Any]) -> Maker | BatchedFactory | Simulator:
    """What an id stands for."""
    compiled = [f"compiled:{known}" for known in SIMULATORS]
    prefix, colon, rest = name.partition(":")
    if colon and prefix == "compiled":
        if rest not in SIMULATORS:
            raise unknown("id", name, compiled)
        return SIMULATORS[rest]
    for kind in KINDS if colon else ():
        if (kind.example or "").startswith(prefix + colon):
            found: Maker | BatchedFactory = kind.source.find(rest, kwargs)
            return found
    for plugin in metadata.entry_points(group="gymbal.sources", name=prefix) if colon else ():
        return maker(partial(plugin.load(), rest), kwargs)
    return GymnasiumId.find(name, kwargs, compiled)


def maker(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> Maker:
    """Each simulator gets containers of its own, so that worlds cannot meet through one."""
    return lambda: function(**copy_containers(dict(kwargs)))


def build(make: Maker, options: Options) -> Part:
    before = random.getstate()
    simulator = make()
    if isinstance(simulator, GymnasiumWorld) and _kind_of(simulator.env) is _MANISKILL:
        simulator = simulator.env  # ManiSkill registers its tasks with Gymnasium too
    if isinstance(simulator, GymnasiumWorld):
        options.require_only("legal_key")
        return simulator
    if isinstance(simulator, Env | Simulator):
        options.require_only()
        if isinstance(simulator, Simulator):
            return CompiledBatch(simulator, 1, [{}])
        return _checked(simulator, options)
    if (kind := _kind_of(simulator)) is None:
        raise unsupported(simulator)
    if kind.file == "flatland.source":  # building a RailEnv seeds the global generator
        random.setstate(before)
    part = kind.source.adapt(simulator, options)
    return _checked(part, options, is_ours=True) if isinstance(part, Env) else cast(Part, part)


def _checked(env: Env, options: Options, is_ours: bool = False) -> BatchEnv | DeviceEnv:
    require_env(env, "make")
    if isinstance(env, BatchEnv):
        return env
    return UserEnv(env) if env.spec.device is None else DeviceEnv(env, options.check_values, is_ours)


def unsupported(source: object) -> UsageError:
    names = ", ".join(kind.name for kind in KINDS if kind.classes)
    return UsageError(
        f"{type(source).__name__} is not a simulator of a known kind: {names}, a compiled Simulator or a "
        "gymbal Env. Give one of these, a function that returns one, or an id: `gymbal sources` lists them"
    )


def _kind_of(simulator: object) -> Kind | None:
    kind = next((kind for kind in KINDS if is_a(simulator, *kind.classes)), None)
    if (
        kind
        and kind.file in ("gymnasium.single", "gymnasium.vector")
        and is_a(getattr(simulator, "unwrapped", None), *_SAPIEN)
    ):
        return _MANISKILL  # ManiSkill's envs come inside Gymnasium's wrappers
    return kind
