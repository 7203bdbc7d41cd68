"""SB3's seeds and options, of which each row has its own, as resets of an Env."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from gymbal.arrays.backend import Array
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.core.step import Info


def group_options(
    spec: Spec, by_row: Sequence[Info | None], seeds: Sequence[int | None]
) -> list[tuple[Info, Array]]:
    """The distinct options, each with the `[num_envs]` mask of its worlds: a reset takes only one."""
    if len(by_row) != spec.rows:
        raise UsageError(f"set_options needs one dict, or {spec.rows} of them, not {len(by_row)}")
    distinct, kinds = list[Info](), list[int]()
    for options in (each or {} for each in by_row):
        same = (k for k, x in enumerate(distinct) if x is options or data_equivalence(x, options, exact=True))
        kinds.append(next(same, len(distinct)))
        if kinds[-1] == len(distinct):
            distinct.append(options)
    by_world = np.reshape(kinds, (spec.num_envs, -1))
    if (by_world != by_world[:, :1]).any():
        raise UsageError("the agents of a world are reset together: give their rows the same options")
    is_seeded = any(seed is not None for seed in seeds)
    if len(distinct) > 1 and not (spec.can_reset and (spec.can_reseed or not is_seeded)):
        raise UsageError("these worlds cannot be reset or seeded one by one: give set_options one dict")
    return [(options, by_world[:, 0] == kind) for kind, options in enumerate(distinct)]
