"""The known kinds of simulator, and the way from an id or a simulator to its adapter."""

from __future__ import annotations

import importlib
import random
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from importlib import metadata
from importlib.util import find_spec
from typing import Any, TypeAlias

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import is_jax_device
from gymbal.batch.base import BatchEnv
from gymbal.compiled.build import build_batch
from gymbal.compiled.plan import Plan
from gymbal.compiled.simulator import Simulator
from gymbal.core.env import Env, require_env
from gymbal.core.errors import UsageError, unknown
from gymbal.sources import compiled, gymnax
from gymbal.sources._common.adapter import World
from gymbal.sources._common.calls import outside_inference_mode
from gymbal.sources._common.game import Game
from gymbal.sources._common.introspection import is_a
from gymbal.sources._common.options import BatchedFactory, Kind, Maker, Options
from gymbal.sources.device_env import DeviceEnv
from gymbal.sources.gymnasium.single import GymnasiumId
from gymbal.sources.user_env import UserEnv

Part: TypeAlias = World | Game | Env


def _built_in(name: str, file: str, example: str | None, *classes: str, **more: Any) -> Kind:
    """A kind in this folder. Its package and its extra are named after its prefix, unless `more` differs."""
    prefix = example.partition(":")[0] if example and ":" in example else None
    usual: dict[str, Any] = {
        "example": example,
        "package": prefix or "gymnasium",
        "extra": prefix and prefix.replace("_", "-"),
    }
    return Kind(name, f"gymbal.sources.{file}", classes, prefix, **usual | more)


_MASKS = ("legal_key",)
_SINGLE, _VECTOR = "gymnasium:Env", "gymnasium.vector:VectorEnv"
# A class may belong to several, so the more particular come first.
_BUILT_IN = (
    _built_in(
        "ManiSkill",
        "maniskill.source",
        "maniskill:PickCube-v1",
        "mani_skill.envs.sapien_env:BaseEnv",
        "mani_skill.vector.wrappers.gymnasium:ManiSkillVectorEnv",
        package="mani_skill",
        options=_MASKS,
        inside=(_SINGLE, _VECTOR),
    ),
    _built_in("EnvPool", "envpool", "envpool:Pong-v5", "envpool.python.envpool:EnvPoolMixin"),
    _built_in("Gymnasium vector", "gymnasium.vector", None, _VECTOR, options=_MASKS),
    _built_in("DI-engine", "ding", "ding:cartpole", "ding.envs.env.base_env:BaseEnv"),
    _built_in("Gymnasium", "gymnasium.quirks", "CartPole-v1", _SINGLE, options=_MASKS),
    _built_in(
        "Crafter",
        "crafter",
        "crafter:CrafterReward-v1",
        "crafter.env:Env",
        "crafter.recorder:Recorder",
        extra=None,
    ),
    _built_in("old Gym", "gym", "gym:MountainCar-v0", "gym.core:Env", options=_MASKS),
    _built_in("Atari preset", "atari", "atari:Pong-v5", package="ale_py"),
    _built_in("dm_env", "dm_control", "dm_control:cartpole/swingup", "dm_env:Environment"),
    _built_in(
        "PettingZoo",
        "pettingzoo",
        "pettingzoo:classic/chess-v6",
        "pettingzoo.utils.env:AECEnv",
        "pettingzoo.utils.env:ParallelEnv",
        options=("critic", "hold_departed"),
    ),
    _built_in(
        "OpenSpiel",
        "openspiel.source",
        "openspiel:leduc_poker",
        "pyspiel:Game",
        "gymbal.sources.openspiel.source:Matches",
        package="pyspiel",
    ),
    _built_in(
        "robosuite",
        "robosuite",
        "robosuite:Lift",
        "robosuite.environments.base:MujocoEnv",
        "robosuite.wrappers.wrapper:Wrapper",
        "libero.libero.envs.env_wrapper:ControlEnv",
    ),
    _built_in(
        "Flatland",
        "flatland.source",
        "flatland:sparse",
        "flatland.envs.rail_env:RailEnv",
        options=("hold_departed",),
        seeds_global_random=True,
    ),
    _built_in("gymnax", "gymnax", "gymnax:CartPole-v1", *gymnax.CLASSES, is_stateless=True),
    _built_in("Pgx", "pgx", "pgx:chess", "pgx.core:Env", is_stateless=True),
    _built_in("Brax", "brax", "brax:ant", "brax.envs.base:Env", is_stateless=True),
    _built_in(
        "MuJoCo Playground",
        "playground",
        "playground:CartpoleBalance",
        "mujoco_playground._src.mjx_env:MjxEnv",
        package="mujoco_playground",
        is_stateless=True,
    ),
    _built_in("mjlab", "mjlab", "mjlab:Mjlab-Cartpole-Balance", "mjlab.envs:ManagerBasedRlEnv"),
    _built_in("compiled", "compiled", "compiled:CartPole-v1", package="numba", extra=None),
)


def kinds() -> tuple[Kind, ...]:
    """The kinds of the installed packages, and then gymbal's own."""
    return _installed_kinds(tuple(sys.path)) + _BUILT_IN


@lru_cache(1)
def _installed_kinds(_search_path: tuple[str, ...]) -> tuple[Kind, ...]:
    found = []
    for entry in metadata.entry_points(group="gymbal.kinds"):
        try:
            if not isinstance(kind := entry.load(), Kind):
                raise TypeError(f"it is {type(kind).__name__}, not a gymbal.sources.Kind")
            found.append(kind)
        except Exception as error:  # one broken package must not stop every other simulator
            warnings.warn(f"the kind of simulator {entry.value} is left out: {error!r}", stacklevel=1)
    return tuple(found)


def kind_of(simulator: Any) -> Kind | None:
    if gymnax.is_pair(simulator):
        simulator = simulator[0]
    for kind in kinds():
        is_wrapper = is_a(simulator, *kind.inside)
        if is_a(simulator, *kind.classes) or (
            is_wrapper and is_a(getattr(simulator, "unwrapped", None), *kind.classes)
        ):
            return kind
    return None


def is_live(source: object) -> bool:
    return isinstance(source, Env) or kind_of(source) is not None


def find(name: str, kwargs: Mapping[str, Any]) -> Maker | BatchedFactory | Simulator:
    """The maker, factory or compiled Simulator of an id."""
    prefix, colon, rest = name.partition(":")
    if colon:
        if kind := next((kind for kind in kinds() if kind.prefix == prefix), None):
            module = importlib.import_module(kind.module)
            found: Maker | BatchedFactory | Simulator = module.find(rest, kwargs)
            return found
        if plugin := next(iter(metadata.entry_points(group="gymbal.sources", name=prefix)), None):
            return maker(partial(plugin.load(), rest), kwargs)
        if prefix and not is_module(prefix):
            error = unknown("prefix", prefix, prefixes())
            raise UsageError(f"{name!r} starts with no known prefix or importable module: {error}")
    return GymnasiumId.find(name, kwargs, compiled.IDS)


def prefixes() -> list[str]:
    """All that an id may have before its colon, but for modules."""
    plugins = metadata.entry_points(group="gymbal.sources")
    return [*(kind.prefix for kind in kinds() if kind.prefix), *(plugin.name for plugin in plugins)]


def is_module(name: str) -> bool:
    """Whether the package of a dotted name is installed. It is not imported."""
    package = name.partition(".")[0]
    return package in sys.modules or (bool(package) and find_spec(package) is not None)


def maker(function: Callable[..., Any], kwargs: Mapping[str, Any]) -> Maker:
    """A maker that gives each simulator containers of its own, so that worlds cannot meet through one."""
    return lambda: function(**copy_containers(dict(kwargs)))


def build(make: Maker, options: Options) -> Part:
    """Make one simulator, and return its adapter."""
    before = random.getstate()
    with outside_inference_mode():
        simulator = make()
        if isinstance(simulator, Simulator):
            options.require_only("hold_departed")
            return build_batch(Plan(simulator, 1, holds_departed=options.hold_departed))
        if isinstance(simulator, Env):
            spec = getattr(simulator, "spec", None)
            options.require_only(*(["hold_departed"] if getattr(spec, "holds_departed", False) else []))
            return _checked(simulator, options)
        if (kind := kind_of(simulator)) is None:
            raise unsupported(simulator)
        if kind.seeds_global_random:
            random.setstate(before)
        options.require_only(*kind.options)
        part = importlib.import_module(kind.module).adapt(simulator, options)
    if isinstance(part, Env):
        return _checked(part, options, is_ours=True)
    if not isinstance(part, World | Game):
        raise UsageError(f"{kind.module}.adapt returned {type(part).__name__}, not a World, a Game or an Env")
    return part


def _checked(env: Env, options: Options, is_ours: bool = False) -> Env:
    """`env`, inside a layer that checks its calls and results unless it does so itself."""
    require_env(env, "make")
    if isinstance(env, BatchEnv):
        return env
    if is_jax_device(env.spec.device) and env._call_status.validates and not options.check_values:
        return env  # it checks its own calls, and stays pure
    return UserEnv(env) if env.spec.device is None else DeviceEnv(env, options.check_values, is_ours)


def unsupported(source: object) -> UsageError:
    names = ", ".join(kind.name for kind in kinds() if kind.classes)
    return UsageError(
        f"{type(source).__name__} is not a simulator of a known kind: {names}, a compiled Simulator or a "
        "gymbal Env. Give one of these, a function that returns one, or an id: `gymbal sources` lists them"
    )
