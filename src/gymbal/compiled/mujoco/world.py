"""`world.simulate` and `world.forward`, in compiled code and in plain Python."""

from __future__ import annotations

from typing import Any

import numba
from numba import types
from numba.extending import overload_method, register_model

from gymbal.arrays.backend import Array
from gymbal.compiled.codegen.plain import PlainWorld
from gymbal.compiled.codegen.world import RecordModel, WorldType
from gymbal.compiled.mujoco.machine import ADDRESS, c_function
from gymbal.compiled.mujoco.physics import FORWARD, RESTART, compiled_request


class PhysicsError(Exception):
    """A request to MuJoCo failed. The thread's `Scratch` can say why."""


_request = (
    compiled_request().ctypes
    if numba.config.DISABLE_JIT
    else c_function("gymbal_mujoco_request", types.int64(ADDRESS, types.int64), compiled_request().address)
)


def simulate(world: Any, steps: float = 1) -> None:
    """Take so many of MuJoCo's steps."""
    if not (steps >= 0 and steps == int(steps)):
        raise ValueError("simulate takes a whole number of steps, which is not negative")
    if steps and _request(world._job, int(steps)):
        raise PhysicsError


def forward(world: Any) -> None:
    """Compute all that follows from the state, without taking a step."""
    if _request(world._job, FORWARD):
        raise PhysicsError


def _restart(world: Any) -> None:
    if _request(world._job, RESTART):
        raise PhysicsError


class SimulationType(WorldType):
    """The Numba type of a world with a model. Other worlds may have fields with its methods' names."""


register_model(SimulationType)(RecordModel)
overload_method(SimulationType, "simulate", strict=False)(lambda world, steps=1: simulate)
overload_method(SimulationType, "forward", strict=False)(lambda world: forward)
overload_method(SimulationType, "_restart", strict=False)(lambda world: _restart)


class _PlainWorld(PlainWorld):
    """A world with a model, in plain Python."""

    simulate, forward, _restart = simulate, forward, _restart


def plain_world_at(kind: Any, table: Array, tile: int, lane: int) -> PlainWorld:
    return _PlainWorld(table.reshape(-1, kind.dtype.itemsize // 8)[tile], kind.dtype)
