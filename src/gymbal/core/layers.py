"""The snapshot of one wrapper or plain Env: its declared arrays, which branch, and its other attributes."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from gymbal.arrays.backend import Array
from gymbal.arrays.branching import choose_worlds
from gymbal.arrays.tree import map_tree
from gymbal.core.arguments import Seeds
from gymbal.core.errors import SnapshotError
from gymbal.core.snapshot import Layer
from gymbal.core.undeclared import find_lengths, length_of, require_declared
from gymbal.core.world_state import WorldIndex
from gymbal.state import get_state, name_parts, prepare_state, reseed
from gymbal.state.ownership import find_own
from gymbal.state.walk import find_learners

if TYPE_CHECKING:
    from gymbal.core.env import Env

_DECLARED = ("row_state", "world_state")

WRAPPERS_OBJECTS: ContextVar[Mapping[str, Any]] = ContextVar("wrappers_objects", default=MappingProxyType({}))
"""During a snapshot or a restore, the objects that the wrappers were built with, by name."""


@dataclass(frozen=True)
class Restore:
    """What one call of `restore` asks of each layer."""

    index: WorldIndex | None
    """The saved world for each world, or None for a whole restore."""
    where: Array
    """`[num_envs]` bool: the worlds that are replaced."""
    seeds: Seeds
    episodes: bool
    moves_copy: bool = False
    """A branch of a batch of copies replaces all worlds of this one by those of another, in their order."""


def find_given(env: Env) -> dict[str, Any]:
    """The objects that a layer has been built with. A restore puts them back, and writes into them."""
    return name_parts(env, unsaved_names(env), _learners(env))


@contextmanager
def naming_objects_of(wrappers: list[Env]) -> Iterator[None]:
    """Set `WRAPPERS_OBJECTS`, so that a simulator still shares them with its wrappers after a restore."""
    named = {f"outer {name}": obj for name, obj in WRAPPERS_OBJECTS.get().items()}
    for number, wrapper in enumerate(wrappers):
        named |= {f"wrapper {number}{name}": obj for name, obj in wrapper._given.items()}
    token = WRAPPERS_OBJECTS.set(named)
    try:
        yield
    finally:
        WRAPPERS_OBJECTS.reset(token)


def save_layer(env: Env, episodes: bool) -> Layer:
    name = type(env).__name__
    attributes = get_state(
        env,
        name,
        skip=unsaved_names(env),
        episodes=episodes,
        leave=_learners(env),
        given=env._given,
        refuses_draws=not _listed(env, "policy_attributes"),  # a policy's draws are its learner's
    )
    declared = get_state(_declared(env), name, episodes=episodes)
    return Layer(name, shared={"attributes": attributes, "lengths": _lengths(env)}, declared=declared)


def prepare_layer(env: Env, layer: Layer, restore: Restore) -> Callable[[], None]:
    """Check that `layer` can be restored, changing nothing. Returns the function that does it."""
    # What the worlds of one copy share moves with them. A wrapper's `shared_attributes` may reach further.
    is_moved = restore.moves_copy and not (env._depth and _shared(env))
    unsaved = unsaved_names(env)
    if takes_attributes := restore.index is None or is_moved:
        write_attributes = prepare_state(
            env, layer.shared["attributes"], layer.name, skip=unsaved, given=env._given, is_branch=is_moved
        )
    else:
        require_declared(layer.name, layer.shared["lengths"], _lengths(env))
    live, states = _declared(env), copy.deepcopy(_declared(env))
    prepare_state(states, layer.declared, layer.name)()
    for kind, state in vars(states).items() if restore.index else ():
        for key, saved in state.items():
            state[key] = _branch(saved, f"{layer.name}.{kind}[{key!r}]", restore)
        if not restore.where.all():
            setattr(states, kind, choose_worlds(restore.where, state, getattr(live, kind)))

    def write() -> None:
        if takes_attributes:
            write_attributes()
        own = find_own(env, unsaved, env._given).union(map(id, env._given.values()))
        for kind, state in vars(states).items():
            _write_into(getattr(env, kind), state, own)
        if restore.seeds:
            _reseed(env, restore.seeds)

    return write


def fixed_settings(env: Env) -> dict[str, str]:
    """The `fixed_attributes` as text, without the addresses that differ among processes."""
    values = {name: getattr(env, name) for name in _listed(env, "fixed_attributes")}
    return {name.lstrip("_"): re.sub(r" at 0x\w+", "", repr(value)) for name, value in values.items()}


def _listed(env: Env, kind: str) -> list[str]:
    """The names that the classes of `env` list under `kind`."""
    return [name for owner in (*type(env).__mro__, env) for name in vars(owner).get(kind, ())]


def _shared(env: Env) -> list[str]:
    """The attributes that a layer has declared as shared by all worlds."""
    return _listed(env, "shared_attributes") + (["shared_state"] if vars(env).get("shared_state") else [])


def unsaved_names(env: Env) -> list[str]:
    layers = [name for name, value in list(vars(env).items()) if env._shares_stack(value)]
    return [*layers, *_listed(env, "unsaved_attributes"), *_listed(env, "fixed_attributes")]


def _learners(env: Env) -> list[Any]:
    policies = (getattr(env, name, None) for name in _listed(env, "policy_attributes"))
    return [learner for policy in policies for learner in find_learners(policy)]


def _declared(env: Env) -> SimpleNamespace:
    return SimpleNamespace(**{kind: getattr(env, kind) for kind in _DECLARED})


def _branch(saved: Any, path: str, restore: Restore) -> Any:
    index = restore.index
    assert index is not None

    def take(entries: Any) -> Any:
        if entries is None:
            return None
        if not length_of(entries) or len(entries) % index.num_envs:
            raise SnapshotError(f"{path} cannot branch, since it has no entry for each world or row")
        taken = index.take(entries)
        for place in range(len(taken)) if _holds_objects(taken) else ():
            taken[place] = copy.deepcopy(taken[place])  # or two branches would share one
        return taken

    return map_tree(take, saved)


def _write_into(state: dict[str, Any], new: dict[str, Any], own: set[int]) -> None:
    """Fill the dict, and those of its `own` arrays that fit, in place: other attributes may refer to them."""
    for key in state.keys() - new.keys():
        del state[key]
    for key, value in new.items():
        old: Any = state.get(key)
        fits = type(old) is type(value) is list
        if type(old) is type(value) is np.ndarray:
            fits = old.flags.writeable and (old.shape, old.dtype) == (value.shape, value.dtype)
        if fits and id(old) in own:
            old[:] = value
        else:
            state[key] = value


def _reseed(env: Env, seeds: list[int | None]) -> None:
    """Reseed each world's generators. Those that all worlds share are reseeded only with all of them."""
    salt = (env._depth + 1) << 96  # keeps the streams of two layers apart
    if None not in seeds:
        reseed(env, (seeds[0] or 0) + 2 * salt, skip=[*unsaved_names(env), *_DECLARED], leave=_learners(env))
    columns = list(filter(_holds_objects, _columns(env)))
    for world, seed in enumerate(seeds) if columns else ():
        if seed is not None:
            own = WorldIndex(np.array([world]), len(seeds))
            reseed(SimpleNamespace(entries=[list(own.take(column)) for column in columns]), seed + salt)


def _lengths(env: Env) -> dict[str, bool]:
    sizes = {size for layer in env._stack()[-2:] for size in (layer.spec.rows, layer.spec.num_envs)}
    left_out = {*unsaved_names(env), *_shared(env), *_DECLARED}
    attributes = {name: value for name, value in vars(env).items() if name not in left_out}
    for name in attributes.keys() & _listed(env, "policy_attributes"):
        attributes[name] = _memory_of(attributes[name], find_learners(attributes[name]))
    return find_lengths(attributes, _columns(env), sizes)


def _memory_of(policy: Any, learners: list[Any]) -> SimpleNamespace:
    """The variables of a policy's closure or the attributes of its object, but for the learners."""
    owner = getattr(policy, "__self__", policy)
    found = (
        inspect.getclosurevars(owner).nonlocals
        if inspect.isfunction(owner)
        else getattr(owner, "__dict__", {})
    )
    left_out = set(map(id, learners))
    return SimpleNamespace(**{name: value for name, value in found.items() if id(value) not in left_out})


def _columns(env: Env) -> list[Any]:
    """Each array and list of the declared state."""
    columns: list[Any] = []
    map_tree(columns.append, vars(_declared(env)))
    return columns


def _holds_objects(entries: Any) -> bool:
    return isinstance(entries, list) or (type(entries) is np.ndarray and entries.dtype.hasobject)
