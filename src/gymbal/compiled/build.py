"""The choice of a simulator's batch, and the memory that it needs."""

from __future__ import annotations

import numpy as np

from gymbal._utils.resources import available_memory
from gymbal.batch.memory import array_bytes, require_memory
from gymbal.compiled.batch import CompiledBatch
from gymbal.compiled.layouts import least_bytes, scalar_dtype
from gymbal.compiled.plan import Plan, runs_as_python
from gymbal.core.errors import UsageError

_SURELY_FITS = 2**24
"""Fewer bytes than this are not worth asking the system about."""


def build_batch(plan: Plan) -> CompiledBatch:
    check_plan(plan)
    # These import Numba, which is slow.
    from gymbal.compiled.record_batch import RecordBatch
    from gymbal.compiled.scalar_batch import ScalarBatch

    if plan.simulator.model:
        from gymbal.compiled.mujoco.batch import MujocoBatch

        return MujocoBatch(plan)
    return (ScalarBatch if plan.simulator.is_scalar and not runs_as_python() else RecordBatch)(plan)


def check_plan(plan: Plan) -> None:
    """Refuse a batch that would not fit into memory, or an option that does not suit its simulator."""
    simulator, seeds_and_masks = plan.simulator, 64
    if plan.holds_departed and not simulator.is_game:
        raise UsageError("hold_departed is for simulators with several agents")
    size = (
        scalar_dtype(simulator).itemsize
        if simulator.is_scalar
        else least_bytes(simulator, plan.holds_departed)
    )
    if simulator.model:
        from gymbal.compiled.mujoco.fields import kept_fields, record_fields

        size += np.dtype(record_fields(simulator.model, kept_fields(simulator))).itemsize
    copies = 2 if plan.tolerates_faults else 1
    each = copies * size + array_bytes(plan.spec()) + seeds_and_masks
    if plan.num_envs * each > _SURELY_FITS:
        require_memory(plan.num_envs, each, available_memory())
