"""A stack of layers under a JAX trace, with its state swapped in and read back. Importing this loads JAX."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gymbal.arrays.backend import Tensor
from gymbal.arrays.jax import to_jax_array
from gymbal.arrays.tracing import carrying_state
from gymbal.arrays.tree import Tree
from gymbal.core.errors import UsageError
from gymbal.core.layers import unsaved_names
from gymbal.state.rollback import Rollback

Carry = TypeVar("Carry")
StackState: TypeAlias = dict[str, dict[str, Tree]]
"""For each layer by its name, its `row_state`, `world_state` and `shared_state`."""

_KINDS = ("row_state", "world_state", "shared_state")


class ImpureError(UsageError):
    """A layer keeps state that a trace cannot carry."""


def layers_of(env: Any) -> dict[str, Any]:
    """Each layer by a name such as "2 Monitor", from the innermost. A source's own layers are among them."""
    stack = env._stack()
    if stack[0]._depth:
        stack = [*layers_of(stack[0].env).values(), *stack]
    return {f"{number} {type(layer).__name__}": layer for number, layer in enumerate(stack)}


def read_state(env: Any) -> StackState:
    """The state of all layers, as JAX arrays."""
    state = {}
    with carrying_state():
        for name, layer in layers_of(env).items():
            try:
                state[name] = jax.tree.map(_as_array, {kind: getattr(layer, kind) for kind in _KINDS})
            except TypeError as error:
                raise ImpureError(
                    f"the state of {type(layer).__name__} is not all arrays that JAX can hold"
                ) from error
    return state


def write_state(env: Any, state: StackState, run: str = "") -> None:
    """Give the layers the parts of their state that `state` has."""
    with carrying_state(run):
        for name, layer in layers_of(env).items():
            for kind, entries in state[name].items():
                own = getattr(layer, kind)  # other attributes may refer to this dict
                own.clear()
                own.update(jax.tree.map(lambda x: x, entries))
                setattr(layer, kind, own)


def watch(env: Any, others: Mapping[str, Any]) -> Rollback:
    """A Rollback that watches `others`, and all that the layers have beside their state."""
    layers = layers_of(env)
    unsaved = {id(layer): unsaved_names(layer) for layer in layers.values()}
    states = [vars(layer)[kind] for layer in layers.values() for kind in _KINDS if kind in vars(layer)]
    return Rollback({**layers, **others}, lambda obj: unsaved.get(id(obj), ()), states)


@contextmanager
def swapped(env: Any, state: StackState) -> Iterator[None]:
    """A context in which the layers have `state`, as after a restore. Afterwards they are as they were.

    It raises ImpureError if anything else of theirs has changed, since a compiled call would not repeat that.
    """
    generators = {
        "the generator of np.random": np.random.get_bit_generator(),  # type: ignore[attr-defined]
        "the generator of random": random.random.__self__,  # type: ignore[attr-defined]
    }
    rollback = watch(env, generators)
    _refuse(rollback.iterators)
    try:
        write_state(env, state)
        carried = set(rollback.changes())
        for layer in layers_of(env).values():
            layer._call_status.refusal = layer._call_status.world_done = None
            layer._note_restore()
        with carrying_state():
            yield
        _refuse(path for path in rollback.changes() if path not in carried)
    finally:
        rollback.undo()


def traced_while_loop(
    env: Any, condition: Callable[[Carry], Tensor], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`lax.while_loop`, with the state of `env` beside the carry."""

    def run_body(both: tuple[StackState, Carry]) -> tuple[StackState, Carry]:
        with swapped(env, both[0]):
            result = body(both[1])
            return read_state(env), result

    state, carry = jax.lax.while_loop(lambda both: condition(both[1]), run_body, (read_state(env), carry))
    write_state(env, state)
    env._call_status.world_done = None
    return carry


def _refuse(paths: Iterable[str]) -> None:
    for path in paths:
        name = path.lstrip("0123456789 ")
        raise ImpureError(f"{name} changes, but is not in `row_state`, `world_state` or `shared_state`")


def _as_array(x: Any) -> Tensor:
    """A JAX array of a fixed dtype. A weak one would make the next call compile again."""
    if not isinstance(x, jax.Array) and not isinstance(x := to_jax_array(x, jax.devices()[0]), jax.Array):
        raise TypeError(f"JAX cannot hold this array of {x.dtype}")
    return jnp.asarray(x, x.dtype) if getattr(x, "weak_type", False) else x
