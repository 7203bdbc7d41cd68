"""`get_attr`, `set_attr` and `call` on simulators in this process.

A name may have dots. Each part is sought in the object before it, and in whatever that object wraps.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from gymbal._utils.copying import copy_containers
from gymbal.arrays.backend import Array, as_numbers
from gymbal.core.errors import UsageError
from gymbal.sources._common.calls import guard
from gymbal.sources._common.introspection import layers_of

if TYPE_CHECKING:
    from gymbal.sources._common.adapter import Adapter

MISSING: Any = object()


def find_attribute(env: Any, name: str, default: Any = MISSING) -> Any:
    """The value of the dotted `name`, from the outermost layer that has it."""
    for part in name.split("."):
        values = (getattr(layer, part, MISSING) for layer in layers_of(env))
        if (env := next((value for value in values if value is not MISSING), MISSING)) is MISSING:
            return default
    return env


def find_holder(env: Any, name: str) -> Any:
    """The object on which the last part of `name` must be set. Returns MISSING if none has it."""
    path, _, last = name.rpartition(".")
    if (parent := find_attribute(env, path) if path else env) is MISSING:
        return MISSING
    # Wrappers forward reads but not writes: a value set on one would never reach the simulator.
    layers = layers_of(parent)
    owner = next((layer for layer in layers if _takes_writes(layer, last)), MISSING)
    if owner is MISSING:
        return next((layer for layer in reversed(layers) if hasattr(layer, last)), MISSING)
    return owner


def no_attribute(name: str, way_out: str = "") -> UsageError:
    return UsageError(f"the simulator has no attribute {name!r}{way_out}")


def answer(
    method: str,
    args: tuple[Any, ...],
    adapters: Sequence[Adapter],
    where: Array,
    running: memoryview | None = None,
) -> list[Any]:
    """Do `method` in the adapters that `where` chooses. A name that any of them lacks changes none.

    `args` are those of `BatchEnv._rpc`, and `running` is the batch's note of which world's code runs.
    """
    name, chosen, each = args[0], np.flatnonzero(where).tolist(), method == "set_each"
    method = "set_attr" if each else method  # as errors name it

    def run(world: int, do: Callable[..., Any], *given: Any) -> Any:
        marker = [-1] if running is None else running
        marker[0] = world
        try:
            return guard(f"{method}({name!r})", do, *given, world=world)
        finally:
            marker[0] = -1

    if method == "set_attr":
        given = {world: args[1][world] if each else args[1] for world in chosen}
        _set_all(run, adapters, given, name, create=args[2], each=each)
        return []
    values = [run(world, find_attribute, adapters[world].env, name) for world in chosen]
    if any(value is MISSING for value in values):
        raise no_attribute(name)
    if method == "get_attr":
        return list(map(copy_containers, values))
    if not all(map(callable, values)):
        raise UsageError(f"the simulator's {name!r} is not a method: read it with get_attr")
    results = []
    for world, function in zip(chosen, values, strict=True):
        call = partial(function, *copy_containers(args[1]), **copy_containers(args[2]))
        results.append(copy_containers(run(world, call)))
    return results


def _set_all(
    run: Callable[..., Any],
    adapters: Sequence[Adapter],
    values: dict[int, Any],
    name: str,
    create: bool,
    each: bool,
) -> None:
    path, _, last = name.rpartition(".")
    holders = {world: run(world, _holder_in, adapters[world], name, create) for world in values}
    if any(type(holder) is dict for holder in holders.values()):
        raise UsageError(f"the simulator's {path!r} is a dict, and a key is no attribute: set it as a whole")
    if any(holder is MISSING for holder in holders.values()):
        if create:
            raise no_attribute(path, f", in which to create {last!r}")
        raise no_attribute(name, ": check its spelling, or pass create=True to make it")
    if each:
        may_leak = len(adapters) > 1 and any(name not in adapters[x].set_attr_log.unshared for x in holders)
    else:
        may_leak = len(adapters) > len(holders)
    if may_leak and path:
        _require_own_holders(run, adapters, holders, name, each)

    def read(world: int) -> Any:
        return run(world, _read_numbers, adapters[world].env, name)

    # A property may write to an object that worlds share, which shows only in what they then read.
    is_watched = may_leak and any(last not in getattr(x, "__dict__", ()) for x in holders.values())
    watched = range(len(adapters)) if is_watched else ()
    expected = {world: read(world) for world in watched if world not in holders}
    latest = None
    for world, holder in holders.items():
        run(world, adapters[world].set_attr_log.set, adapters[world].env, holder, name, values[world])
        if path and not run(world, _is_kept, adapters[world].env, name, holder):
            raise UsageError(f"the simulator's {path!r} is a new copy at each look: set it as a whole")
        if is_watched:
            expected[world] = latest = read(world)
    others = [world for world, numbers in expected.items() if numbers != latest] if latest else []
    for world in others:
        if read(world) == latest:
            raise UsageError(
                f"world {world} has got another world's {name!r}, since they share the object that holds it: "
                "let each simulator make its own"
            )
    if each and (others or not latest):  # equal values prove nothing
        for world in holders:
            adapters[world].set_attr_log.unshared.add(name)


def _require_own_holders(
    run: Callable[..., Any], adapters: Sequence[Adapter], holders: dict[int, Any], name: str, each: bool
) -> None:
    """Refuse to write to an object that a world shares with one that is to get another value, or none."""
    path = name.rpartition(".")[0]
    owners = {id(holder): world for world, holder in reversed(holders.items())}
    for world, adapter in enumerate(adapters):
        held = holders[world] if world in holders else run(world, find_attribute, adapter.env, path)
        if owners.get(id(held), world) != world and (each or world not in holders):
            raise UsageError(f"world {world} shares the object {path!r}, so it would get {name!r} too")


def _read_numbers(env: Any, name: str) -> bytes | None:
    with suppress(Exception):  # a property may be unreadable before the first reset
        if (numbers := as_numbers(find_attribute(env, name, None))) is not None:
            return bytes(numbers.tobytes())
    return None


def _holder_in(adapter: Adapter, name: str, create: bool) -> Any:
    holder, path = find_holder(adapter.env, name), name.rpartition(".")[0]
    if holder is MISSING:
        parent = find_attribute(adapter.env, path) if path else adapter.unwrapped
        return parent if create or type(parent) is dict else MISSING
    return holder


def _is_kept(env: Any, name: str, holder: Any) -> bool:
    """Whether `holder` is the simulator's own object or a view of it, as MuJoCo's are, and not a copy."""
    if (again := find_holder(env, name)) is holder:
        return True
    last = name.rpartition(".")[2]
    ours, theirs = getattr(holder, last), getattr(again, last, MISSING)
    is_comparable = isinstance(ours, int | float | str | tuple | np.ndarray | np.generic)
    return theirs is not MISSING and (not is_comparable or data_equivalence(ours, theirs, exact=True))


def _takes_writes(layer: Any, name: str) -> bool:
    found = inspect.getattr_static(layer, name, MISSING)
    return found is not MISSING and not (isinstance(found, property) and found.fset is None)
