"""The calls into MuJoCo for one world, on a thread's own `MjModel` and `MjData`.

They are the same machine code for all simulators, which a table of addresses steers. It runs inside
`mjb_apply`, because MuJoCo would otherwise end the process at an error.
"""

from __future__ import annotations

import copy
from functools import cache
from typing import Any

import numpy as np
from numba import types

from gymbal.arrays.backend import Array
from gymbal.arrays.numba_cache import cached_cfunc
from gymbal.compiled.codegen.world import RecordType
from gymbal.compiled.layouts import find_field
from gymbal.compiled.mujoco.fields import Kept, source_of
from gymbal.compiled.mujoco.library import NativeBatch, address_of, mujoco
from gymbal.compiled.mujoco.machine import ADDRESS, always_compiled, c_function, record_at, words_at

FORWARD, RESTART = 0, -1
"""The requests other than for a number of steps."""
APPLIED = types.none(ADDRESS, ADDRESS, types.intc, ADDRESS)
"""The type of a function for `mjb_apply`: it gets a model, a data, their index, and an argument."""
# For each of Python's own integers, Numba would compile a function anew.
_DATA, _OWN, _READ_ONLY, _APPLIED, _DERIVED = np.arange(len(Kept._fields), dtype=np.int64)
_LOAD, _STORE = np.arange(2, dtype=np.int64)
_ERROR, _WARNING, _WRITE = 1, 2, 3
_WARNINGS = int(mujoco.mjtWarning.mjNWARNING)
_FIRST_FATAL = int(mujoco.mjtWarning.mjWARN_INERTIA) + 1
# MuJoCo prints a warning only while its count is 0. After a divergence it resets all, and counts 1.
_QUIET = 2

_NUMBERS = (
    *("model", "data", "warnings", "copies", "trap", "perform"),  # addresses
    *("needs_forces", "needs_subtrees", "world", "request", "problem", "detail"),
)
JOB = RecordType("job", np.dtype([*((name, np.int64) for name in _NUMBERS), ("parts", np.int64, (6,))]))
"""What a thread needs to serve a request. `world` is the address of the world's record.

`copies` has three numbers for each field: its address in MuJoCo, its offset in the record, and its bytes.
Those of part `i` of `Kept` are the rows `parts[i]` to `parts[i + 1]`.
"""


def _import(name: str) -> Any:
    return c_function(name, types.none(ADDRESS, ADDRESS), address_of(name))


_step, _forward, _reset_data, _set_const = map(
    _import, ("mj_step", "mj_forward", "mj_resetData", "mj_setConst")
)
_check_positions, _check_velocities = map(_import, ("mj_checkPos", "mj_checkVel"))
_find_forces, _find_subtree_velocities = map(_import, ("mj_rnePostConstraint", "mj_subtreeVel"))
_memcpy = c_function("memcpy", ADDRESS(ADDRESS, ADDRESS, types.int64))
_memcmp = c_function("memcmp", types.intc(ADDRESS, ADDRESS, types.int64))
mjb_apply = c_function(
    "mjb_apply",
    types.intc(ADDRESS, ADDRESS, types.intc, ADDRESS, ADDRESS, types.intc),
    address_of("mjb_apply"),
)


class Scratch:
    """One thread's `MjModel` and `MjData`, which serve one world after another."""

    def __init__(self, model: Any, kept: Kept, world: np.dtype[Any]) -> None:
        self.model = copy.copy(model) if kept.own.paths else model
        self.data = mujoco.MjData(self.model)
        self._trap = NativeBatch(1)
        self._fields: list[tuple[str, Array, int]] = []
        """The path of each field, MuJoCo's memory of it, and its offset in a record."""
        self.job = job = np.zeros((), JOB.dtype)
        for index, part in enumerate(kept):
            for path in part.paths:
                if (source := source_of(self.model, self.data, part, path)).size:
                    self._fields.append((path, source, find_field(world, [part.home, *path.split(".")])[1]))
            job["parts"][index + 1] = len(self._fields)
        self._copies = np.array(
            [(each.ctypes.data, at, each.nbytes) for _, each, at in self._fields], np.int64
        )
        job["model"], job["data"] = self.model._address, self.data._address
        job["warnings"], job["copies"] = self.data.warning.lastinfo.ctypes.data, self._copies.ctypes.data
        job["trap"], job["perform"] = self._trap.address, _compiled_perform().address
        job["needs_forces"] = bool({"cacc", "cfrc_int", "cfrc_ext"}.intersection(kept.data.paths))
        job["needs_subtrees"] = bool({"subtree_linvel", "subtree_angmom"}.intersection(kept.data.paths))

    def fill(self, records: Array) -> None:
        """Write MuJoCo's present values into worlds' records, which are uint8 `[worlds, bytes]`."""
        for _, source, offset in self._fields:
            records[:, offset : offset + source.nbytes] = np.frombuffer(source.tobytes(), np.uint8)

    def serve(self, record: Array, request: int) -> bool:
        """Serve a request for the world with this record, which is uint8 `[bytes]`. False means a problem."""
        self.job["world"] = record.ctypes.data
        return not compiled_request().ctypes(self.job.ctypes.data, request)

    def describe_problem(self) -> str:
        """Why the latest request failed."""
        detail = int(self.job["detail"])
        if self.job["problem"] == _ERROR:
            return f"MuJoCo failed: {self._trap.error()}"
        if self.job["problem"] == _WRITE:
            path = self._fields[detail][0]
            return f"world.model.{path} was changed, which needs {path!r} in the simulator's model_fields"
        return f"MuJoCo cannot go on: {mujoco.mju_warningText(detail, self.data.warning.lastinfo[detail])}"


def _perform(_model: int, _data: int, _index: int, address: int) -> None:
    """Serve a job's request, or note its problem."""
    job = record_at(JOB, address)
    _copy_parts(job, _OWN, _OWN, _LOAD)
    _copy_parts(job, _DERIVED, _DERIVED, _LOAD)
    changed = _find_change(job, _READ_ONLY)
    if changed >= 0:
        job.problem, job.detail = _WRITE, changed
        _copy_parts(job, _READ_ONLY, _READ_ONLY, _STORE)  # so that the world can be reset
        return
    if job.request == RESTART:
        _reset_data(job.model, job.data)
        _copy_parts(job, _DATA, _DATA, _STORE)
        return
    if _find_change(job, _APPLIED) >= 0:
        _reset_data(job.model, job.data)
        _set_const(job.model, job.data)
        _copy_parts(job, _OWN, _DERIVED, _STORE)
    _copy_parts(job, _DATA, _DATA, _LOAD)
    for kind in range(_FIRST_FATAL, _WARNINGS):
        words_at(job.warnings)[kind] = _QUIET << 32
    for _ in range(job.request):
        _step(job.model, job.data)
        if _has_warned(job):
            return
    _check_positions(job.model, job.data)  # a step checks only the state before it
    _check_velocities(job.model, job.data)
    if job.request == FORWARD:
        _forward(job.model, job.data)
    elif job.needs_forces:
        _find_forces(job.model, job.data)
    if job.needs_subtrees:
        _find_subtree_velocities(job.model, job.data)
    if not _has_warned(job):
        _copy_parts(job, _DATA, _DATA, _STORE)


@always_compiled
def _copy_parts(job: Any, first: int, last: int, direction: int) -> None:
    copies = words_at(job.copies)
    for row in range(job.parts[first], job.parts[last + 1]):
        theirs, ours, size = copies[3 * row], job.world + copies[3 * row + 1], copies[3 * row + 2]
        if direction == _LOAD:
            _memcpy(theirs, ours, size)
        else:
            _memcpy(ours, theirs, size)


@always_compiled
def _find_change(job: Any, part: int) -> int:
    """The first field of a part in which the record differs from MuJoCo's struct, or else -1."""
    copies = words_at(job.copies)
    for row in range(job.parts[part], job.parts[part + 1]):
        if _memcmp(copies[3 * row], job.world + copies[3 * row + 1], copies[3 * row + 2]):
            return row
    return -1


@always_compiled
def _has_warned(job: Any) -> bool:
    for kind in range(_FIRST_FATAL, _WARNINGS):
        count = words_at(job.warnings)[kind] >> 32  # the second of two ints
        if count and count != _QUIET:
            job.problem, job.detail = _WARNING, kind
            return True
    return False


def _request(address: int, request: int) -> int:
    """Have the job at `address` serve a request. Returns 0 if all went well."""
    job = record_at(JOB, address)
    job.request, job.problem = request, 0
    if mjb_apply(job.trap, 0, 0, job.perform, address, 0):
        job.problem = _ERROR
        _reset_data(job.model, job.data)  # the error has left its stack in use
    return int(job.problem)


@cache
def _compiled_perform() -> Any:
    return cached_cfunc(_perform, APPLIED)


@cache
def compiled_request() -> Any:
    return cached_cfunc(_request, types.int64(ADDRESS, types.int64))
