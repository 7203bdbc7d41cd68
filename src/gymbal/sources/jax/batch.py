"""The one jitted function of a batch of JAX worlds, which steps some of them and restarts some."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gymbal.arrays.backend import Tensor, by_row
from gymbal.arrays.tree import Tree
from gymbal.core.step import MOVE_REWARD
from gymbal.sources.jax.world import Arrays, PureWorld

_GROUPS = 16
"""A costly reset is made for a sixteenth of the worlds at a time."""


class Request(NamedTuple):
    """What one call asks for. All calls share one compiled program, so they agree in every bit."""

    moves: Tensor
    """`[num_envs]` bool: the worlds that step, unless they are done."""
    starts: Tensor
    """`[num_envs]` bool: the worlds that are reset after that."""
    restarts: Tensor
    """One bool: so are all worlds that are done by then."""
    keys: Tensor
    is_seeded: Tensor
    """`[num_envs]` bool: if this world is reset, it takes its entry of `keys`."""


def advance(
    world: PureWorld, has_cheap_reset: bool, worlds: Arrays, params: Arrays, actions: Tree, request: Request
) -> tuple[Arrays, Arrays, Arrays]:
    """The next `worlds`, the fields of the step's Step, and those of the reset's but for its observation.

    That is the one in `worlds`, which goes by row. To write a large one twice would show in the time.
    """
    num_envs, step, start = len(request.moves), jax.vmap(world.step), jax.vmap(world.start)
    actions, observation = jax.tree.map(
        lambda x: x.reshape(num_envs, len(x) // num_envs, *x.shape[1:]), (actions, worlds["observation"])
    )
    before = worlds | {"observation": observation}
    moves, idle = request.moves & ~before["done"], _idle(step, before, actions, params)
    blank = partial(jax.tree.map, jnp.zeros_like, idle)  # `idle` itself would be copied for the other branch
    moved = jax.lax.cond(request.moves.any(), lambda: step(before, actions, params), blank)
    if has_cheap_reset:
        worlds, events = choose(moves, moved, idle)
    else:  # mostly all worlds move, and unlike `cond`, a loop of no rounds copies nothing
        rounds = (~moves).any().astype(np.int32)
        worlds, events = jax.lax.fori_loop(0, rounds, lambda _, moved: choose(moves, moved, idle), moved)
    stepped = _step_fields(worlds, events) | {"observation": _by_row(worlds["observation"])}

    starts = request.starts | (request.restarts & worlds["done"])
    worlds["key"] = choose(starts & request.is_seeded, request.keys, worlds["key"])
    waiting = _idle(start, worlds, params)
    if has_cheap_reset:
        worlds, events = choose(starts, start(worlds, params), waiting)
    else:
        worlds, events = _start_in_groups(start, starts, waiting, params)
    started = _step_fields(worlds, events)
    if world.starts_plainly:  # the caller has these zeros, and each result of a call takes time
        del stepped["first"], started["reward"], started["terminated"], started["truncated"]
    return worlds | {"observation": _by_row(worlds["observation"])}, stepped, started


def choose(where: Tensor, chosen: Any, other: Any) -> Any:
    """A pytree of `chosen` in the worlds of the mask `where`, and of `other` in the rest."""
    return jax.tree.map(lambda new, old: jnp.where(by_row(where, old), new, old), chosen, other)


def _idle(move: Callable[..., Any], worlds: Arrays, *args: Any) -> tuple[Arrays, Arrays]:
    """What stands for the result of `move` in a world that is left alone."""
    _, events = jax.eval_shape(move, worlds, *args)
    return worlds, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), events)


def _start_in_groups(start: Callable[..., Any], where: jax.Array, waiting: Any, params: Arrays) -> Any:
    """Reset the worlds in `where`, a few at a time, so that the work follows their number."""
    size = -(-len(where) // _GROUPS)
    (queue,) = jnp.nonzero(where, size=size * _GROUPS, fill_value=len(where))

    def start_group(number: jax.Array, result: Any) -> Any:
        group = queue.reshape(_GROUPS, size)[number]  # the last is filled up with a world that is dropped
        started = start(*jax.tree.map(lambda x: x.at[group].get(mode="clip"), (result[0], params)))
        return jax.tree.map(lambda x, new: x.at[group].set(new, mode="drop"), result, started)

    return jax.lax.fori_loop(0, -(-where.sum() // size), start_group, waiting)


def _step_fields(worlds: Arrays, events: Arrays) -> Arrays:
    nobody = jnp.zeros_like(events["valid"])
    acting = worlds.get("acting", ~worlds["done"][:, None])
    fields: Arrays = events | {"acting": acting, "legal": worlds.get("legal"), "crashed": nobody}
    if MOVE_REWARD in fields:
        fields["info"] = fields["info"] | {MOVE_REWARD: fields.pop(MOVE_REWARD), f"_{MOVE_REWARD}": ~nobody}
    return {"world_done": worlds["done"], **_by_row(fields)}


def _by_row(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)
