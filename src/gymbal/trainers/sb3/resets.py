"""SB3's options, of which each row has its own, as resets of an Env."""

from __future__ import annotations

from collections.abc import Sequence

from gymnasium.utils.env_checker import data_equivalence

from gymbal.arrays.backend import Array
from gymbal.arrays.info import Info
from gymbal.core.errors import UsageError
from gymbal.core.spec import Spec
from gymbal.trainers._common.subsets import whole_worlds


def group_options(
    spec: Spec, by_row: Sequence[Info | None], seeds: Sequence[int | None]
) -> list[tuple[Info, Array]]:
    """The distinct options, each with the `[num_envs]` mask of its worlds: a reset takes only one."""
    if len(by_row) != spec.rows:
        raise UsageError(f"set_options needs one dict, or {spec.rows} of them, not {len(by_row)}")
    groups: list[tuple[Info, list[int]]] = []
    for row, given in enumerate(by_row):
        options = given or {}
        for known, rows in groups:
            if known is options or data_equivalence(known, options, exact=True):
                rows.append(row)
                break
        else:
            groups.append((options, [row]))
    way_out = "they are reset together, so give their rows the same options"
    wheres = [
        whole_worlds(rows, spec.num_envs, len(spec.agents), "set_options", way_out) for _, rows in groups
    ]
    is_seeded = any(seed is not None for seed in seeds)
    if len(groups) > 1 and not (spec.can_reset and (spec.can_reseed or not is_seeded)):
        raise UsageError("these worlds cannot be reset or seeded one by one: give set_options one dict")
    return [(options, where) for (options, _), where in zip(groups, wheres, strict=True)]
