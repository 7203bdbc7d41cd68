"""The arrays of a Step, as columns of two blocks of memory that a kernel fills from the worlds' records.

Observations have a block of their own, so that a caller who keeps rewards does not keep pictures too.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from gymbal.arrays.backend import CACHE_LINE, Array
from gymbal.arrays.buffer_pool import Arrays, empty_block, view_recycler
from gymbal.batch.layout import Layout
from gymbal.compiled.layouts import find_field, leaf_paths
from gymbal.core.spec import Spec
from gymbal.core.step import MOVE_REWARD, Step

_new_step = object.__new__


class Column(NamedTuple):
    """One array of a Step, and where a world's record has its `entries`, which lie `stride` apart."""

    dtype: np.dtype[Any]
    offset: int
    entries: int
    stride: int


class Columns(NamedTuple):
    """The columns of each block, and the keys of info, whose columns come last."""

    observation: list[Column]
    rest: list[Column]
    info: list[str]


@cache
def columns_of(world: np.dtype[Any]) -> Columns:
    """The columns of a `record_dtype`."""
    row, agents = world["_rows"].base, world["_status"].shape[0]

    def column(*path: str) -> Column:
        return Column(*find_field(world, ("_rows", *path)), agents, row.itemsize)

    rest = [column("outcome", name) for name in ("reward", "valid", "first", "terminated", "truncated")]
    rest += [column("outcome", "crashed"), column("acting"), Column(*find_field(world, ("_done",)), 1, 0)]
    rest += [column("legal")] if "legal" in (row.names or ()) else []
    info: dict[str, Column] = {}
    for name in row["outcome"]["info"].names or ():
        info |= {name: column("outcome", "info", name), f"_{name}": column("outcome", "valid")}
    if agents > 1:
        info |= {MOVE_REWARD: column("outcome", MOVE_REWARD), f"_{MOVE_REWARD}": column("exists")}
    observation = [column("observation", *path) for path in leaf_paths(row["observation"])]
    return Columns(observation, [*rest, *info.values()], list(info))


def column_starts(columns: Sequence[Column], num_envs: int) -> list[int]:
    """The byte at which each column begins in its block, and then the block's size."""
    sizes = [num_envs * column.entries * column.dtype.itemsize for column in columns]
    return list(accumulate((size + -size % CACHE_LINE for size in sizes), initial=0))


class Outputs:
    """A pool of the blocks that a kernel fills, and the Steps whose arrays they are."""

    def __init__(self, spec: Spec, world: np.dtype[Any]) -> None:
        columns, layout = columns_of(world), Layout("observation", spec.observation_space)
        self._layout, self._is_masked, self._info_keys = layout, spec.masked, columns.info
        shapes = [leaf.shape for leaf in layout.leaves]
        self._new_observation = view_recycler(partial(_new_block, columns.observation, shapes, spec.num_envs))
        shapes = [column.dtype.shape for column in columns.rest]
        self._new_rest = view_recycler(partial(_new_block, columns.rest, shapes, spec.num_envs))

    def new(self) -> tuple[Step, Array, Array]:
        """A Step that is not filled in yet, and its two blocks."""
        ((observation,), leaves), ((rest,), views) = self._new_observation(), self._new_rest()
        step = _new_step(Step)  # keyword arguments would triple its cost
        # fmt: off
        (
            step.reward, step.valid, step.first, step.terminated, step.truncated,
            step.crashed, step.acting, step.world_done, *others,
        ) = views
        # fmt: on
        step.observation = self._layout.build(leaves)
        step.raw_reward, step.legal = step.reward, others.pop(0) if self._is_masked else None
        step.info = dict(zip(self._info_keys, others)) if others else {}  # noqa: B905
        return step, observation, rest


def _new_block(columns: list[Column], shapes: list[tuple[int, ...]], num_envs: int) -> tuple[Arrays, Arrays]:
    """A new block, and a view of each column in it. `shapes` are those of one entry."""
    *starts, size = column_starts(columns, num_envs)
    block = empty_block((size,), np.dtype(np.uint8))
    views = [
        np.ndarray((num_envs * column.entries, *shape), column.dtype.base, block, start)
        for column, shape, start in zip(columns, shapes, starts, strict=True)
    ]
    return (block,), tuple(views)
