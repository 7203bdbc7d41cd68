"""Calls with a value for each world, for the Envs that take only one value for all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from numpy.typing import ArrayLike

from gymbal.arrays.backend import Array, to_device_of, to_host
from gymbal.arrays.branching import choose_worlds
from gymbal.core.arguments import ResetOptions, WorldOptions, check_options, check_where, options_of
from gymbal.core.errors import UsageError
from gymbal.core.latest import copied_tree
from gymbal.core.status import BROKEN
from gymbal.core.step import Step, step_fields

if TYPE_CHECKING:
    from gymbal.core.env import Env


def only_world(world: int, num_envs: int) -> Array:
    """The mask of one world."""
    mask: Array = np.arange(num_envs) == world
    return mask


def reset_in_groups(
    env: Env,
    reset: Callable[..., Step],
    *,
    options: ResetOptions,
    where: ArrayLike | None = None,
    **kwargs: Any,
) -> Step:
    """One Step of several calls of `reset`: one for all the worlds that have the same options."""
    chosen, options = check_where(where, env.spec.num_envs), check_options(options, env.spec.num_envs)
    groups: list[tuple[WorldOptions, Array]] = []
    for world in np.flatnonzero(chosen).tolist():
        own = options_of(options, world)
        worlds = next((mask for other, mask in groups if data_equivalence(own, other, exact=True)), None)
        if worlds is None:
            groups.append((own, worlds := np.zeros_like(chosen)))
        worlds[world] = True
    if len(groups) < 2:
        return reset(where=where, options=groups[0][0] if groups else None, **kwargs)
    if not env.spec.can_reset:
        raise UsageError("with can_reset=False the worlds restart together: give them the same options")
    fields: dict[str, Any] = {}
    for own, worlds in groups:
        try:
            latest = copied_tree(step_fields(reset(where=worlds, options=own, **kwargs)))
        except UsageError:
            if fields:  # other worlds have restarted unseen
                env._call_status.stop(BROKEN)
            raise
        fields = choose_worlds(worlds, latest, fields) if fields else latest
    return Step(**fields)


def write_entries(column: Any, name: str, values: list[Any], where: Array) -> None:
    """Write the chosen worlds' values into `column`, which must be an array with an entry for each world."""
    if tuple(getattr(column, "shape", ()))[:1] != where.shape:
        raise UsageError(
            f"the worlds share {name!r}: to give each its own, make it an array with an entry for each world"
        )
    worlds, kind = np.flatnonzero(where).tolist(), to_host(column[:0])
    entries = [to_host(values[world]) for world in worlds]
    for world, entry in zip(worlds, entries, strict=True):
        if entry.shape != kind.shape[1:] or not np.can_cast(entry.dtype, kind.dtype, "same_kind"):
            raise UsageError(
                f"world {world}: {name} takes {kind.dtype} of shape {kind.shape[1:]}, not {entry.dtype} of "
                f"shape {entry.shape}"
            )
    for world, entry in zip(worlds, entries, strict=True):
        column[world] = to_device_of(entry.astype(kind.dtype), column)
