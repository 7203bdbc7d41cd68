"""The operations on memory that the templates are written in. `plain` has the same ones in Python."""

from __future__ import annotations

import math
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gymbal.arrays.backend import CACHE_LINE
from gymbal.compiled.codegen.world import BYTE_POINTER, WORD, RecordType, is_number, put_number
from gymbal.compiled.layouts import WHOLE, find_field, leaf_paths
from gymbal.compiled.outputs import columns_of
from gymbal.compiled.table import LANES
from gymbal.core.errors import SimulatorError, UsageError

OUTCOME = "step must return (reward, terminated), a number and a bool"


class ResultError(UsageError):
    """The user's function `role` returns the wrong thing. Numba would bury an error of its own class."""

    def __init__(self, role: str, problem: str) -> None:
        super().__init__(problem)
        self.role = role


def demand_numbers(count: int) -> str:
    wanted = f"a tuple of {count} numbers" if count > 1 else "one number"
    return f"observe must return {wanted}"


def demand_nothing(role: str) -> str:
    duty = "set world.reward and world.terminated" if role == "step" else "write into `out`"
    return f"{role} must {duty}, and return nothing"


def nan_in(path: tuple[str, ...]) -> str:
    return f"{'.'.join(('observation', *path)).removesuffix(f'.{WHOLE}')} is NaN"


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    """A pointer to the numbers of a contiguous array, or the bytes of its bools."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(types.uint8 if array.dtype == types.boolean else array.dtype)(array), generate


@intrinsic
def world_at(_: Any, kind: Any, table: Any, tile: Any, lane: Any) -> Any:
    """The world in one lane of a tile."""
    world = kind.instance_type

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if world.lanes > 1:  # the calling loop gets the widest vectors. On Intel, LLVM would keep to half
            set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # its `add` has a closed list
        start = _advance(builder, args[1], args[2], world.dtype.itemsize // 8 * world.lanes)
        return builder.bitcast(_advance(builder, start, args[3]), BYTE_POINTER)

    return world(kind, table, types.int64, types.int64), generate


@intrinsic
def row_at(_: Any, world: Any, index: Any) -> Any:
    """One of a world's rows."""
    row = world.dtype["_rows"].base

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _advance(builder, world.cell(builder, args[0], "_rows"), args[1], row.itemsize)

    return RecordType("row", row)(world, types.int64), generate


@intrinsic
def obs_at(_: Any, world: Any, index: Any) -> Any:
    """One number of a scalar world's latest observation."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.bitcast(world.cell(builder, args[0], "_obs_0"), ir.DoubleType().as_pointer())
        return builder.load(_advance(builder, first, args[1], LANES))

    return types.float64(world, types.int64), generate


@intrinsic
def action_at(_: Any, kind: Any, actions: Any, row: Any) -> Any:
    """One row of `actions` as `kind`: a number, or a tuple of numbers."""
    wanted = kind.instance_type
    is_tuple = isinstance(wanted, types.UniTuple)
    size, number = (wanted.count, wanted.dtype) if is_tuple else (1, wanted)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = _advance(builder, args[1], args[2], size)
        cells = [_advance(builder, start, WORD(index)) for index in range(size)]
        values = [context.unpack_value(builder, actions.dtype, cell) for cell in cells]
        values = [context.cast(builder, value, actions.dtype, number) for value in values]
        return context.make_tuple(builder, wanted, values) if is_tuple else values[0]

    return wanted(kind, actions, types.int64), generate


@intrinsic
def put_obs(_: Any, record: Any, observation: Any) -> Any:
    """Store what `observe` returned, in a scalar world or in the observation of a row."""
    if record.lanes > 1:
        places = [(name, 0) for name in record.dtype.names if name.startswith("_obs_")]
    else:
        places = [(WHOLE, index) for index in range(math.prod(record.dtype[WHOLE].shape))]
    return _put(record, observation, places, "observe", demand_numbers(len(places)))


@intrinsic
def put_outcome(_: Any, world: Any, outcome: Any) -> Any:
    """Store what the `step` of one agent returned in the world."""
    parts = [types.unliteral(part) for part in outcome] if isinstance(outcome, types.BaseTuple) else []
    if len(parts) == 2 and parts[0] == types.boolean and isinstance(parts[1], types.Float):
        raise ResultError("step", f"{OUTCOME}, not (bool, {parts[1]}): swap them")
    return _put(world, outcome, [("_reward", 0), ("_terminated", 0)], "step", OUTCOME)


def _put(record: Any, given: Any, places: list[tuple[str, int]], role: str, demand: str) -> Any:
    """The storing of a number or a tuple of them. A place is a field's name and an index into it."""
    is_tuple = isinstance(given, types.BaseTuple)
    kinds = list(given) if is_tuple else [given]
    if len(kinds) != len(places) or not all(map(is_number, kinds)):
        listed = ", ".join(str(types.unliteral(kind)) for kind in kinds)
        raise ResultError(role, f"{demand}, not {f'({listed})' if is_tuple else listed}")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for position, (kind, (name, index)) in enumerate(zip(kinds, places, strict=True)):
            value, dtype = (
                builder.extract_value(args[1], position) if is_tuple else args[1],
                record.dtype[name].base,
            )
            if name == "_terminated" and dtype.kind == "b":  # any number is true or false
                value, kind = context.cast(builder, value, kind, types.float64), types.float64
                value, kind = context.is_true(builder, kind, value), types.boolean
            cell = _advance(builder, record.cell(builder, args[0], name), WORD(index), dtype.itemsize)
            put_number(context, builder, cell, dtype, value, kind, "the observation")

    return types.none(record, given), generate


@intrinsic(prefer_literal=True)
def require_none(_: Any, result: Any, role: Any) -> Any:
    """Refuse the result of a function that must write its results, since nothing would read it."""
    if result != types.none:
        raise ResultError(
            role.literal_value, f"{demand_nothing(role.literal_value)}, not {types.unliteral(result)}"
        )
    return types.none(result, role), lambda *_: None


@intrinsic
def require_no_nan(_: Any, observation: Any) -> Any:
    """Raise SimulatorError if the observation of a row has a NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for path in leaf_paths(observation.dtype):
            field, offset = find_field(observation.dtype, path)
            if field.base.kind != "f":
                continue
            kind = context.get_data_type(numba.from_dtype(field.base))
            first = builder.bitcast(_advance(builder, args[0], WORD(offset)), kind.as_pointer())
            found = cgutils.alloca_once_value(builder, cgutils.false_bit)
            with cgutils.for_range(builder, WORD(math.prod(field.shape))) as loop:
                number = builder.load(_advance(builder, first, loop.index))
                builder.store(
                    builder.or_(builder.load(found), builder.fcmp_unordered("uno", number, number)), found
                )
            with builder.if_then(builder.load(found), likely=False):
                context.call_conv.return_user_exc(builder, SimulatorError, (nan_in(path),))

    return types.none(observation), generate


@intrinsic
def clear(_: Any, record: Any) -> Any:
    """Fill a record with zeros."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.memset(builder, args[0], WORD(record.dtype.itemsize), 0)

    return types.none(record), generate


@intrinsic
def copy_record(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _copy(builder, args[0], args[1], target.dtype.itemsize)

    return types.none(target, source), generate


@intrinsic
def copy_info(_: Any, info: Any, world: Any, agent: Any) -> Any:
    """Fill a row's info from the world's fields of those names. Of a larger one, take the agent's entry."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for name in info.dtype.names:
            size = info.dtype[name].itemsize
            stride = 0 if info.dtype[name].shape == world.dtype[name].shape else size
            source = _advance(builder, world.cell(builder, args[1], name), args[2], stride)
            _copy(builder, info.cell(builder, args[0], name), source, size)

    return types.none(info, world, types.int64), generate


@intrinsic
def publish(_: Any, world: Any, index: Any, num_envs: Any, observation: Any, rest: Any) -> Any:
    """Copy the rows of world `index` into the two blocks of a Step, laid out as `column_starts` says."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        record, index, num_envs, *blocks = args
        for block, columns in zip(blocks, columns_of(world.dtype)[:2], strict=True):
            start = block
            for dtype, offset, count, stride in columns:
                size = dtype.itemsize
                source, target = (
                    _advance(builder, record, WORD(offset)),
                    _advance(builder, start, index, count * size),
                )
                with cgutils.for_range(builder, WORD(count)) as loop:
                    entry = _advance(builder, source, loop.index, stride)
                    _copy(builder, _advance(builder, target, loop.index, size), entry, size)
                padded = builder.add(builder.mul(num_envs, WORD(count * size)), WORD(CACHE_LINE - 1))
                start = _advance(builder, start, builder.and_(padded, WORD(-CACHE_LINE)))

    return types.none(world, types.int64, types.int64, observation, rest), generate


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fma(*args)

    return types.float64(types.float64, types.float64, types.float64), generate


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest bit that is set."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(True))

    return types.int64(types.int64), generate


def _advance(builder: Any, address: Any, index: Any, stride: int = 1) -> Any:
    return builder.gep(address, [builder.mul(index, WORD(stride))], inbounds=True)


def _copy(builder: Any, target: Any, source: Any, size: int) -> None:
    cgutils.raw_memcpy(builder, target, source, WORD(size), 1)
